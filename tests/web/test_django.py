"""What only Django has: its settings, its other middleware, its threads, and DRF."""

import threading
from zoneinfo import ZoneInfo

import pytest
from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.http import FileResponse, HttpResponse
from django.template.response import SimpleTemplateResponse
from django.test import Client, override_settings
from django.urls import get_script_prefix
from django.utils import timezone, translation
from django.utils.deprecation import MiddlewareMixin

import recloser.django
from harness.servers import wait_for
from recloser import CallTimeoutError, CircuitOpenError, refusal
from recloser.django._checks import check_settings
from tests.web.django_sites import OURS, THEIRS, urls
from tests.web.sites import PATIENCE, Page, Pause, counts, raising

pytestmark = pytest.mark.parametrize("site", ["django-wsgi", "django-asgi"], indirect=True)

HOOKED = f"{__name__}.Hooked"
ORDER = {"method": "POST", "body": b'{"action": "open"}'}
TOKEN = {"authorization": "Bearer s3cret"}


class Hooked(MiddlewareMixin):
    """Another middleware, which does what a test has put in `hooks`."""

    def __init__(self, get_response):
        super().__init__(get_response)
        vars(self).update(hooks)


hooks = {}


@pytest.fixture(autouse=True)
def no_hooks():
    yield
    hooks.clear()


def start(site, view, middleware=(HOOKED, *THEIRS, OURS), settings=(), **options):
    values = {"ROOT_URLCONF": urls(view), "MIDDLEWARE": middleware, **dict(settings)}
    site.start(settings=values, **options)


def ok(request):
    return HttpResponse("ok")


def spare(request, error):
    return HttpResponse(f"no {error.name} at {request.path}")


# Other middleware


@pytest.mark.parametrize("hook", ["process_request", "process_view", "process_response"])
@pytest.mark.parametrize("middleware", [(HOOKED, OURS), (OURS, HOOKED)], ids=["last", "first"])
def test_a_rejection_in_other_middleware_is_a_503(site, search, caplog, middleware, hook):
    hooks[hook] = lambda *_: search.call(str)
    start(site, ok, middleware)
    caplog.clear()
    assert (site.get().json["breaker"], caplog.records) == ("search", [])


def test_no_refusal_is_logged_as_an_error_that_admins_would_be_mailed(site, db, search, caplog):
    db.configure(critical=True)
    db.force_open()
    site.view = search(lambda: Page())
    site.start(routes={"/report": "db"}, fallbacks={"db": lambda error: Page(status=503)})
    caplog.clear()
    assert [site.get(path).status for path in ("/", "/report", "/_breakers")] == [503] * 3
    assert caplog.records == []
    site.view = raising(KeyError())
    assert (site.get().status, [each.levelname for each in caplog.records]) == (500, ["ERROR"])


@pytest.mark.parametrize(
    ("middleware", "status"), [((HOOKED, OURS), 503), ((OURS, HOOKED), 418)], ids=["last", "first"]
)
def test_the_later_process_exception_comes_first(site, search, middleware, status):
    hooks["process_exception"] = lambda request, error: HttpResponse(status=418)
    start(site, search(ok), middleware)
    assert site.get().status == status


def test_earlier_middleware_sees_a_refusal_and_may_turn_a_request_away_uncounted(site, db):
    hooks["process_request"] = lambda request: HttpResponse(status=401) if request.GET else None
    start(site, ok, ("django.middleware.clickjacking.XFrameOptionsMiddleware", HOOKED, OURS),
          routes={"/": "db"})  # fmt: skip
    assert (site.get("/?stranger").status, counts(site.registry)) == (401, {})
    db.force_open()
    assert site.get().headers.keys() >= {"retry-after", "x-frame-options"}


def test_csrf_protection_holds_for_a_timed_route_and_spares_the_controls(site, db):
    db.configure(call_timeout=PATIENCE)
    start(site, ok, routes={"/": "db"}, token="s3cret")
    assert site.get("/", **ORDER, headers=TOKEN).status == 403
    assert site.get("/_breakers/db", **ORDER, headers=TOKEN).json["state"] == "open"


def test_an_order_is_read_after_other_middleware_has_read_it(site, db):
    hooks["process_request"] = lambda request: request.body and None
    start(site, ok, token="s3cret")
    assert site.get("/_breakers/db", **ORDER, headers=TOKEN).json["state"] == "open"


# Views and fallbacks


def test_a_rejection_while_a_template_is_rendered_is_a_503(site, search):
    class Lazy(SimpleTemplateResponse):
        rendered_content = property(lambda _: search.call(str))

    start(site, lambda request: Lazy(None))
    assert site.get().json["breaker"] == "search"


