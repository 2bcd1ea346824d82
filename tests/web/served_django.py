"""The app of served.py as a Django project."""

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.urls import path

from recloser.django import _settings
from tests.web import served

_settings._registry = served.registry
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    MIDDLEWARE=[
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "recloser.django.CircuitBreakerMiddleware",
    ],
    RECLOSER_ROUTES=served.ROUTES,
    RECLOSER_TOKEN=served.OPTIONS["token"],
)


def streaming(make_chunks):
    async def one_by_one(chunks):
        while chunk := await sync_to_async(next)(chunks, None):
            yield chunk

    def view(request):
        chunks = make_chunks()
        return StreamingHttpResponse(one_by_one(chunks) if hasattr(request, "scope") else chunks)

    return view


urlpatterns = [
    path("", lambda _: HttpResponse("started")),
    path("rejected", served.shut(lambda _: None)),
    path("hang", lambda _: HttpResponse(served.hang())),
    path("release", lambda _: HttpResponse(served.release())),
    path("file", lambda _: FileResponse(open(served.__file__, "rb"))),  # noqa: SIM115
    path("endless", streaming(served.endless)),
    path("cut", streaming(served.cut_short)),
]
wsgi_app, asgi_app = get_wsgi_application(), get_asgi_application()
