"""Django's async views under ASGI."""

import asyncio
import threading

import pytest
from django.http import HttpResponse

from harness.servers import wait_for
from tests.web.django_sites import OURS, THEIRS, urls
from tests.web.sites import PATIENCE, counts
from tests.web.wire import Call, scope_of

pytestmark = pytest.mark.parametrize("site", ["django-asgi"], indirect=True)


def only_blocking(get_response):
    return lambda request: get_response(request)


BLOCKING = f"{__name__}.only_blocking"


def start(site, view, middleware=(*THEIRS, OURS)):
    site.start(settings={"ROOT_URLCONF": urls(view), "MIDDLEWARE": middleware}, routes={"/": "db"})


class Hang:
    def __init__(self):
        self.began, self.cancelled = threading.Event(), threading.Event()

    async def view(self, request):
        self.began.set()
        try:
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise


@pytest.mark.parametrize("middleware", [(OURS,), (BLOCKING, OURS), (OURS, BLOCKING)])
def test_a_timed_view_runs_on_the_servers_loop(site, db, middleware):
    async def view(request):
        return HttpResponse(str(id(asyncio.get_running_loop())))

    db.configure(call_timeout=PATIENCE)
    start(site, view, middleware)
    assert site.get().text == str(id(site.portal.call(asyncio.get_running_loop)))


@pytest.mark.parametrize("middleware", [(OURS,), (BLOCKING, OURS), (OURS, BLOCKING)])
def test_a_view_is_cancelled_at_its_deadline_and_gives_up_its_place(site, db, middleware):
    db.configure(call_timeout=0.1, max_concurrency=1)
    start(site, (hang := Hang()).view, middleware)
    assert (site.get().status, hang.cancelled.wait(5)) == (504, True)
    wait_for(lambda: site.get().status == 504, 5)


@pytest.mark.parametrize("call_timeout", [None, PATIENCE])
def test_a_client_that_leaves_cancels_the_view_and_is_ignored(site, db, call_timeout):
    messages = [{"type": "http.request"}]

    async def receive():
        if messages:
            return messages.pop()
        await asyncio.to_thread(hang.began.wait, PATIENCE)
        return {"type": "http.disconnect"}

    db.configure(call_timeout=call_timeout)
    start(site, (hang := Hang()).view)
    site.portal.call(site.app, scope_of(Call()), receive, None)
    assert hang.cancelled.wait(5)
    assert wait_for(lambda: counts(site.registry)) == {"ignored": 1}
