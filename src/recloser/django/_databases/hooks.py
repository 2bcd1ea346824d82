"""The methods of Django's classes that a guarded connection stands in front of."""

from functools import partial
from typing import Any

from django.db.backends.utils import CursorWrapper

from ..._databases import bulk
from ..._databases.lending import django as lending
from ..._databases.private_names import RELEASES, require_private_names
from ..._runtime.hooks import Method, Table, hook
from . import cursors
from .connection import ConnectionGuard

_guards: Table[ConnectionGuard] = Table()


def guard(database: Any) -> None:
    """Guard a `DatabaseWrapper`, with its cursors and schema editors. Once is enough."""
    if _guards.get(database) is not None:
        return
    if driver := getattr(database, "Database", None):  # Django's dummy backend has none.
        require_private_names(getattr(driver, "__name__", ""))
    backend: type = type(database)
    # A loan's hooks go in first, and so lie inside ours. Otherwise a timed call's caller would
    # have to wait for as long as that call's statement waits to be admitted.
    lending.hook_backend(backend)
    install = partial(hook, releases=RELEASES["django"])
    for name, wrapper in _CONNECTION_HOOKS.items():
        install(backend, name, wrapper, _guards.get)
    for name, wrapper in _CURSOR_HOOKS.items():
        install(CursorWrapper, name, wrapper, _guard_of_cursor)
    for kind, name in lending.own_bulk_methods():
        install(kind, name, _DEBUG_CURSOR_HOOKS[name], _guard_of_cursor)
    if database.SchemaEditorClass is not None:
        for name, wrapper in _SCHEMA_EDITOR_HOOKS.items():
            install(database.SchemaEditorClass, name, wrapper, _guard_of_editor)
    _guards[database] = ConnectionGuard(database)


def _guard_of_cursor(cursor: Any) -> ConnectionGuard | None:
    """If a subclass had no `db`, plain `cursor.db` would lead back here through `__getattr__`."""
    return _guards.get(vars(cursor).get("db"))


def _guard_of_editor(editor: Any) -> ConnectionGuard | None:
    return _guards.get(editor.connection)


def _calling(method: Method) -> Method:
    """Return a wrapper that calls this method of the guard."""

    def wrapper(unguarded: Method, _owner: object, guard: Any, /, *args: Any, **named: Any) -> Any:
        return method(guard, unguarded, *args, **named)

    return wrapper


_CONNECTION_HOOKS = {
    "connect": _calling(ConnectionGuard.connect),
    "get_new_connection": _calling(ConnectionGuard.get_new_connection),
    "close_if_health_check_failed": _calling(ConnectionGuard.check_health),
    "is_usable": _calling(ConnectionGuard.clean_up),
    "create_cursor": _calling(ConnectionGuard.create_cursor),
    "set_autocommit": _calling(ConnectionGuard.set_autocommit),
    "_commit": _calling(ConnectionGuard.commit),
    "_rollback": _calling(ConnectionGuard.roll_back),
    "_close": _calling(ConnectionGuard.close),
}
# `execute_wrapper` would miss `callproc`, and the fetches of `QuerySet.iterator()`.
_CURSOR_HOOKS: dict[str, Method] = {
    "execute": cursors.execute,
    "executemany": cursors.execute,
    "callproc": cursors.call_procedure,
    "__getattr__": cursors.find,
    "__iter__": cursors.iterate,
}
_DEBUG_CURSOR_HOOKS = {name: partial(cursors.call_in_parts, name) for name in bulk.METHODS}
_SCHEMA_EDITOR_HOOKS = {
    "__enter__": _calling(ConnectionGuard.begin_migration),
    "__exit__": _calling(ConnectionGuard.end_migration),
}
