"""Lending Django's connections, which it keeps by thread."""

import inspect
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from copy import copy
from functools import cache, partial
from operator import attrgetter
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorDebugWrapper, CursorWrapper
from django.db.transaction import Atomic
from django.db.utils import ConnectionHandler

from ..._runtime.event_loops import on_event_loop
from .. import bulk, drivers
from ..attempts import is_in_django_transaction
from . import django_spoilt as spoilt
from .hooks import Method, between_steps, connect, hook, hook_steps, let_go
from .loan import Borrowed, Step, helpers_loan, open_loans, step_of_all

# What `atomic()` and its kind change on the way in, and an abandoned call cannot change back.
_BLOCK_STATE = (
    "in_atomic_block", "atomic_blocks", "savepoint_ids", "commit_on_exit", "needs_rollback",
    "run_on_commit", "execute_wrappers",
)  # fmt: skip


class _Database(Borrowed):
    """One of `django.db.connections`.

    Attributes:
        closing: Whether its connection may be back in a pool, and in another request's hands.
    """

    error = OperationalError
    closing = False

    def __init__(self, thing: Any, *, own: bool) -> None:
        super().__init__(thing, own=thing._thread_ident == threading.get_ident())
        self._itself = weakref.ref(thing)  # `thing` is a proxy, which cannot be a key
        self._before = {name: copy(getattr(thing, name)) for name in _BLOCK_STATE}
        if not self.own:
            thing.inc_thread_sharing()

    def in_transaction(self) -> bool:
        return is_in_django_transaction(self.thing)

    def prepare_cut(self) -> None:
        drivers.note_socket(self.thing.connection)

    def cut(self) -> None:
        if not self.closing:
            self.is_cut = True
            drivers.cut(self.thing.connection)

    def take_back(self) -> None:
        database, left_open = self.thing, self.in_transaction()
        is_lost = database.closed_in_transaction
        for name, value in self._before.items():
            setattr(database, name, value)
        if not self.was_in_transaction:
            if self.is_cut or left_open:
                self._drop_connection()
        elif self.used or is_lost:
            spoilt.spoil(self._itself(), is_cut=self.is_cut)

    def _drop_connection(self) -> None:
        database = self.thing
        if not self.is_cut:
            self.cut()  # so that no rollback can hang
        if database.vendor == "sqlite":  # which is only interrupted
            with suppress(Error):
                database.rollback()
        spoilt.close(database)
        if database.closed_in_transaction:
            database.connection = None
        elif database.connection is not None:  # SQLite in memory, which never closes
            database.set_autocommit(database.settings_dict["AUTOCOMMIT"])

    def give_back(self) -> None:
        if not self.own:
            self.thing.dec_thread_sharing()

    def helper_ends(self) -> None:
        if self.thing._thread_ident == threading.get_ident():
            with suppress(Error):
                self.thing.close()


class _Turns:
    """Each is a step. Between them the connection is busy, so that it has to be cut."""

    def __init__(self, database: Any) -> None:
        self._database, self._busy = database, list[_Database]()

    def whole(self, send: bulk.Send) -> Any:
        with step_of_all(_Database, self._database, Step.STATEMENT):
            return send()

    carry_on = whole

    def begin(self, send: bulk.Send) -> Any:
        with step_of_all(_Database, self._database, Step.STATEMENT) as self._busy:
            for each in self._busy:
                each.streams += 1
            return send()

    def end(self, send: bulk.Send) -> Any:
        with step_of_all(_Database, self._database, Step.STATEMENT):
            return self._last(send)

    def give_up(self, send: bulk.Send) -> Any:
        return let_go(_Database, self._database, partial(self._last, send))

    def _last(self, send: bulk.Send) -> Any:
        try:
            return send()
        finally:
            while self._busy:
                self._busy.pop().streams -= 1


def in_use(database: Any) -> AbstractContextManager[object]:
    """Around an alarm: a timed call's caller must not get back a connection that is being cut."""
    return step_of_all(_Database, database, Step.CHANGE) if open_loans() else nullcontext()


def _find_on_cursor(method: Method, cursor: Any, name: str) -> Any:
    found = method(cursor, name)
    if name in bulk.METHODS:
        return partial(bulk.in_turns, name, _Turns(cursor.db), found)
    if _is_live(cursor):
        if name == "close":
            return partial(let_go, _Database, cursor.db, found)
        if name.startswith("fetch"):
            return partial(_fetch, cursor, found)
    return found


