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
from .loan import B, Borrowed, Step, current, open_loans, step_of_all

T = TypeVar("T")
Method = Callable[..., Any]

_GIVE_BACK_WAIT = (
    1.0  # seconds; a finalizer may run inside another step, which the caller waits for
)


def hook(owner: type, names: str, handler: Method) -> None:
    """Inside a loan, have these methods call `handler(method, self, *args, **kwargs)`."""
    for name in names.split():
        if (method := getattr(owner, name, None)) is not None:  # public ones come and go
            setattr(owner, name, _hooked(method, handler))


def _hooked(method: Method, handler: Method) -> Method:
    @wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if current.get() is None:
            return method(*args, **kwargs)
        return handler(method, *args, **kwargs)

    return hooked


def hook_steps(
    owner: type, kind: type[Borrowed], find: Callable[[Any], object], steps: dict[Step, str]
) -> None:
    """Make methods steps on the session or connection that `find` gives for their `self`."""

    def take(step: Step, method: Method, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with step_of_all(kind, find(self), step):
            return method(self, *args, **kwargs)

    for step, names in steps.items():
        hook(owner, names, partial(take, step))


def let_go(kind: type[Borrowed], thing: object, send: Callable[[], T]) -> T:
    """End a stream. An abandoned call does so once its caller has closed the cut connection.

    psycopg's `close` frees memory that a thread inside the driver is using, and the process dies.
    """
    with ExitStack() as stack:
        with suppress(kind.error):
            stack.enter_context(step_or_wait(kind, thing, Step.ROLLBACK))
        return send()


@contextmanager
def step_or_wait(kind: type[B], thing: object, step: Step) -> Iterator[list[B]]:
    """A step whose refusal is raised only once the caller has finished taking the thing back."""
    with ExitStack() as stack:
        try:
            borrowed = stack.enter_context(step_of_all(kind, thing, step))
        except kind.error:
            for loan in open_loans(thing):
                if loan.revoked and loan.caller:
                    loan.given_back.wait(_GIVE_BACK_WAIT)
            raise
        yield borrowed


@contextmanager
def between_steps() -> Iterator[None]:
    """Around the program's own code, which its caller must not have to wait for."""
    with ExitStack() as stack:
        for loan in open_loans():
            stack.enter_context(loan.between_steps())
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
