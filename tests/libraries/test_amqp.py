"""Three AMQP clients, against a broker that closes a channel or the connection when it is asked."""

import asyncio
from contextlib import closing

import aio_pika
import amqp
import pika
import pytest
from pamqp import frame
from pamqp.commands import Basic, Channel, Confirm, Connection

from harness.servers import HOST, free_port
from tests.errors.verdicts import outcome
from tests.libraries.own_errors import raised_by

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")

GREETING = Connection.Start(server_properties={"capabilities": {}}, mechanisms="PLAIN")
USUAL = {
    Connection.StartOk: Connection.Tune(channel_max=8, frame_max=131072),
    Connection.Open: Connection.OpenOk(),
    Connection.Close: Connection.CloseOk(),
    Channel.Open: Channel.OpenOk(),
    Channel.Close: Channel.CloseOk(),
    Confirm.Select: Confirm.SelectOk(),
}


def broker(replies):
    def talk(peer):
        peer.rfile.read(8)
        peer.wfile.write(frame.marshal(GREETING, 0))
        while head := peer.rfile.read(7):
            rest = peer.rfile.read(int.from_bytes(head[3:]) + 1)
            _size, channel, request = frame.unmarshal(head + rest)
            if (reply := (USUAL | replies).get(type(request))) is not None:
                is_for_channel = not reply.name.startswith("Connection")
                peer.wfile.write(frame.marshal(reply, channel if is_for_channel else 0))

    return talk


def by_amqp(port):
    with closing(amqp.Connection(f"{HOST}:{port}")) as connection:
        connection.connect()
        connection.channel().basic_get("orders")


def by_pika(port):
    with pika.BlockingConnection(pika.ConnectionParameters(HOST, port)) as connection:
        connection.channel().basic_get("orders")


def by_aio_pika(port):
    async def get():
        async with await aio_pika.connect(host=HOST, port=port) as connection:
            channel = await connection.channel(publisher_confirms=False)
            await (await channel.get_queue("orders", ensure=False)).get()

    asyncio.run(get())


@pytest.fixture(params=[by_amqp, by_pika, by_aio_pika])
def get(request):
    return request.param


@pytest.mark.parametrize(
    ("scope", "code", "text", "expected"),
    [
        (Channel, 404, "NOT_FOUND - no queue 'orders'", "success"),
        (Channel, 403, "ACCESS_REFUSED - access to queue 'orders' refused", "success"),
        (Channel, 405, "RESOURCE_LOCKED - cannot obtain exclusive access", "success"),
        (Channel, 406, "PRECONDITION_FAILED - inequivalent arg 'durable'", "success"),
        (Channel, 404, "NOT_FOUND - home node of queue 'a' is down or inaccessible", "failure"),
        (Connection, 320, "CONNECTION_FORCED - shutdown", "failure"),
        (Connection, 541, "INTERNAL_ERROR", "failure"),
    ],
)
def test_a_brokers_close(serve, get, scope, code, text, expected):
    error = raised_by(get, serve(broker({Basic.Get: scope.Close(code, text, 60, 70)})))
    assert text in str(error)
    assert outcome(error) == expected


def test_a_refused_login_is_a_failure(serve, get):
    refusal = Connection.Close(403, "ACCESS_REFUSED - Login was refused", 0, 0)
    assert outcome(raised_by(get, serve(broker({Connection.StartOk: refusal})))) == "failure"


def test_a_dead_broker_is_a_failure(get):
    assert outcome(raised_by(get, free_port())) == "failure"


def test_an_empty_queue_is_an_answer(serve):
    error = raised_by(by_aio_pika, serve(broker({Basic.Get: Basic.GetEmpty()})))
    assert (type(error), outcome(error)) == (aio_pika.exceptions.QueueEmpty, "success")


def test_a_name_that_pika_cannot_send_is_ignored(serve):
    with pika.BlockingConnection(pika.ConnectionParameters(HOST, serve(broker({})))) as connection:
        assert (
            outcome(raised_by(connection.channel().basic_publish, "", "x" * 300, b"")) == "ignored"
        )


def test_a_message_with_no_route_is_an_answer_but_one_that_the_broker_drops_is_not():
    assert outcome(pika.exceptions.UnroutableError([])) == "success"
    assert outcome(pika.exceptions.NackError([])) == "failure"
