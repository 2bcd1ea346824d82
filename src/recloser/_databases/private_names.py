"""The parts of database libraries that we rely on, and that their makers are free to change."""

import inspect
from importlib import import_module
from operator import attrgetter

RELEASES = {
    "sqlalchemy": "SQLAlchemy 2.0 and 2.1",
    "django": "Django 4.2 to 5.2",
    "asyncpg": "asyncpg 0.32",
    "pymysql": "PyMySQL 1.2",
    "pg8000": "pg8000 1.31",
}

# For each library: a module, and names in it. `Class:name` is one that only instances have.
_NAMES = {
    "sqlalchemy": {
        "engine": """
            Connection._trans_context_manager Connection._rollback_impl
            Connection._rollback_to_savepoint_impl Connection._is_autocommit_isolation
            Connection:_dbapi_connection Connection:_Connection__in_begin CursorResult._soft_close
            NestedTransaction._previous_nested NestedTransaction._savepoint
            NestedTransaction._deactivate_from_connection
        """,
        "engine.cursor": "BufferedRowCursorFetchStrategy._buffer_rows",
        "engine.default": "DefaultExecutionContext._is_server_side",
        "event.attr": "_CompoundListener _EmptyListener",
        "orm": """
            Session._trans_context_manager InstanceState._modified_event
            SessionTransaction:_previous_nested_transaction SessionTransaction._remove_snapshot
            SessionTransaction._expect_state
        """,
        "pool.base": "Pool._dialect Pool:_invoke_creator _ConnectionFairy._connection_record",
    },
    "django": {
        "db.backends.base.base": """
            BaseDatabaseWrapper:_thread_ident BaseDatabaseWrapper:atomic_blocks
            BaseDatabaseWrapper:savepoint_ids BaseDatabaseWrapper:commit_on_exit
            BaseDatabaseWrapper:needs_rollback BaseDatabaseWrapper:run_on_commit
            BaseDatabaseWrapper:closed_in_transaction BaseDatabaseWrapper:health_check_done
        """,
        "db.transaction": "Atomic:_from_testcase",
    },
    "asyncpg": {
        "connection": """
            Connection._transport Connection._addr Connection._params Connection._protocol
        """,
        "connect_utils": "_cancel",
        "protocol": "Protocol.backend_pid Protocol.backend_secret",
    },
    "pymysql": {"connections": "Connection._sock"},
    "pg8000": {"core": "CoreConnection:_usock"},
}


def require_private_names(library: str) -> None:
    """Fail now, and not in an outage. A library that is not listed here passes."""
    for module, names in _NAMES.get(library, {}).items():
        for name in names.split():
            if not _exists(f"{library}.{module}", name):
                raise RuntimeError(
                    f"Recloser needs {library}.{module}.{name.replace(':', '.')}, which this "
                    f"release does not have; it works with {RELEASES[library]}"
                )


def _exists(module: str, name: str) -> bool:
    path, _, of_instances = name.partition(":")
    try:
        found = attrgetter(path)(import_module(module))
    except (ImportError, AttributeError):
        return False
    return not of_instances or of_instances in _names_used_by(found)


def _names_used_by(kind: type) -> set[str]:
    """There may be no instance to ask yet, so the class's own code has to show them."""
    members = (getattr(member, "fset", member) for member in vars(kind).values())
    functions = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
    return {name for each in functions for name in each.__code__.co_names}
