import socket
import ssl
import subprocess

import anyio
import pytest

from harness.servers import HOST
from recloser.clients import guard
from tests.clients.drivers import DRIVERS, LACKS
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

    It guards either that client, or the addresses of the test's servers and `at`.
    """

    def make(client=None, at="http://nothing.invalid", **settings):
        breaker, made = registry.register("api", **settings), http.make(**client or {})
        if request.param == "client":
            guard(made, breaker)
            return breaker
        names = {"server", "other", "tls_server", "refusing"} & {*request.fixturenames}
        for found in (at, *map(request.getfixturevalue, names)):
            guard(getattr(found, "url", found), breaker)
        return breaker

    return make


def pytest_collection_modifyitems(items):
    items[:] = filter(exists, items)


def exists(test):
    """Whether its client can be guarded in that way, and has what the test needs."""
    given = getattr(getattr(test, "callspec", None), "params", {})
    if given.get("http") not in DRIVERS:
        return True
    lacks = set(LACKS.get(given["http"], "").split())
    if given.get("guarded") == "address":
        lacks.add("own-guard")
    elif given["http"] == "urllib":  # which is guarded only by address
        return False
    return not any(lacks & set(each.args) for each in test.iter_markers("needs"))
