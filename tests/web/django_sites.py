"""The small app of sites.py as a Django project."""

from contextlib import ExitStack
from unittest import mock

import anyio
import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers import exception
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import re_path
from django.views.decorators.csrf import csrf_exempt

from recloser.django import _settings
from tests.web.sites import Chunks, Site
from tests.web.wire import call_asgi, call_wsgi

OURS = "recloser.django.CircuitBreakerMiddleware"
# Under ASGI it runs on the request's thread, before the view and after it.
THEIRS = ["django.middleware.csrf.CsrfViewMiddleware"]


def set_up_django():
    """Settings are for a process, so these are the ones that tests/transactions has too."""
    if not settings.configured:
        databases = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}}
        settings.configure(DATABASES=databases, SECRET_KEY="test", LOGGING_CONFIG=None)
        django.setup()


def use_project(stack, registry, **values):
    """Until the stack is closed, this is the project's registry and these are its settings."""
    set_up_django()
    stack.enter_context(mock.patch.multiple(_settings, _registry=registry, _project=None))
    own = exception.response_for_exception
    stack.callback(setattr, exception, "response_for_exception", own)
    stack.enter_context(override_settings(ALLOWED_HOSTS=["*"], **values))


def urls(view):
    return type("Urls", (), {"urlpatterns": [re_path("", view)]})


class DjangoSite(Site):
    hides_errors = has_settings = True
    mistake = ImproperlyConfigured
    middleware = (*THEIRS, OURS)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._project = ExitStack()

    def close(self):
        self._project.close()

    def build(self, settings=(), **options):
        self.close()
        values = {f"RECLOSER_{option.upper()}": value for option, value in options.items()}
        values |= {"MIDDLEWARE": self.middleware, "ROOT_URLCONF": urls(self.django_view())}
        use_project(self._project, self.registry, **values | dict(settings))
        return self.handler()

    def django_view(self):
        return csrf_exempt(lambda request: self.response(self.visit()))

    def fallback(self, page_for):
        return lambda request, error: self.response(page_for(error))

    def response(self, page):
        if isinstance(page.body, bytes):
            return HttpResponse(page.body, status=page.status, headers=page.headers)
        return StreamingHttpResponse(
            self.chunks(page.body), status=page.status, headers=page.headers
        )


class DjangoWsgiSite(DjangoSite):
    handler, chunks = WSGIHandler, iter

    def call(self, call):
        return call_wsgi(self.app, call)


class DjangoAsgiSite(DjangoSite):
    """With a view that blocks, as most of Django's do."""

    chunks = Chunks
    reads_body_first = True

    def handler(self):
        handler = ASGIHandler()
        create_request = handler.create_request

        def closing_later(scope, body):  # which Django forgets to do when a stream breaks
            return create_request(scope, self._project.enter_context(body))

        handler.create_request = closing_later
        return handler

    def call(self, call):
        result = self.portal.call(call_asgi, self.app, call)
        self.portal.call(anyio.sleep, 0)  # the portal answers before the request's task has ended
        return result


class DjangoAsyncSite(DjangoAsgiSite):
    """With an async view, and with the middleware first."""

    middleware = (OURS, *THEIRS)

    def django_view(self):
        async def view(request):
            return self.response(await self.visit_async())

        view.csrf_exempt = True
        return view