def _is_live(cursor: Any) -> bool:
    """Whether its rows are on the server, or are SQLite's to work out as they are fetched."""
    return cursor.db.vendor == "sqlite" or bool(getattr(cursor.cursor, "name", None))


def _fetch(cursor: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    if cursor.db.vendor != "sqlite":
        return _in_stream(cursor.db, method, *args, **kwargs)
    with step_of_all(_Database, cursor.db, Step.STATEMENT) as borrowed:
        for each in borrowed:
            each.cursors.add(cursor.cursor)
        return method(*args, **kwargs)


def _iterate(method: Method, cursor: Any) -> Any:
    return iter(cursor.fetchone, None) if cursor.db.vendor == "sqlite" else method(cursor)


def _in_turns(name: str, method: Method, cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return bulk.in_turns(name, _Turns(cursor.db), method, cursor, *args, **kwargs)


def own_bulk_methods() -> Iterator[tuple[type, str]]:
    """PostgreSQL's debug cursor has some of the bulk methods as its own."""
    for kind in CursorDebugWrapper.__subclasses__():
        yield from ((kind, x) for x in bulk.METHODS if inspect.isfunction(vars(kind).get(x)))


@cache
def _hook_bulk_method(kind: type, name: str) -> None:
    hook(kind, name, partial(_in_turns, name))


def _hook_debug_cursors() -> None:
    for kind, name in own_bulk_methods():
        _hook_bulk_method(kind, name)


def _find_database(method: Method, handler: Any, alias: str) -> Any:
    """On a helper thread, `connections[alias]` is the caller's."""
    loan = helpers_loan()
    if loan is None or (caller := loan.caller) is None:
        database = method(handler, alias)
    else:
        if (key := (id(handler), alias)) not in caller.found:
            # On an event loop it would be the task's, which may not block and is never closed.
            caller.found[key] = caller.ask(
                lambda: None if on_event_loop() else handler[alias], _Database.refusal
            )
        if (database := caller.found[key]) is None:
            database = method(handler, alias)
        elif any(each.revoked and each.caller for each in open_loans()):
            raise _Database.refusal()
    hook_backend(database.__class__)
    for each in open_loans():
        each.borrow(_Database, database)
    return database


@cache
def hook_backend(backend: type) -> None:
    """The methods that each backend writes for itself."""
    hook(backend, "get_new_connection", _connect)
    hook(backend, "chunked_cursor", _open_stream)
    hook_steps(backend, _Database, _itself, {Step.STATEMENT: "is_usable"})
    _hook_debug_cursors()


def _connect(method: Method, database: Any, parameters: Any) -> Any:
    return connect(_Database, partial(method, database, parameters), drivers.discard)


def _open_stream(method: Method, database: Any) -> Any:
    return _in_stream(database, method, database)


def _in_stream(database: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    return _Turns(database).begin(partial(method, *args, **kwargs))


def _close(method: Method, database: Any) -> None:
    with step_of_all(_Database, database, Step.CHANGE) as borrowed, ExitStack() as afterwards:
        for each in borrowed:
            each.closing = True
            afterwards.callback(setattr, each, "closing", False)
        method(database)


def _add_commit_hook(method: Method, database: Any, /, *args: Any, **kwargs: Any) -> None:
    with step_of_all(_Database, database, Step.CHANGE):
        if database.in_atomic_block:
            method(database, *args, **kwargs)
            return
    method(database, *args, **kwargs)  # which runs it at once


def _run_commit_hooks(method: Method, database: Any) -> None:
    with between_steps():
        method(database)


def _itself(thing: object) -> object:
    return thing


hook(ConnectionHandler, "__getitem__", _find_database)
hook(BaseDatabaseWrapper, "close", _close)
hook(CursorWrapper, "__getattr__", _find_on_cursor)
hook(CursorWrapper, "__iter__", _iterate)
_hook_debug_cursors()
hook(BaseDatabaseWrapper, "on_commit", _add_commit_hook)
hook(BaseDatabaseWrapper, "run_and_clear_commit_hooks", _run_commit_hooks)
hook_steps(
    BaseDatabaseWrapper,
    _Database,
    _itself,
    {Step.STATEMENT: "connect", Step.ROLLBACK: "rollback set_autocommit", Step.COMMIT: "commit"},
)
hook_steps(
    CursorWrapper,
    _Database,
    attrgetter("db"),
    {Step.STATEMENT: "execute executemany callproc"},
)
hook_steps(
    Atomic,
    _Database,
    lambda block: connections[block.using or DEFAULT_DB_ALIAS],
    {Step.CHANGE: "__enter__ __exit__"},
)
