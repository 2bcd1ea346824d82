"""The statements that are more to a breaker than a query."""

import re

_KINDS = re.compile(
    r"""\s*(?:
        (?P<begin>BEGIN(?:[\s;]*$|\s+(?:WORK|TRANSACTION|DEFERRED|IMMEDIATE|EXCLUSIVE|ISOLATION|READ)\b)
            |START\s+TRANSACTION)
        |(?P<commit>(?:COMMIT|END)(?:\s+(?:WORK|TRANSACTION))?[\s;]*$)
        |(?P<rollback>ROLLBACK(?:\s+(?:WORK|TRANSACTION))?[\s;]*$)
        |(?P<undo>ROLLBACK\s)
        |(?P<release>RELEASE\s)
        |(?P<lock>SELECT\s+(?:pg_advisory(?:_xact)?_lock(?:_shared)?|GET_LOCK)\s*\()
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def kind_of(sql: object) -> str | None:
    """`undo` and `release` end a savepoint. A `lock` is meant to wait."""
    found = _KINDS.match(sql) if isinstance(sql, str) else None
    return found.lastgroup if found else None
