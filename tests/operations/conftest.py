import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

from harness.servers import HOST, free_port
from recloser import Registry
from recloser.wsgi import CircuitBreakerMiddleware
from tests.operations.scenes import TOKEN

QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Site:
    """A real server on a thread, so that a test can reach the registry behind it.

    Attributes:
        app: What answers. A test may change it.
        requests: The method, path and Authorization header of each request so far.
    """

    def __init__(self, app):
        self.app, self.requests = app, []
        self._answering = threading.Event()
        self._answering.set()
        self._server = make_server(HOST, 0, self._answer, threaded=True)
        self.address = f"{HOST}:{self._server.port}"
        self.url = f"http://{self.address}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.01,))
        self._thread.start()

    def _answer(self, environ, start_response):
        seen = ("REQUEST_METHOD", "PATH_INFO", "HTTP_AUTHORIZATION")
        self.requests.append(tuple(map(environ.get, seen)))
        self._answering.wait()
        return self.app(environ, start_response)

    def hang(self):
        self._answering.clear()

    def stop(self):
        self._answering.set()
        self._server.shutdown()
        self._thread.join()


def not_found(environ, start_response):
    start_response("404 Not Found", [("Content-Type", "text/plain")])
    return [b"The app's own."]


@pytest.fixture
def host():
    """Serves a WSGI app."""
    with ExitStack() as stack:

        def start(app):
            stack.callback((site := Site(app)).stop)
            return site

        yield start


@pytest.fixture
def publish(host):
    """Serves a registry's status route."""

    def start(registry, token=TOKEN, **options):
        return host(CircuitBreakerMiddleware(not_found, registry, token=token, **options))

    return start


@pytest.fixture
def site(publish, registry):
    return publish(registry)


@pytest.fixture
def storeless():
    """A registry whose Redis does not answer, with one breaker."""
    registry = Registry(f"redis://{HOST}:{free_port()}")
    registry.register("search")
    yield registry
    registry.close()


@pytest.fixture
def workers():
    made = []
    yield lambda store, **options: made.append(Registry(store, **options)) or made[-1]
    for registry in made:
        registry.close()


# Not for the session: while Playwright runs, so does an event loop on the tests' thread.
@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET_BROWSER)


@pytest.fixture
def page(browser):
    """A tab, in which a script's error or a breach of the page's policy fails the test."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        yield page
    assert faults == []
