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
from . import django_half_done as half_done
from .hooks import Method, close_stream, connect, hook, hook_uses, pausing_uses
from .loan import Borrowed, Use, helpers_loan, is_abandoned, open_loans, using

# What `atomic()` and similar blocks change on the way in, and an abandoned call cannot change back.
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

    def __init__(self, resource: Any, *, made_by_call: bool) -> None:
        super().__init__(resource, made_by_call=resource._thread_ident == threading.get_ident())
        self._weak_database = weakref.ref(resource)  # `resource` is a proxy, and cannot be a key.
        self._before = {name: copy(getattr(resource, name)) for name in _BLOCK_STATE}
        if not self.made_by_call:
            resource.inc_thread_sharing()

    def in_transaction(self) -> bool:
        return is_in_django_transaction(self.resource)

    def prepare_cut(self) -> None:
        drivers.note_socket(self.resource.connection)

    def cut(self) -> None:
        if not self.closing:
            self.is_cut = True
            drivers.cut(self.resource.connection)

    def take_back(self) -> None:
        database, left_open = self.resource, self.in_transaction()
        is_lost = database.closed_in_transaction
        for name, value in self._before.items():
            setattr(database, name, value)
        if not self.was_in_transaction:
            if self.is_cut or left_open:
                self._drop_connection()
        elif self.reached_database or is_lost:
            half_done.forbid_commit(self._weak_database(), is_cut=self.is_cut)

    def _drop_connection(self) -> None:
        database = self.resource
        if not self.is_cut:
            self.cut()  # Then no rollback can hang.
        if database.vendor == "sqlite":  # A cut only interrupts SQLite.
            with suppress(Error):
                database.rollback()
        half_done.close(database)
        if database.closed_in_transaction:
            database.connection = None
        elif database.connection is not None:  # Django never closes SQLite in memory.
            database.set_autocommit(database.settings_dict["AUTOCOMMIT"])

    def give_back(self) -> None:
        if not self.made_by_call:
            self.resource.dec_thread_sharing()

    def helper_ends(self) -> None:
        if self.resource._thread_ident == threading.get_ident():
            with suppress(Error):
                self.resource.close()


class _BulkGuard:
    """Each part is a use. Between them the connection stays busy, so a timeout has to cut it."""

    def __init__(self, database: Any) -> None:
        self._database, self._busy = database, list[_Database]()

    def whole(self, send: bulk.Send) -> Any:
        with using(_Database, self._database, Use.STATEMENT):
            return send()

    transfer = whole

    def begin(self, send: bulk.Send) -> Any:
        with using(_Database, self._database, Use.STATEMENT) as self._busy:
            for each in self._busy:
                each.streams += 1
            return send()

    def end(self, send: bulk.Send) -> Any:
        with using(_Database, self._database, Use.STATEMENT):
            return self._last(send)

    def abort(self, send: bulk.Send) -> Any:
        return close_stream(_Database, self._database, partial(self._last, send))

    def _last(self, send: bulk.Send) -> Any:
        try:
            return send()
        finally:
            while self._busy:
                self._busy.pop().streams -= 1


def in_use(database: Any) -> AbstractContextManager[object]:
    """Enclose a guard's timer, so that no caller gets back a connection that is being cut."""
    return using(_Database, database, Use.CHANGE) if open_loans() else nullcontext()


def _find_on_cursor(method: Method, cursor: Any, name: str) -> Any:
    found = method(cursor, name)
    if name in bulk.METHODS:
        return partial(bulk.call_in_parts, name, _BulkGuard(cursor.db), found)
    if _fetches_lazily(cursor):
        if name == "close":
            return partial(close_stream, _Database, cursor.db, found)
        if name.startswith("fetch"):
            return partial(_fetch, cursor, found)
    return found


def _fetches_lazily(cursor: Any) -> bool:
    """Whether its rows are on the server, or are SQLite's to work out as they are fetched."""
    return cursor.db.vendor == "sqlite" or bool(getattr(cursor.cursor, "name", None))


def _fetch(cursor: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    if cursor.db.vendor != "sqlite":
        return _in_stream(cursor.db, method, *args, **kwargs)
    with using(_Database, cursor.db, Use.STATEMENT) as borrowed:
        for each in borrowed:
            each.cursors.add(cursor.cursor)
        return method(*args, **kwargs)


def _iterate(method: Method, cursor: Any) -> Any:
    return iter(cursor.fetchone, None) if cursor.db.vendor == "sqlite" else method(cursor)


def _call_in_parts(name: str, method: Method, cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return bulk.call_in_parts(name, _BulkGuard(cursor.db), method, cursor, *args, **kwargs)


def own_bulk_methods() -> Iterator[tuple[type, str]]:
    """PostgreSQL's debug cursor has some of the bulk methods as its own."""
    for kind in CursorDebugWrapper.__subclasses__():
        yield from ((kind, x) for x in bulk.METHODS if inspect.isfunction(vars(kind).get(x)))


@cache
def _hook_bulk_method(kind: type, name: str) -> None:
    hook(kind, name, partial(_call_in_parts, name))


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
        elif is_abandoned():
            raise _Database.refusal()
    hook_backend(database.__class__)
    for each in open_loans():
        each.borrow(_Database, database)
    return database


@cache
def hook_backend(backend: type) -> None:
    """Hook the methods that each backend defines for itself."""
    hook(backend, "get_new_connection", _connect)
    hook(backend, "chunked_cursor", _open_stream)
    hook_uses(backend, _Database, {Use.STATEMENT: "is_usable"})
    _hook_debug_cursors()


def _connect(method: Method, database: Any, parameters: Any) -> Any:
    return connect(_Database, partial(method, database, parameters), drivers.discard)


def _open_stream(method: Method, database: Any) -> Any:
    return _in_stream(database, method, database)


def _in_stream(database: Any, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    return _BulkGuard(database).begin(partial(method, *args, **kwargs))


def _close(method: Method, database: Any) -> None:
    with using(_Database, database, Use.CHANGE) as borrowed, ExitStack() as afterwards:
        for each in borrowed:
            each.closing = True
            afterwards.callback(setattr, each, "closing", False)
        method(database)


def _add_commit_hook(method: Method, database: Any, /, *args: Any, **kwargs: Any) -> None:
    with using(_Database, database, Use.CHANGE):
        if database.in_atomic_block:
            method(database, *args, **kwargs)
            return
    method(database, *args, **kwargs)  # Outside `atomic()` this runs the function at once.


def _run_commit_hooks(method: Method, database: Any) -> None:
    with pausing_uses():
        method(database)


hook(ConnectionHandler, "__getitem__", _find_database)
hook(BaseDatabaseWrapper, "close", _close)
hook(CursorWrapper, "__getattr__", _find_on_cursor)
hook(CursorWrapper, "__iter__", _iterate)
_hook_debug_cursors()
hook(BaseDatabaseWrapper, "on_commit", _add_commit_hook)
hook(BaseDatabaseWrapper, "run_and_clear_commit_hooks", _run_commit_hooks)
hook_uses(
    BaseDatabaseWrapper,
    _Database,
    {Use.STATEMENT: "connect", Use.ROLLBACK: "rollback set_autocommit", Use.COMMIT: "commit"},
)
hook_uses(
    CursorWrapper, _Database, {Use.STATEMENT: "execute executemany callproc"}, find=attrgetter("db")
)
hook_uses(
    Atomic,
    _Database,
    {Use.CHANGE: "__enter__ __exit__"},
    find=lambda block: connections[block.using or DEFAULT_DB_ALIAS],
)