def test_a_fallback_may_be_a_dotted_path_async_or_a_template(site, search):
    async def later(request, error):
        return spare(request, error)

    class Lazy(SimpleTemplateResponse):
        rendered_content = property(lambda _: "no search at /x")

    for fallback in (f"{__name__}.spare", later, lambda *_: Lazy(None)):
        start(site, search(ok), settings={"RECLOSER_FALLBACKS": {"search": fallback}})
        assert site.get("/x").text == "no search at /x"


def test_a_fallback_that_gives_no_response_is_logged(site, search, caplog):
    start(site, search(ok), settings={"RECLOSER_FALLBACKS": {"*": lambda *_: {"items": []}}})
    assert site.get().status == 503
    assert "returns an HttpResponse, not dict" in caplog.text


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")  # any file, under ASGI
def test_a_file_on_a_guarded_route_is_left_for_sendfile(site, db):
    response = FileResponse(open(__file__, "rb"))  # noqa: SIM115
    start(site, lambda request: response, routes={"/": "db"})
    assert site.get().text.startswith('"""What only')
    assert (response.file_to_stream.closed, counts(site.registry)) == (True, {"success": 1})


def test_djangos_test_client_gets_the_503(site, search):
    start(site, search(ok))
    assert Client().get("/").json()["breaker"] == "search"


@pytest.mark.parametrize("catch_all", [False, True])
def test_a_rejection_in_rest_framework_is_a_503(site, db, search, catch_all):
    site.start()
    from rest_framework.exceptions import NotFound
    from rest_framework.response import Response
    from rest_framework.views import APIView

    def handler(error, context):
        return None if refusal(error) else Response("no", getattr(error, "status_code", 500))

    class View(APIView):
        authentication_classes = ()

        def get_exception_handler(self):
            return handler if catch_all else super().get_exception_handler()

        def get(self, request):
            return search.call(Response) if request.query_params else raising(NotFound())()

    drf = {"REST_FRAMEWORK": {"UNAUTHENTICATED_USER": None}}
    start(site, View.as_view(), settings=drf, routes={"/": "db"})
    assert (site.get("/?q").json["breaker"], site.get().status) == ("search", 404)
    assert counts(site.registry) == {"ignored": 1, "success": 1}


# Routes with call_timeout


def test_a_timed_view_has_the_requests_language_time_zone_and_prefix(site, db):
    def activate(request):
        translation.activate("fr")
        timezone.activate(ZoneInfo("Asia/Tokyo"))

    def view(request):
        seen = translation.get_language(), timezone.get_current_timezone_name(), get_script_prefix()
        translation.activate("de")
        return HttpResponse(" ".join(seen))

    def deactivate(request, response):
        response["Content-Language"] = translation.get_language()
        translation.deactivate()
        timezone.deactivate()
        return response

    db.configure(call_timeout=PATIENCE)
    hooks.update(process_request=activate, process_response=deactivate)
    start(site, view, routes={"/": "db"})
    result = site.get(prefix="/shop")
    assert (result.text, result.headers["content-language"]) == ("fr Asia/Tokyo /shop/", "de")


def test_a_504_does_not_wait_for_the_view_whose_late_error_goes_nowhere(site, db, caplog):
    pause, fallbacks, threads = Pause(), [], []

    def view(request):
        threads.append(threading.current_thread())
        pause.block()
        raise CircuitOpenError("db")

    db.configure(call_timeout=0.1, max_concurrency=1)
    start(site, view, routes={"/": "db"}, fallbacks={"db": lambda e: fallbacks.append(e) or Page()})
    site.get()
    assert pause.reached.wait(PATIENCE)
    site.get()
    pause.over.set()
    threads[0].join(PATIENCE)
    assert [type(each).__name__ for each in fallbacks] == ["CallTimeoutError", "BulkheadFullError"]
    assert [each for each in caplog.records if each.name == "django.request"] == []


def test_an_abandoned_view_shares_no_cache_client_with_its_request(site, db):
    pause, clients = Pause(), []

    def note(*_):
        clients.append(caches["default"])

    db.configure(call_timeout=0.1)
    hooks.update(process_request=note, process_response=lambda _, response: note() or response)
    start(site, lambda request: note() or pause.block() or ok(request), routes={"/": "db"})
    assert site.get().status == 504
    pause.over.set()
    before, inside, after = clients
    assert before is inside is not after


def test_the_body_of_a_timed_request_can_be_read_until_the_timeout(site, db):
    pause, read = Pause(), []

    def view(request):
        read.append(request.read(2))
        pause.block()
        try:
            read.append(request.read(2))
        except (OSError, ValueError):
            read.append(None)
        return ok(request)

    db.configure(call_timeout=0.1)
    start(site, view, (OURS,), routes={"/": "db"})
    assert site.get(method="POST", body=b"abcd").status == 504
    pause.over.set()
    assert wait_for(lambda: read[1:]) and read == [b"ab", None]  # noqa: PT018


# Settings


