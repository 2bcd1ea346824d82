"""Giving a context variable a value for the length of a block."""

from contextlib import suppress
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class SetWithin(Generic[T]):
    """It is a class because `contextmanager` assigns to an error, which a frozen one forbids."""

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):  # A coroutine may be collected in another context.
            self._variable.reset(self._token)
