"""One row of the table of errors."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum

from ..error_readers import Codes, lineage


class Meaning(Enum):
    ANSWERED = "answered"
    NOT_ASKED = "not asked"
    IN_TROUBLE = "in trouble"


ANSWERED, NOT_ASKED, IN_TROUBLE = Meaning
# A wrapper takes the meaning of the error inside it. If that is unknown, later rows apply.
WRAPPER = None


class Row:
    """One kind of error. The text arguments are comma-separated lists.

    Args:
        libraries: The top-level modules that define the classes. Empty for any error at all.
        classes: Their names. Subclasses match too.
        reader: Finds the error's codes, if its class is not enough.
        codes: The error must have one of these codes. `abc*` matches a prefix, and `*abc*` matches
            anywhere.
    """

    def __init__(
        self,
        meaning: Meaning | None,
        libraries: str,
        classes: str,
        reader: Callable[[object], Codes] | None = None,
        codes: str = "",
    ) -> None:
        self.meaning, self.reader = meaning, reader
        self.libraries, self.classes, self.codes = map(_split, (libraries, classes, codes))
        self._prefixes = tuple(code[:-1] for code in self.codes if code.endswith("*"))
        self._parts = tuple(prefix[1:] for prefix in self._prefixes if prefix.startswith("*"))

    def covers(self, kind: type) -> bool:
        return not self.libraries or any(
            library in self.libraries and name in self.classes for library, name in lineage(kind)
        )

    def has(self, code: str) -> bool:
        if self._parts and any(part in code for part in self._parts):
            return True
        return code in self.codes or code.startswith(self._prefixes)


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.split(", ")) if text else ()


def codes_of(reader: Callable[[object], Codes], subject: object) -> list[str]:
    codes: list[str] = []
    with suppress(Exception):  # The attributes may be missing, or be properties that raise.
        for code in reader(subject):
            if isinstance(code, str | int):
                codes.append(str(code))
    return codes
