"""How a command ends: its exit code, and a message that is safe to print."""

from enum import IntEnum

import click


class Exit(IntEnum):
    OK = 0
    DEGRADED = 1
    USAGE = 2
    DOWN = 3
    UNREACHABLE = 4
    REFUSED = 5
    UNKNOWN_BREAKER = 6
    NOT_SHARED = 7


class CommandError(click.ClickException):
    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(printable(message))
        self.code = code

    @property
    def exit_code(self) -> int:  # type: ignore[override]
        return int(self.code)


def printable(text: object) -> str:
    """A server's text, with any characters that could control a terminal escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
