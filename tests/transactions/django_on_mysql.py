"""Run by test_mysql.py with a driver and a port. Prints each request's status, and the rows."""

import json
import sys
from contextlib import nullcontext
from functools import partial

import pymysql
from django.db.transaction import atomic

from recloser import Registry
from tests.transactions.one_view_site import run, set_up, visit

driver, port = sys.argv[1:]
if driver == "pymysql":
    pymysql.install_as_MySQLdb()
set_up({"ENGINE": "django.db.backends.mysql", "NAME": "test", "USER": "root", "PORT": port})
timed = Registry().register("report", call_timeout=0.2)
sleep = partial(run, "SELECT sleep(20)")


def buy(then, inner=nullcontext):
    with atomic():
        run(f"INSERT INTO {driver} VALUES (1)")
        with inner():
            return then()


run(f"CREATE OR REPLACE TABLE {driver} (n integer)")
responses = {
    "autocommit": visit(sleep, 0.2),
    "connected again": visit(lambda: run("SELECT 1")),
    "atomic": visit(lambda: buy(sleep), 0.2),
    "healthy": visit(lambda: buy(int)),
    "nested": visit(lambda: buy(sleep, atomic), 0.2),
    "timed function": visit(lambda: buy(timed(sleep))),
}
statuses = {name: response.status_code for name, response in responses.items()}
print(json.dumps({**statuses, "rows": visit(partial(run, f"SELECT sum(n) FROM {driver}")).text}))
