from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal

from tests.web import django_sites, sites

SITES = {
    "asgi-asyncio": (sites.AsgiSite, "asyncio"),
    "asgi-trio": (sites.AsgiSite, "trio"),
    "starlette-asyncio": (sites.StarletteSite, "asyncio"),
    "starlette-trio": (sites.StarletteSite, "trio"),
    "wsgi": (sites.WsgiSite, None),
    "flask": (sites.FlaskSite, None),
    "flask-testing": (sites.FlaskSiteInTesting, None),
    "django-wsgi": (django_sites.DjangoWsgiSite, None),
    "django-asgi": (django_sites.DjangoAsgiSite, "asyncio"),
    "django-async": (django_sites.DjangoAsyncSite, "asyncio"),
}


@pytest.fixture(params=SITES)
def site(request, registry):
    kind, backend = SITES[request.param]
    with ExitStack() as stack:
        portal = backend and stack.enter_context(start_blocking_portal(backend))
        site = kind(registry, stack.enter_context(ThreadPoolExecutor()))
        site.portal = portal
        stack.callback(site.close)
        yield site


@pytest.fixture
def db(registry):
    return registry.register("db", failure_threshold=2, open_timeout=30, success_threshold=1)


@pytest.fixture
def search(registry):
    """A second breaker, which is open."""
    breaker = registry.register("search", failure_threshold=1, open_timeout=30)
    sites.trip(breaker)
    return breaker
