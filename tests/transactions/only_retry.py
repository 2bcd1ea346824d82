"""Run by test_retry_alone.py. Prints what one retried call replaced, and how often others ran.

It needs a process of its own, because the hooks of a timed call stay in for good.
"""

import json
import sys
from contextlib import ExitStack, suppress

import django
from django.conf import settings
from django.db import connection, transaction
from sqlalchemy import create_engine, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from recloser import Registry, Retry
from recloser.testing import skip_retry_waits

port, schema_options = sys.argv[1:]
database = {"NAME": "postgres", "USER": "postgres", "HOST": "127.0.0.1", "PORT": port}
database |= {"ENGINE": "django.db.backends.postgresql", "OPTIONS": {"options": schema_options}}
settings.configure(DATABASES={"default": database})
django.setup()
url = f"postgresql+psycopg://postgres@127.0.0.1:{port}/postgres"
engine = create_engine(url, connect_args={"options": schema_options})


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "item"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


def methods():
    """Every method of the libraries' classes, by name."""
    libraries = ("sqlalchemy", "django")
    modules = [module for name, module in sys.modules.items() if name.startswith(libraries)]
    classes = {each for module in modules for each in vars(module).values() if is_class(each)}
    return {
        f"{kind.__module__}.{kind.__qualname__}.{name}": member
        for kind in classes
        for name, member in vars(kind).items()
        if callable(member)
    }


def is_class(value):
    return issubclass(type(value), type)


def attempts(work):
    """How often a call is made that does this work and then fails."""
    breaker, made = Registry().register("dep", retry=Retry(3)), []

    def fail():
        made.append(work())
        raise ConnectionError

    with skip_retry_waits(breaker), suppress(ConnectionError):
        breaker.call(fail)
    return len(made)


def with_session(work, *, begun=True):
    with Session(engine, expire_on_commit=False) as session:
        item = session.scalar(select(Item))
        if not begun:
            session.commit()
        return attempts(lambda: work(session, item))


def with_connection(work, *, begun=True):
    with engine.connect() as callers:
        if begun:
            callers.begin()
        return attempts(lambda: work(callers))


def with_stream():
    query = text("SELECT generate_series(1, 9)").execution_options(yield_per=2)
    with engine.connect() as callers, callers.execute(query) as rows:
        return attempts(lambda: rows.fetchmany(2))


def in_atomic(work, *, debug=False):
    connection.force_debug_cursor = debug
    with transaction.atomic(), connection.cursor() as cursor:
        return attempts(lambda: work(cursor))


def query(session_or_connection):
    return session_or_connection.scalar(select(1))


def own_session():
    with Session(engine) as session, session.begin():
        query(session)


def own_two_phases(callers):
    begun = callers.begin_twophase()
    query(callers)
    begun.rollback()


def own_atomic():
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SELECT 1")


def atomic_left_open():
    with ExitStack() as blocks:
        return attempts(lambda: blocks.enter_context(transaction.atomic()))


def copy(cursor):
    with cursor.copy("COPY item (name) FROM STDIN"):
        pass


with Session(engine) as first, first.begin():
    first.add(Item(name="ada"))
assert connection.vendor == "postgresql"  # This imports the backend, and does not connect.
before = methods()
attempts(int)
replaced = [name for name, member in methods().items() if before.get(name, member) is not member]

repeated = {
    "no work": with_session(lambda *_: None),
    "own session": with_session(lambda *_: own_session()),
    "query and commit": with_session(lambda s, _: (query(s), s.commit()), begun=False),
    "connection's own": with_connection(lambda c: (query(c), c.commit()), begun=False),
    "own two phases": with_connection(own_two_phases, begun=False),
    "own atomic, connecting": attempts(own_atomic),
    "own atomic": attempts(own_atomic),
    "autocommit": attempts(lambda: connection.cursor().execute("SELECT 1")),
    "no work in atomic": in_atomic(lambda _: None),
}
not_repeated = {
    "query": with_session(lambda s, _: query(s)),
    "add": with_session(lambda s, _: s.add(Item(name="bob"))),
    "edit": with_session(lambda _, item: setattr(item, "name", "bob")),
    "delete": with_session(lambda s, item: s.delete(item)),
    "commit": with_session(lambda s, _: s.commit()),
    "rollback": with_session(lambda s, _: s.rollback()),
    "inner call": with_session(lambda s, _: attempts(lambda: query(s))),
    "query left open": with_session(lambda s, _: query(s), begun=False),
    "add left open": with_session(lambda s, _: s.add(Item(name="bob")), begun=False),
    "edit left open": with_session(lambda _, item: setattr(item, "name", "bob"), begun=False),
    "connection's query": with_connection(query),
    "connection's commit": with_connection(lambda c: c.commit()),
    "connection's rollback": with_connection(lambda c: c.rollback()),
    "connection left open": with_connection(query, begun=False),
    "stream": with_stream(),
    "execute": in_atomic(lambda cursor: cursor.execute("SELECT 1")),
    "executemany": in_atomic(lambda cursor: cursor.executemany("SELECT %s", [[1]])),
    "callproc": in_atomic(lambda cursor: cursor.callproc("now")),
    "copy": in_atomic(copy),
    "copy with DEBUG": in_atomic(copy, debug=True),
    "on_commit": in_atomic(lambda _: transaction.on_commit(int)),
    "atomic left open": atomic_left_open(),
}
print(json.dumps({"replaced": replaced, "repeated": repeated, "not repeated": not_repeated}))
