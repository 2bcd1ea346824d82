"""A Django shop on PostgreSQL, in autocommit, whose breakers have no settings."""

import asyncio
import time

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}},
    INSTALLED_APPS=["recloser.django"],
    MIDDLEWARE=["recloser.django.CircuitBreakerMiddleware"],
    RECLOSER_BREAKERS={"db": {}, "cards": {}, "search": {}},
    RECLOSER_DATABASES={"default": "db"},
)

from recloser.django import registry  # noqa: E402 (it reads the settings)


def ask(sql, *values):
    with connection.cursor() as cursor:
        cursor.execute(sql, values)
        return cursor.fetchone()[0]


def login(request):
    return HttpResponse(ask("SELECT name FROM member WHERE name = %s", "ada"))


def report(request):
    ask("SELECT count(*), pg_sleep(%s) FROM stock", float(request.GET["seconds"]))
    return HttpResponse("report")


def pay(request):
    number = ask("INSERT INTO purchase (paid) VALUES (false) RETURNING id")
    registry["cards"].call(time.sleep, float(request.GET["seconds"]))
    return HttpResponse(ask("UPDATE purchase SET paid = true WHERE id = %s RETURNING id", number))


async def long_search(request):
    await registry["search"].call(asyncio.sleep, 5)
    return HttpResponse("found")


urlpatterns = [
    path("", lambda request: HttpResponse("home")),
    path("login", login),
    path("report", report),
    path("pay", pay),
    path("search", long_search),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
