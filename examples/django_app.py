"""Django: a whole project in one file, with its database guarded by two settings.

    gunicorn examples.django_app:app

Load http://127.0.0.1:8000/slow three times, then http://127.0.0.1:8000/ and /_breakers.
"""

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpResponse
from django.urls import path

settings.configure(
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    INSTALLED_APPS=["recloser.django"],
    MIDDLEWARE=["recloser.django.CircuitBreakerMiddleware"],
    RECLOSER_BREAKERS={"warehouse": {"call_timeout": "1s", "failure_threshold": 3}},
    RECLOSER_DATABASES={"default": "warehouse"},
)

ENDLESS = "WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"


def stock(request, query):
    with connection.cursor() as cursor:
        return HttpResponse(cursor.execute(query).fetchone()[0])


urlpatterns = [
    path("", stock, {"query": "SELECT 'In stock'"}),
    path("slow", stock, {"query": ENDLESS}),
]
app = get_wsgi_application()
