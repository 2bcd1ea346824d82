"""Standing between a call and a database library's methods.

The libraries' own events come too late: none can refuse a rollback, or tell when a thread has
left a session. So the methods are wrapped, once a program makes its first timed call.
Outside such a call a wrapper only passes on.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, TypeVar

from ..connecting import ConnectingThread
from .loan import B, Borrowed, Use, current, open_loans, using

T = TypeVar("T")
Method = Callable[..., Any]

# Seconds. The wait needs a bound, because a finalizer may run inside another use, which the caller
# is itself waiting for.
_GIVE_BACK_WAIT = 1.0


def hook(owner: type, names: str, handler: Method) -> None:
    """Inside a loan, have these methods call `handler(method, self, *args, **kwargs)`."""
    for name in names.split():
        if (method := getattr(owner, name, None)) is not None:  # Not every release has each one.
            setattr(owner, name, _hooked(method, handler))


def _hooked(method: Method, handler: Method) -> Method:
    @wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if current.get() is None:
            return method(*args, **kwargs)
        return handler(method, *args, **kwargs)

    return hooked


def hook_uses(
    owner: type,
    kind: type[Borrowed],
    uses: dict[Use, str],
    find: Callable[[Any], object] = lambda itself: itself,
) -> None:
    """Report calls of these methods as uses of the resource that `find` gives for their `self`."""

    def report(use: Use, method: Method, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with using(kind, find(self), use):
            return method(self, *args, **kwargs)

    for use, names in uses.items():
        hook(owner, names, partial(report, use))


def close_stream(kind: type[Borrowed], resource: object, send: Callable[[], T]) -> T:
    """End a stream. An abandoned call does so once its caller has closed the cut connection.

    psycopg's `close` frees memory that a thread inside the driver is using, and the process dies.
    """
    with ExitStack() as stack:
        with suppress(kind.error):
            stack.enter_context(using_or_wait(kind, resource, Use.ROLLBACK))
        return send()


@contextmanager
def using_or_wait(kind: type[B], resource: object, use: Use) -> Iterator[list[B]]:
    """Like `using`, but a refusal is raised only once the caller has taken the resource back."""
    with ExitStack() as stack:
        try:
            borrowed = stack.enter_context(using(kind, resource, use))
        except kind.error:
            for loan in open_loans(resource):
                if loan.revoked and loan.caller:
                    loan.given_back.wait(_GIVE_BACK_WAIT)
            raise
        yield borrowed


@contextmanager
def pausing_uses() -> Iterator[None]:
    """Enclose the program's own code, which the caller must not have to wait for."""
    with ExitStack() as stack:
        for loan in open_loans():
            stack.enter_context(loan.pausing_uses())
        yield


def connect(kind: type[Borrowed], opening: Callable[[], T], discard: Callable[[T], object]) -> T:
    """Open a connection so that the call stops waiting for it if a loan is revoked."""
    if not (loans := open_loans()):
        return opening()
    context = copy_context()
    context.run(current.set, None)
    thread = ConnectingThread(context, opening, discard)
    for loan in loans:
        loan.note_connecting(kind, thread)
    thread.start()
    if not thread.wait():
        raise kind.refusal()
    return thread.outcome()
