"""The sessions and connections that a call borrows from its caller, and getting them back."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Self, TypeVar

from ..._runtime.caller_thread import TIMED_OUT, CallerThread
from ..connecting import ConnectingThread


class Step(Enum):
    """What a library's method does with a session or a connection."""

    CHANGE = auto()  # to the library's own state, or by way of the steps below
    ROLLBACK = auto()
    STATEMENT = auto()
    COMMIT = auto()


class Borrowed:
    """A session or a connection that a call has touched. Each library has its own kinds.

    Attributes:
        error: What an abandoned call gets: a kind that the library knows how to clean up after.
        own: Whether the call made it. It may still leave it for its caller, as on Flask's `g`.
        used: Whether the call has talked to the database through it.
        streams: How many exchanges the call keeps open between steps, as a server-side cursor does.
        cursors: SQLite's, which do their statement's work as their rows are fetched.
    """

    error: ClassVar[type[Exception]]
    used = is_cut = False
    streams = 0

    def __init__(self, thing: Any, *, own: bool) -> None:
        self.thing: Any = weakref.proxy(thing)
        self.own = own
        self.cursors: weakref.WeakSet[Any] = weakref.WeakSet()
        self.was_in_transaction = self.in_transaction()

    @classmethod
    def refusal(cls) -> Exception:
        return cls.error(TIMED_OUT)

    def in_transaction(self) -> bool:
        return bool(self.thing.in_transaction())

    def prepare_cut(self) -> None:
        """On the call's thread, before each step."""

    def cut(self) -> None:
        """End its wait for the database, from another thread."""

    def after_cut(self) -> None:
        """On the call's thread, as it leaves the step that was cut."""

    def close_cursors(self) -> None:
        """While one is open it keeps its lock, and an interrupt ends every later statement too."""
        for cursor in list(self.cursors):
            with suppress(Exception):
                cursor.close()

    def spoil(self) -> None:
        """Keep the call's own open transaction from being committed, from any thread."""

    def take_back(self) -> None:
        """See that the caller commits nothing of what its abandoned call did."""

    def give_back(self) -> None:
        """The loan is over, one way or the other."""

    def helper_ends(self) -> None:
        """On the call's helper thread, as the last thing that it does."""


B = TypeVar("B", bound=Borrowed)


@dataclass(slots=True, eq=False)
class _StepInProgress:
    borrowed: Borrowed
    thread: int
    commits: bool = False


