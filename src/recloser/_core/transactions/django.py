"""Lending Django's connections, which it keeps by thread."""

import threading
from contextlib import ExitStack, suppress
from copy import copy
from functools import cache, partial
from operator import attrgetter
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.transaction import Atomic
from django.db.utils import ConnectionHandler

from ..event_loops import on_event_loop
from . import drivers
from .hooks import Method, connect, hook, hook_steps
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
        self._before = {name: copy(getattr(thing, name)) for name in _BLOCK_STATE}
        if not self.own:
            thing.inc_thread_sharing()

    def in_transaction(self) -> bool:
        database = self.thing
        return database.in_atomic_block or not (database.connection is None or database.autocommit)

    def holds_transaction(self) -> bool:
        return self.used and super().holds_transaction()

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
            database.needs_rollback = True
            if not database.in_atomic_block:  # where nothing else would look at that flag
                database.commit = partial(_commit_unless_broken, database)
            elif self.is_cut:
                # Or the end of `atomic()` would connect again, perhaps to a frozen server.
                with suppress(Error):
                    database.close()

    def _drop_connection(self) -> None:
        database = self.thing
        if not self.is_cut:
            self.cut()  # so that no rollback can hang
        with suppress(Error):
            database.rollback()
        with suppress(Error):
            database.close()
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


def _commit_unless_broken(database: Any) -> None:
    database.validate_no_broken_transaction()
    database.__class__.commit(database)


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
    _hook_backend(database.__class__)
    for each in open_loans():
        each.borrow(_Database, database)
    return database


@cache
def _hook_backend(backend: type) -> None:
    """The methods that each backend writes for itself."""
    hook(backend, "get_new_connection", _connect)
    hook(backend, "chunked_cursor", _open_stream)
    hook_steps(backend, _Database, _itself, {Step.STATEMENT: "is_usable"})


def _connect(method: Method, database: Any, parameters: Any) -> Any:
    def discard(late: Any) -> None:
        pool = getattr(late, "_pool", None)  # psycopg's, where closing would lose it a place
        pool.putconn(late) if hasattr(pool, "putconn") else late.close()  # type: ignore[union-attr]

    return connect(_Database, partial(method, database, parameters), discard)


def _open_stream(method: Method, database: Any) -> Any:
    with step_of_all(_Database, database, Step.STATEMENT) as borrowed:
        for each in borrowed:
            each.streams = True
        return method(database)


def _close(method: Method, database: Any) -> None:
    with step_of_all(_Database, database, Step.CHANGE) as borrowed, ExitStack() as afterwards:
        for each in borrowed:
            each.closing = True
            afterwards.callback(setattr, each, "closing", False)
        method(database)


def _run_commit_hooks(method: Method, database: Any) -> None:
    """They are the program's own code, which its caller must not have to wait for."""
    with ExitStack() as stack:
        for loan in open_loans():
            stack.enter_context(loan.between_steps())
        method(database)


def _itself(thing: object) -> object:
    return thing


hook(ConnectionHandler, "__getitem__", _find_database)
hook(BaseDatabaseWrapper, "close", _close)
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
