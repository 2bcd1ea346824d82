"""A Django project whose four dependencies are guarded by its settings alone."""

import os

import requests
from django.conf import settings
from django.core.cache import cache
from django.core.mail import send_mail
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path

REDIS, API, MAIL_PORT = (os.environ[name] for name in ("REDIS", "API", "MAIL_PORT"))

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}},
    CACHES={
        "default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": REDIS}
    },
    EMAIL_HOST="127.0.0.1",
    EMAIL_PORT=MAIL_PORT,
    INSTALLED_APPS=["recloser.django"],
    MIDDLEWARE=["recloser.django.CircuitBreakerMiddleware"],
    RECLOSER_BREAKERS={"db": {}, "cache": {}, "mail": {}, "api": {}},
    RECLOSER_DATABASES={"default": "db"},
    RECLOSER_ADDRESSES={REDIS: "cache", f"smtp://127.0.0.1:{MAIL_PORT}": "mail", API: "api"},
)


def db(request):
    with connection.cursor() as cursor:
        cursor.execute("SELECT name FROM member")
        return HttpResponse(cursor.fetchone()[0])


def mail(request):
    return HttpResponse(send_mail("Hello", "Hello", "shop@example.com", ["ada@example.com"]))


urlpatterns = [
    path("", lambda request: HttpResponse("home")),
    path("db", db),
    path("cache", lambda request: HttpResponse(cache.get("key", "nothing"))),
    path("mail", mail),
    path("api", lambda request: HttpResponse(requests.get(f"{API}/200").text)),
]
wsgi = get_wsgi_application()