def test_the_registry_has_the_breakers_of_the_settings(site, registry, monkeypatch):
    monkeypatch.setenv("RECLOSER_BREAKERS__DB__OPEN_TIMEOUT", "7")
    site.start(breakers={"db": {"call_timeout": "2s", "open_timeout": 5}, "search": {}})
    assert (recloser.django.registry, list(registry)) == (registry, ["db", "search"])
    shown = site.get("/_breakers/db?detail").json["settings"]
    assert (shown["call_timeout"], shown["open_timeout"]) == (2, 7)


def test_a_new_test_client_keeps_what_a_test_has_configured(site, registry):
    site.start(breakers={"db": {"call_timeout": 2}})
    registry["db"].configure(call_timeout=9)
    assert Client().get("/_breakers/db?detail").json()["settings"]["call_timeout"] == 9
    with override_settings(RECLOSER_BREAKERS={"db": {"call_timeout": 3}}):
        assert Client().get("/_breakers/db?detail").json()["settings"]["call_timeout"] == 3


@pytest.mark.parametrize("routes", [{}, {"/": "late"}])
def test_breakers_that_the_views_register_are_found(site, tmp_path, monkeypatch, caplog, routes):
    module = tmp_path / f"urls_{tmp_path.name}.py"
    module.write_text("from recloser.django import registry\nregistry.register('late')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("LATE", "STRAY"):
        monkeypatch.setenv(f"RECLOSER_BREAKERS__{name}__CALL_TIMEOUT", "1")
    site.start(settings={"ROOT_URLCONF": module.stem}, routes=routes)
    assert list(site.get("/_breakers").json["breakers"]) == ["late"]
    assert [each.message.partition(" ")[0] for each in caplog.records] == [
        "RECLOSER_BREAKERS__STRAY__*"
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"RECLOSER_BREAKERS": {"db": {"call_timout": 1}}}, "did you mean 'call_timeout'"),
        ({"RECLOSER_BREAKERS": ["db"]}, "RECLOSER_BREAKERS takes a mapping"),
        ({"RECLOSER_DATABASE": {}}, "did you mean 'RECLOSER_DATABASES'"),
        ({"RECLOSER_STORE": "ftp://x"}, "RECLOSER_STORE"),
        ({"RECLOSER_ROUTES": {"/": "bd"}}, "no breaker is registered as 'bd'"),
        ({"RECLOSER_FALLBACKS": {"db": "shop.nope"}}, "No module named 'shop'"),
    ],
)
def test_a_mistake_shows_in_the_check_and_stops_start_up(site, db, settings, message):
    site.start()
    assert check_settings() == []
    with override_settings(**settings):
        [found] = check_settings()
        assert (found.id, message in found.msg) == ("recloser.E001", True)
        with pytest.raises(ImproperlyConfigured, match=message):
            site.handler()


@pytest.mark.parametrize(
    ("listed", "found"), [([], "recloser.W001"), ([OURS] * 2, "recloser.E002")]
)
def test_the_check_wants_the_middleware_once(site, listed, found):
    site.start()
    with override_settings(MIDDLEWARE=["no.such.Middleware", *listed]):
        assert [each.id for each in check_settings()] == [found]


SESSIONS = "django.contrib.sessions.middleware.SessionMiddleware"


@pytest.mark.parametrize(
    ("listed", "settings", "found"),
    [
        ([HOOKED, OURS], {}, ["recloser.W002"]),
        ([HOOKED, OURS], {"RECLOSER_STATUS_PATH": None}, []),
        ([OURS, HOOKED], {}, []),
        ([SESSIONS, *THEIRS, OURS], {}, []),
        ([SESSIONS, *THEIRS, OURS], {"CSRF_USE_SESSIONS": True}, ["recloser.W002"]),
        (["django.middleware.cache.FetchFromCacheMiddleware", OURS], {}, ["recloser.W002"]),
    ],
)
def test_the_check_wants_no_query_ahead_of_the_status_route(site, listed, settings, found):
    site.start()
    with override_settings(MIDDLEWARE=listed, **settings):
        assert [each.id for each in check_settings()] == found


def test_a_timeout_that_a_handler_has_asked_about_is_logged_once(site, db, caplog):
    def view(request):
        error = CallTimeoutError("db")
        assert refusal(error)  # as the handler for Django REST framework does
        raise error

    start(site, view)
    assert site.get().status == 504
    site.registry.close()
    assert [each.name for each in caplog.records] == ["recloser.errors"]


def test_routes_name_the_asgiref_that_they_need(site, db, monkeypatch):
    monkeypatch.setattr("asgiref.__version__", "3.8.1")
    site.start()
    with pytest.raises(ImproperlyConfigured, match=r"needs asgiref 3\.9 or later, not 3\.8\.1"):
        site.start(routes={"/": "db"})
