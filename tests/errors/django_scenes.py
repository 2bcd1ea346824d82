"""A program that prints what each of Django's errors counts as. Its settings are for a process."""

import json
import sys

import django
from django.conf import settings
from django.core.validators import validate_email
from django.db import connection, connections, models, transaction
from django.shortcuts import get_object_or_404

from harness.servers import HOST, free_port, wait_for
from tests.errors.verdicts import outcome, raised_by


def database(port, **options):
    names = {"NAME": "postgres", "USER": "postgres", "HOST": HOST, "PORT": port}
    return {"ENGINE": "django.db.backends.postgresql", **names, "OPTIONS": options}


def main(port):
    pool = {"min_size": 1, "timeout": 0.1}
    settings.configure(
        DATABASES={
            "default": database(port),
            "pooled": database(port, pool=pool),
            "dead": database(free_port()),
            "dead pooled": database(free_port(), pool=pool),
        }
    )
    django.setup()

    class User(models.Model):
        class Meta:
            app_label = "shop"

    def execute(statement):
        connection.cursor().execute(statement)

    def query_after_a_caught_error():
        with transaction.atomic():
            raised_by(User.objects.create, id=1)
            User.objects.count()

    execute(
        "create temp table shop_user (id int primary key); insert into shop_user values (1), (2)"
    )
    busy, dead = connections["pooled"].pool, connections["dead pooled"].pool
    busy.open(wait=True)
    dead.open()
    wait_for(lambda: dead.get_stats().get("connections_errors"))
    with busy.connection():
        errors = {
            "duplicate key": raised_by(User.objects.create, id=1),
            "bad value": raised_by(execute, "select 'x'::int"),
            "deadlock": raised_by(execute, "do $$ begin raise deadlock_detected; end $$"),
            "no row": raised_by(User.objects.get, id=3),
            "two rows": raised_by(User.objects.get),
            "no row to update": raised_by(User(id=3).save, force_update=True),
            "404": raised_by(get_object_or_404, User, id=3),
            "invalid": raised_by(validate_email, "ann"),
            "not a number": raised_by(User.objects.get, id="abc"),
            "broken transaction": raised_by(query_after_a_caught_error),
            "busy pool": raised_by(connections["pooled"].cursor),
            "dead": raised_by(connections["dead"].cursor),
            "dead pool": raised_by(connections["dead pooled"].cursor),
        }
    from rest_framework import exceptions  # which reads the settings

    errors |= {"throttled": exceptions.Throttled(), "DRF's 404": exceptions.NotFound()}
    print(json.dumps({name: outcome(error) for name, error in errors.items()}))
    busy.close()
    dead.close()


if __name__ == "__main__":
    main(int(sys.argv[1]))