class Loan:
    """Follows one call's use of databases, so that the call can be stopped without harm.

    The call runs inside its `with` block.

    Attributes:
        caller: The thread that waits for the call, and goes on without it if it is revoked.
        skips: The thread of an event loop, where a cancellation stops the call instead.
        given_back: Set once the caller of a revoked call has closed the connections that were cut.
    """

    revoked = over = False
    given_back: threading.Event
    skips: int | None = None
    _borrowed: "weakref.WeakKeyDictionary[Any, Borrowed] | None" = None  # most calls borrow nothing

    def __init__(self, *, caller: CallerThread | None = None) -> None:
        self.caller, self.outer = caller, current.get()
        self._connecting: list[weakref.ref[ConnectingThread[Any]]] = []
        self._changed = caller.changed if caller else threading.RLock()
        self._steps: list[_StepInProgress] = []

    def __enter__(self) -> Self:
        current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        if current.get() is self:
            current.set(self.outer)
        self.over = True
        if self.caller is None:
            return self.give_back()
        for _thing, borrowed in self._all():
            borrowed.helper_ends()
        if self.revoked:  # so that the bound on abandoned threads covers these too
            for thread in self._connecting_threads():
                thread.join()

    # The call's side

    def borrow(self, kind: type[B], thing: object, *, made: bool = False) -> B:
        """Note a thing that the call has found, or has just `made`."""
        with self._changed:
            if self._borrowed is None:
                self._borrowed = weakref.WeakKeyDictionary()
            if not isinstance(borrowed := self._borrowed.get(thing), kind):
                if self.revoked and self.caller and not made:
                    raise kind.refusal()
                own = made and all(each.borrowed.own for each in self._on_this_thread())
                borrowed = self._borrowed[thing] = kind(thing, own=own)
            return borrowed

    def note_connecting(self, kind: type[Borrowed], thread: ConnectingThread[Any]) -> None:
        """Remember a thread that is about to open a connection for the call, or refuse it."""
        with self._changed:
            if self.revoked:
                raise kind.refusal()
            # The references are weak, because a thread that has ended still holds its connection.
            self._connecting = [weakref.ref(each) for each in (*self._connecting_threads(), thread)]

    def _connecting_threads(self) -> list[ConnectingThread[Any]]:
        return [thread for reference in self._connecting if (thread := reference())]

    @contextmanager
    def step(self, kind: type[B], thing: object, step: Step) -> Iterator[B]:
        """Around a library's method. Once the loan is revoked, only cleaning up is let through."""
        with self._changed:
            borrowed, around = self.borrow(kind, thing), self._on_this_thread()
            if self.revoked and not any(each.commits for each in around):
                # The caller waits for a step on something of its own, and for no other.
                is_awaited = any(not each.borrowed.own for each in around)
                is_callers_again = self.caller and not (is_awaited or borrowed.own)
                if step in (Step.STATEMENT, Step.COMMIT) or is_callers_again:
                    raise kind.refusal()
            borrowed.prepare_cut()
            self._steps.append(this := _StepInProgress(borrowed, threading.get_ident()))
            for each in (*around, this):
                each.borrowed.used |= step is not Step.CHANGE
                each.commits |= step is Step.COMMIT  # to its end: a session has many databases
        try:
            yield borrowed
        finally:
            with self._changed:
                if borrowed.is_cut and all(each.borrowed is not borrowed for each in around):
                    borrowed.close_cursors()
                    borrowed.after_cut()
                self._steps.remove(this)
                self._spoil_own()
                self._wake_caller()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Around the program's own code, where a library runs it as the last part of a step."""
        with self._changed:
            paused = self._on_this_thread()
            self._steps = [each for each in self._steps if each not in paused]
            self._wake_caller()
        try:
            yield
        finally:
            with self._changed:
                self._steps += paused

    def has_committed_only(self, thing: object) -> bool:
        """Whether this thread has been through a COMMIT, and is in no step on any other thing."""
        steps, borrowed = self._on_this_thread(), self._borrowed and self._borrowed.get(thing)
        return any(x.commits for x in steps) and all(x.borrowed is borrowed for x in steps)

    def follows(self, thing: object) -> bool:
        """A thread that the call started keeps its context, and may outlive it."""
        if self.skips == threading.get_ident():
            return False
        return not self.over or (
            self.revoked and thing is not None and thing in (self._borrowed or ())
        )

    def _spoil_own(self) -> None:
        """They are never taken back, so an abandoned call may go on changing them."""
        if self.revoked and not self.is_committing:
            for _thing, borrowed in self._all():
                if borrowed.own:
                    borrowed.spoil()

    def _wake_caller(self) -> None:
        if self.caller:
            self.caller.changed.notify_all()

    def _on_this_thread(self) -> list[_StepInProgress]:
        return [each for each in self._steps if each.thread == threading.get_ident()]

    # The caller's side

    @property
    def is_committing(self) -> bool:
        return any(each.commits for each in self._steps)

    def revoke(self) -> None:
        """Refuse the call's later steps, and end its wait for a database, unless for a COMMIT."""
        with self._changed:
            self.given_back = threading.Event()
            self.revoked = True
            self._spoil_own()
            if not self.is_committing:
                for _thing, borrowed in self._all():
                    if borrowed.streams or (self._steps and borrowed.used):
                        borrowed.cut()
            for thread in self._connecting_threads():
                thread.interrupt_wait()

    def give_back(self) -> None:
        """Return the caller's things to it. If revoked, first wait for the call to leave them."""
        if self.revoked and self.caller:
            self.caller.wait(lambda: all(s.borrowed.own and not s.commits for s in self._steps))
        for thing, borrowed in self._all():
            if self.revoked and not borrowed.own:
                # The caller may have been abandoned in turn, and then they are not its to touch.
                kind = type(borrowed)
                with suppress(kind.error), step_of_all(kind, thing, Step.CHANGE):
                    borrowed.close_cursors()
                    borrowed.take_back()
            borrowed.give_back()
        if self.revoked:
            self.given_back.set()

    def _all(self) -> list[tuple[Any, Borrowed]]:
        if self._borrowed is None:
            return []
        with self._changed:
            return list(self._borrowed.items())


current: ContextVar[Loan | None] = ContextVar("recloser_loan", default=None)


def open_loans(thing: object = None) -> list[Loan]:
    """Those of the calls that the current code runs inside, outermost first."""
    loans, loan = [], current.get()
    while loan is not None:
        if loan.follows(thing):
            loans.append(loan)
        loan = loan.outer
    return loans[::-1]


def helpers_loan() -> Loan | None:
    """The loan of the call that this thread was started for, if it is a helper thread."""
    me = threading.get_ident()
    return next((each for each in open_loans() if each.caller and each.caller.helper == me), None)


@contextmanager
def step_of_all(kind: type[B], thing: object, step: Step) -> Iterator[list[B]]:
    with ExitStack() as stack:
        yield [stack.enter_context(each.step(kind, thing, step)) for each in open_loans(thing)]
