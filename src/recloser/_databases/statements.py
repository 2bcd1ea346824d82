"""Reading a SQL statement: what it does to a transaction, and its name as an operation."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

LONGEST_READ = 8000  # characters of a statement
MOST_TABLES = 3

# Comments and plain text are passed over. Reading stops at any other quote or comment, since
# databases disagree about where those end.
_TOKENS = re.compile(
    r"""(?P<comment>--[^\n]*|/\*(?:(?!/\*).)*?\*/)
    |(?<![qQ])'[^'\\]*'
    |(?P<word>(?:"[^"\\]*"|`[^`]*`|\w+)(?:\.(?:"[^"\\]*"|`[^`]*`|\w+))*\(?)
    |(?P<stop>['"`]|/\*|\#(?!>)|\$\w*\$)
    |\S""",
    re.VERBOSE | re.DOTALL,
)
_TABLE = re.compile(r"[^\W\d][\w.]{0,62}")
_DIGITS = re.compile(r"\d+")  # partitions and temporary tables are one table
_BEFORE_A_TABLE = frozenset({"FROM", "JOIN", "INTO", "UPDATE", "TABLE", "CALL", "COPY"})
_NO_TABLES = frozenset({"SET", "OF", "NOWAIT", "SKIP", "LATERAL", "ONLY", "IF", "STDIN"})
_CHANGES = frozenset({"INSERT", "UPDATE", "DELETE", "MERGE", "INTO"})
_LOCKING = frozenset({"FOR", "KEY"})  # before UPDATE, in a SELECT
_HARMLESS = frozenset(
    {"SELECT", "SHOW", "EXPLAIN", "SET", "PRAGMA", "BEGIN", "SAVEPOINT", "RELEASE"}
)

_KINDS = re.compile(
    r"""\s*(?:
        (?P<begin>BEGIN[\s;]*$
            |BEGIN\s+(?:WORK|TRAN|TRANSACTION|DEFERRED|IMMEDIATE|EXCLUSIVE|ISOLATION|READ)\b
            |START\s+TRANSACTION)
        |(?P<commit>(?:COMMIT|END)(?:\s+(?:WORK|TRANSACTION))?[\s;]*$)
        |(?P<rollback>ROLLBACK(?:\s+(?:WORK|TRANSACTION))?[\s;]*$)
        |(?P<rollback_to_savepoint>ROLLBACK\s+(?:(?:WORK|TRANSACTION)\s+)?TO\b)
        |(?P<release>RELEASE\s|SELECT\s+(?:pg_advisory_unlock|RELEASE_(?:ALL_)?LOCK)\w*\s*\()
        |(?P<lock>SELECT\s+(?:pg_advisory(?:_xact)?_lock(?:_shared)?|GET_LOCK)\s*\()
    )""",
    re.IGNORECASE | re.VERBOSE,
)


class Statement(NamedTuple):
    """What a breaker knows of a statement.

    Attributes:
        name: Its verb and its tables, with none of its values.
        writes: True unless it is known to change nothing.
    """

    name: str
    writes: bool


UNKNOWN = Statement("statement", writes=True)
CLEAN_UP = "cleaning up"
FETCH = "FETCH"


def kind_of(sql: object) -> str | None:
    """Return the name of a group in `_KINDS`, or None for an ordinary statement.

    A "release" gives up a savepoint or a lock. A "lock" is meant to wait for one.
    """
    found = _KINDS.match(sql) if isinstance(sql, str) else None
    return found.lastgroup if found else None


def read(sql: object) -> Statement:
    return _read(sql[:LONGEST_READ]) if isinstance(sql, str) else UNKNOWN


@lru_cache(maxsize=256)
def _read(sql: str) -> Statement:
    words = list(_words(sql))
    keywords = [word.upper().rstrip("(") for word in words]
    if (verb := next(filter(str.isalpha, keywords), None)) is None:
        return UNKNOWN
    changes = [x for before, x in pairwise(keywords) if x in _CHANGES and before not in _LOCKING]
    if verb == "WITH":
        verb = changes[0] if changes else "SELECT"
    tables = [word for before, word in pairwise(words) if before.upper() in _BEFORE_A_TABLE]
    # With no table, the function that it calls is all that tells one SELECT from another.
    functions = [word for word in words[1:] if word.endswith("(")]
    name = f"{verb[:20]} {_listed(tables or functions[:1])}".strip()
    return Statement(name, writes=bool(changes) or verb not in _HARMLESS)


def _words(sql: str) -> Iterator[str]:
    for token in _TOKENS.finditer(sql):
        if token["stop"]:
            return
        if not token["comment"]:
            yield token["word"] or "?"


def _listed(words: list[str]) -> str:
    bare = (re.sub(r'["`(]', "", word) for word in words if word.upper() not in _NO_TABLES)
    tables = dict.fromkeys(_DIGITS.sub("*", each) for each in bare if _TABLE.fullmatch(each))
    return ", ".join(list(tables)[:MOST_TABLES])
