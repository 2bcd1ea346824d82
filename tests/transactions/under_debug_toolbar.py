"""Run by test_beside_tools.py with PostgreSQL's port. Prints what its requests came to."""

import json
import sys

from django.db import connection
from django.urls import include, path

from tests.transactions.one_view_site import breaker, run, set_up, urlpatterns, visit

set_up(
    {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "postgres",
        "USER": "postgres",
        "PORT": sys.argv[1],
    },
    apps=["django.contrib.staticfiles", "debug_toolbar"],
    middleware=["debug_toolbar.middleware.DebugToolbarMiddleware"],
    DEBUG=True,
    INTERNAL_IPS=["127.0.0.1"],
    STATIC_URL="/static/",
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
    DEBUG_TOOLBAR_PANELS=["debug_toolbar.panels.sql.SQLPanel"],
)
urlpatterns.append(path("__debug__/", include("debug_toolbar.urls")))


def read():
    with connection.chunked_cursor() as cursor:
        cursor.execute("SELECT 7")
        return [run("SELECT 6"), *cursor]


page = visit(read)
late = visit(lambda: run("SELECT pg_sleep(20)"), 0.2)
breaker().force_open()
statuses = [each.status_code for each in (page, late, visit(read))]
print(json.dumps({"statuses": statuses, "page": page.text}))
