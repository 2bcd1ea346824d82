"""Three Kafka clients, against the loopback broker that is built into librdkafka."""

import asyncio
from contextlib import closing

import aiokafka
import confluent_kafka
import kafka
import pytest
from confluent_kafka.serializing_producer import SerializingProducer

from harness.servers import HOST, free_port
from tests.core.scenes import PATIENCE
from tests.errors.verdicts import outcome
from tests.libraries.own_errors import raised_by

OVERSIZED = bytes(2_000_000)


@pytest.fixture(scope="module")
def broker():
    owner = confluent_kafka.Producer({"test.mock.num.brokers": 1})
    [broker] = owner.list_topics(timeout=PATIENCE).brokers.values()
    yield f"{broker.host}:{broker.port}"
    owner.close()


def by_kafka_python(address, value):
    # It cannot agree on a version with this broker by itself.
    with closing(kafka.KafkaProducer(bootstrap_servers=address, api_version=(2, 1))) as producer:
        producer.send("orders", value).get(PATIENCE)


def by_aiokafka(address, value):
    async def send():
        producer = aiokafka.AIOKafkaProducer(bootstrap_servers=address)
        try:
            await producer.start()
            await producer.send_and_wait("orders", value)
        finally:
            await producer.stop()

    asyncio.run(send())


def by_confluent(address, value):
    confluent_kafka.Producer({"bootstrap.servers": address}).produce("orders", value)


@pytest.mark.parametrize("send", [by_kafka_python, by_aiokafka, by_confluent])
def test_an_oversized_message_is_no_failure(broker, send):
    assert outcome(raised_by(send, broker, OVERSIZED)) == "success"


def test_a_dead_broker_is_a_failure():
    address = f"{HOST}:{free_port()}"
    producer = confluent_kafka.Producer({"bootstrap.servers": address})
    assert outcome(raised_by(producer.list_topics, timeout=0.1)) == "failure"
    assert outcome(raised_by(by_aiokafka, address, b"")) == "failure"
    error = raised_by(kafka.KafkaProducer, bootstrap_servers=address, bootstrap_timeout_ms=100)
    assert (type(error), outcome(error)) == (kafka.errors.KafkaTimeoutError, "failure")


def test_a_value_that_cannot_be_serialized_is_ignored(broker):
    settings = {"bootstrap.servers": broker, "value.serializer": lambda value, _: value.encode()}
    assert outcome(raised_by(SerializingProducer(settings).produce, "orders", value=1)) == "ignored"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("UNKNOWN_TOPIC_OR_PART", "success"),
        ("MSG_SIZE_TOO_LARGE", "success"),
        ("TOPIC_ALREADY_EXISTS", "success"),
        ("TOPIC_AUTHORIZATION_FAILED", "success"),
        ("REBALANCE_IN_PROGRESS", "success"),
        ("UNKNOWN", "failure"),
        ("LEADER_NOT_AVAILABLE", "failure"),
        ("REQUEST_TIMED_OUT", "failure"),
        ("NOT_ENOUGH_REPLICAS", "failure"),
        ("KAFKA_STORAGE_ERROR", "failure"),
        ("SASL_AUTHENTICATION_FAILED", "failure"),
        ("THROTTLING_QUOTA_EXCEEDED", "failure"),
    ],
)
def test_the_clients_agree_on_a_brokers_code(name, expected):
    code = getattr(confluent_kafka.KafkaError, name)
    errors = [
        confluent_kafka.KafkaException(confluent_kafka.KafkaError(code)),
        kafka.errors.for_code(code)(),
        aiokafka.errors.for_code(code)(),
    ]
    assert list(map(outcome, errors)) == [expected] * 3
