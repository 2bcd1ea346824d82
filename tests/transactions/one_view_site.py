"""A Django project for the programs here, which need settings and patches of their own."""

import django
from django.conf import settings
from django.db import connection
from django.http import HttpResponse
from django.test import Client
from django.urls import path

import recloser.django

urlpatterns = [path("", lambda request: HttpResponse(f"<body>{request.META['work']()}</body>"))]


def configure(database, *, apps=(), middleware=(), **more):
    settings.configure(
        ALLOWED_HOSTS=["*"],
        DATABASES={"default": {"HOST": "127.0.0.1", **database}},
        INSTALLED_APPS=["recloser.django", *apps],
        MIDDLEWARE=[*middleware, "recloser.django.CircuitBreakerMiddleware"],
        RECLOSER_BREAKERS={"db": {"failure_threshold": 99}},
        RECLOSER_DATABASES={"default": "db"},
        ROOT_URLCONF=__name__,
        SECRET_KEY="test",
        **more,
    )


def set_up(database, **more):
    configure(database, **more)
    django.setup()


def breaker():
    return recloser.django.registry["db"]


def run(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone() if cursor.description else None


def visit(work, call_timeout=30):
    """The response of a view that does this work."""
    breaker().configure(call_timeout=call_timeout)
    return Client(raise_request_exception=False).get("/", work=work)
