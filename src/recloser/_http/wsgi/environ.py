"""Lending a request's environ to the helper thread of a timed route."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar
from wsgiref.types import WSGIEnvironment

from ..._databases.lending.loan import helpers_loan, open_loans
from ..._runtime.caller_thread import TIMED_OUT

T = TypeVar("T")


def lend(environ: WSGIEnvironment) -> None:
    """Make the parts that belong to the server's thread safe to use from another."""
    # uWSGI's wrapper is a function that finds the request by its thread. Other servers use a class,
    # and recognise its instances, so a class is left alone.
    if (wrapper := environ.get("wsgi.file_wrapper")) and not isinstance(wrapper, type):
        environ["wsgi.file_wrapper"] = partial(on_servers_thread, wrapper)
    if "wsgi.input" in environ:
        environ["wsgi.input"] = _Input(environ["wsgi.input"])


def on_servers_thread(work: Callable[..., T], *arguments: object) -> T:
    if (loan := helpers_loan()) is None or loan.caller is None:
        return work(*arguments)
    return loan.caller.ask(lambda: on_servers_thread(work, *arguments), _too_late)


def _too_late() -> Exception:
    return ConnectionAbortedError(TIMED_OUT)


class _Input:
    """The request's body. After the timeout, a read could take from the next request."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        if any(loan.revoked for loan in open_loans()):
            raise _too_late()
        return getattr(self._stream, name)

    def __iter__(self) -> Iterator[bytes]:
        return iter(lambda: self.readline(), b"")
