import socket
import ssl
import subprocess

import anyio
import pytest

from harness.servers import HOST
from recloser.clients import guard
from tests.clients.drivers import DRIVERS
from tests.clients.server import serve


@pytest.fixture
def server():
    with serve() as server:
        yield server


@pytest.fixture
def other():
    with serve() as server:
        yield server


@pytest.fixture
def refusing():
    """The URL of a port that is ours, and does not listen."""
    with socket.socket() as held:
        held.bind((HOST, 0))
        yield f"http://{HOST}:{held.getsockname()[1]}"


@pytest.fixture(scope="session")
def certificate(program, tmp_path_factory):
    """A file with a self-signed certificate for loopback, and its key."""
    path = str(tmp_path_factory.mktemp("tls") / "loopback.pem")
    options = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-subj /CN=loopback -addext subjectAltName=IP:{HOST} -keyout - -out -"
    )
    with open(path, "wb") as file:
        command = [program("openssl"), *options.split()]
        subprocess.run(command, stdout=file, stderr=subprocess.DEVNULL, check=True)
    return path


@pytest.fixture
def tls_server(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with serve(context) as server:
        yield server


@pytest.fixture(params=DRIVERS)
def http(request):
    driver = DRIVERS[request.param]()
    with driver.runner:
        driver.run(anyio.sleep(0))  # or the first request would spend its time on imports
        yield driver
        if hasattr(driver, "client"):
            driver.close(driver.client)


@pytest.fixture(params=["client", "address"])
def guarded(request, http, registry):
    """Makes a breaker with these settings, and a client as `client` says.

    It guards either that client, or the addresses of the test's servers.
    """

    def make(client=None, **settings):
        breaker, made = registry.register("api", **settings), http.make(**client or {})
        if request.param == "client":
            guard(made, breaker)
            return breaker
        for name in {"server", "other", "tls_server", "refusing"} & {*request.fixturenames}:
            found = request.getfixturevalue(name)
            guard(getattr(found, "url", found), breaker)
        return breaker

    return make


def pytest_collection_modifyitems(config, items):
    """Leave out the combinations that do not exist."""

    def exists(item):
        given = getattr(getattr(item, "callspec", None), "params", {})
        if given.get("guarded") == "address" and item.get_closest_marker("by_client"):
            return False
        return given.get("http") != "urllib" or given.get("guarded") == "address"

    items[:] = filter(exists, items)
