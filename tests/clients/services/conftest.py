from contextlib import ExitStack

import pytest

from tests.clients.services.drivers import DRIVERS, SERVICES


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))


@pytest.fixture(params=SERVICES)
def service(request):
    if request.param == "aiosqlite":
        pytest.importorskip("aiosqlite")
    with ExitStack() as stack:
        yield DRIVERS[request.param](stack, request.getfixturevalue)


@pytest.fixture
def guarded(service, registry):
    """Makes a breaker with these settings, and guards a client, made as `client` says, with it."""

    def make(client=None, **settings):
        return service.guard(registry.register("it", **settings), **client or {})

    return make
