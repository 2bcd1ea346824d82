"""The operation that a statement is: its verb and its tables, with none of its values."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

LONGEST_READ = 8000  # characters of a statement
MOST_TABLES = 3

# A quote that is not the start of plain text may hide anything, so reading stops there.
_TOKENS = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|$)|'[^'\\]*'
    |(?P<word>(?:"[^"\\]*"|`[^`]*`|\w+)(?:\.(?:"[^"\\]*"|`[^`]*`|\w+))*\(?)
    |(?P<stop>['"`\#]|\$\w*\$)
    |(?P<other>\S)""",
    re.VERBOSE | re.DOTALL,
)
_TABLE = re.compile(r"[^\W\d][\w.]{0,62}")
_DIGITS = re.compile(r"\d+")  # partitions and temporary tables are one table
_BEFORE_A_TABLE = frozenset({"FROM", "JOIN", "INTO", "UPDATE", "TABLE", "CALL", "COPY"})
_NO_TABLES = frozenset({"SET", "OF", "NOWAIT", "SKIP", "LATERAL", "ONLY", "IF", "STDIN"})
_CHANGES = frozenset({"INSERT", "UPDATE", "DELETE", "MERGE"})
_WRITES = _CHANGES | {"REPLACE", "CREATE", "ALTER", "DROP", "TRUNCATE", "CALL"}


class Statement(NamedTuple):
    name: str
    writes: bool = False


UNKNOWN = Statement("statement")
CLEAN_UP = "cleaning up"


def read(sql: object) -> Statement:
    return _read(sql[:LONGEST_READ]) if isinstance(sql, str) else UNKNOWN


@lru_cache(maxsize=256)
def _read(sql: str) -> Statement:
    words = list(_words(sql))
    keywords = [word.upper().rstrip("(") for word in words]
    if (verb := next(filter(str.isalpha, keywords), None)) is None:
        return UNKNOWN
    if verb == "WITH":
        verbs = (word for before, word in pairwise(keywords) if before != "FOR")
        verb = next((word for word in verbs if word in _CHANGES), "SELECT")
    named = [
        word for before, word in zip(keywords, words[1:], strict=False) if before in _BEFORE_A_TABLE
    ]
    # With no table, the function that it calls is all that tells one SELECT from another.
    named = named or [word for word in words[1:] if word.endswith("(")][:1]
    bare = (re.sub(r'["`(]', "", word) for word in named if word.upper() not in _NO_TABLES)
    tables = dict.fromkeys(_DIGITS.sub("*", each) for each in bare if _TABLE.fullmatch(each))
    return Statement(
        f"{verb[:20]} {', '.join(list(tables)[:MOST_TABLES])}".strip(), verb in _WRITES
    )


def _words(sql: str) -> Iterator[str]:
    for token in _TOKENS.finditer(sql):
        if token["stop"]:
            return
        if not token[0].startswith(("--", "/*")):
            yield token["word"] or "?"
