"""The sessions and connections that a timed call borrows from its caller, and getting them back.

A *resource* here is a session or a connection. A *use* is one call of a library's method on a
resource. The loan knows which uses are in progress. So at the deadline it can refuse new ones, cut
the connection under a statement, and wait until the caller can safely have its resources again.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Self, TypeVar

from ..._runtime.caller_thread import TIMED_OUT, CallerThread
from ..._runtime.timed_work import is_finishing_work
from ..connecting import ConnectingThread


class Use(Enum):
    """What a library's method does with a session or a connection."""

    CHANGE = auto()  # It changes only the library's own state, or goes on to one of the others.
    ROLLBACK = auto()
    STATEMENT = auto()
    COMMIT = auto()


class Borrowed:
    """What a loan knows of one resource. Each library has its own subclasses.

    Attributes:
        error: What an abandoned call gets. It is an error that the library can clean up after.
        made_by_call: Whether the call made it. The caller may still get it, as on Flask's `g`.
        finishes_work: Whether the call made it after its deadline, to finish work that it had
            begun elsewhere, such as a payment. Such a resource is left alone.
        reached_database: Whether the call has talked to the database through it.
        streams: How many of the call's server-side cursors, COPYs and streams may be open.
        cursors: The call's SQLite cursors, which do their work as their rows are fetched.
    """

    error: ClassVar[type[Exception]]
    finishes_work = reached_database = is_cut = False
    streams = 0

    def __init__(self, resource: Any, *, made_by_call: bool) -> None:
        self.resource: Any = weakref.proxy(resource)
        self.made_by_call = made_by_call
        self.cursors: weakref.WeakSet[Any] = weakref.WeakSet()
        self.was_in_transaction = self.in_transaction()

    @classmethod
    def refusal(cls) -> Exception:
        return cls.error(TIMED_OUT)

    def in_transaction(self) -> bool:
        return bool(self.resource.in_transaction())

    def prepare_cut(self) -> None:
        """Note whatever `cut` will need. It runs on the call's thread, before each use."""

    def cut(self) -> None:
        """End the call's wait for the database. It runs on another thread."""

    def after_cut(self) -> None:
        """Clean up on the call's thread, as that leaves the use that was cut."""

    def close_cursors(self) -> None:
        """An open SQLite cursor keeps its lock, and makes an interrupt end later statements."""
        for cursor in list(self.cursors):
            with suppress(Exception):
                cursor.close()

    def forbid_commit(self) -> None:
        """Keep the call's own open transaction from being committed, from any thread."""

    def take_back(self) -> None:
        """See that the caller commits nothing of what its abandoned call did."""

    def give_back(self) -> None:
        """Undo what it took to share the resource. It runs at the end of every loan."""

    def helper_ends(self) -> None:
        """Close what belongs to the call's helper thread, just before that ends."""


B = TypeVar("B", bound=Borrowed)


@dataclass(slots=True, eq=False)
class _UseInProgress:
    borrowed: Borrowed
    thread: int
    commits: bool = False


class Loan:
    """Follows one call's use of databases, so that the call can be stopped without harm.

    The call runs inside its `with` block.

    Attributes:
        caller: The thread that waits for the call, and goes on without it if it is revoked.
        event_loop_thread: A thread that is not followed, because cancellation stops the call there.
        given_back: Set once the caller of a revoked call has closed the connections that were cut.
    """

    revoked = has_ended = False
    given_back: threading.Event
    event_loop_thread: int | None = None
    _borrowed: "weakref.WeakKeyDictionary[Any, Borrowed] | None" = None  # Most borrow nothing.

    def __init__(self, *, caller: CallerThread | None = None) -> None:
        self.caller, self.outer = caller, current.get()
        self._connecting: list[weakref.ref[ConnectingThread[Any]]] = []
        self._changed = caller.changed if caller else threading.RLock()
        self._uses: list[_UseInProgress] = []

    def __enter__(self) -> Self:
        current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        if current.get() is self:
            current.set(self.outer)
        self.has_ended = True
        if self.caller is None:
            return self.give_back()
        for _resource, borrowed in self._resources():
            borrowed.helper_ends()
        if self.revoked:  # Wait, so that the bound on abandoned threads covers these too.
            for thread in self._connecting_threads():
                thread.join()

    # The call's side

    def borrow(self, kind: type[B], resource: object, *, made: bool = False) -> B:
        """Note a resource that the call has found, or has just `made`."""
        with self._changed:
            if self._borrowed is None:
                self._borrowed = weakref.WeakKeyDictionary()
            if not isinstance(borrowed := self._borrowed.get(resource), kind):
                if self.revoked and self.caller and not made:
                    raise kind.refusal()
                # A connection that the caller's session makes belongs to the caller too.
                enclosing = self._uses_on_this_thread()
                made_by_call = made and all(each.borrowed.made_by_call for each in enclosing)
                borrowed = self._borrowed[resource] = kind(resource, made_by_call=made_by_call)
                is_new = made and all(each.borrowed.finishes_work for each in enclosing)
                borrowed.finishes_work = is_new and self.revoked and is_finishing_work()
            return borrowed

    def note_connecting(self, kind: type[Borrowed], thread: ConnectingThread[Any]) -> None:
        """Remember a thread that is about to open a connection for the call, or refuse it."""
        with self._changed:
            if self.revoked and not is_finishing_work():
                raise kind.refusal()
            # The references are weak, because a thread that has ended still holds its connection.
            self._connecting = [weakref.ref(each) for each in (*self._connecting_threads(), thread)]

    def _connecting_threads(self) -> list[ConnectingThread[Any]]:
        return [thread for reference in self._connecting if (thread := reference())]

    @contextmanager
    def using(self, kind: type[B], resource: object, use: Use) -> Iterator[B]:
        """Enclose a library's method. Once the loan is revoked, only clean-up is let through."""
        with self._changed:
            borrowed, enclosing = self.borrow(kind, resource), self._uses_on_this_thread()
            is_exempt = borrowed.finishes_work or any(each.commits for each in enclosing)
            if self.revoked and not is_exempt:
                # After a timeout, the caller waits only for work on the resources that it lent.
                # If it is not waiting for this thread, it may be using them again already.
                caller_waits = any(not each.borrowed.made_by_call for each in enclosing)
                is_callers_again = self.caller and not (caller_waits or borrowed.made_by_call)
                if use in (Use.STATEMENT, Use.COMMIT) or is_callers_again:
                    raise kind.refusal()
            borrowed.prepare_cut()
            self._uses.append(this := _UseInProgress(borrowed, threading.get_ident()))
            for each in (*enclosing, this):
                each.borrowed.reached_database |= use is not Use.CHANGE
                # This lasts until the outer use ends, since a session may commit many databases.
                each.commits |= use is Use.COMMIT
        try:
            yield borrowed
        finally:
            with self._changed:
                if borrowed.is_cut and all(each.borrowed is not borrowed for each in enclosing):
                    borrowed.close_cursors()
                    borrowed.after_cut()
                self._uses.remove(this)
                self._forbid_own_commits()
                self._wake_caller()

    @contextmanager
    def pausing_uses(self) -> Iterator[None]:
        """Enclose the program's own code, where a library runs it as the last part of a use."""
        with self._changed:
            paused = self._uses_on_this_thread()
            self._uses = [each for each in self._uses if each not in paused]
            self._wake_caller()
        try:
            yield
        finally:
            with self._changed:
                self._uses += paused

    def has_committed_only(self, resource: object) -> bool:
        """Whether this thread has been through a COMMIT, and is using no other resource."""
        uses = self._uses_on_this_thread()
        borrowed = self._borrowed and self._borrowed.get(resource)
        return any(use.commits for use in uses) and all(use.borrowed is borrowed for use in uses)

    def follows(self, resource: object) -> bool:
        """Whether the loan applies to the current code, if that uses this resource.

        A thread that the call started keeps the call's context, and may outlive the call. Then only
        the resources of a revoked loan are still kept from it.
        """
        if self.event_loop_thread == threading.get_ident():
            return False
        return not self.has_ended or (
            self.revoked and resource is not None and resource in (self._borrowed or ())
        )

    def _forbid_own_commits(self) -> None:
        """Repeat this after each use: an abandoned call keeps the resources that it made."""
        if self.revoked and not self.is_committing:
            for _resource, borrowed in self._resources():
                if borrowed.made_by_call and not borrowed.finishes_work:
                    borrowed.forbid_commit()

    def _wake_caller(self) -> None:
        if self.caller:
            self.caller.changed.notify_all()

    def _uses_on_this_thread(self) -> list[_UseInProgress]:
        return [each for each in self._uses if each.thread == threading.get_ident()]

    # The caller's side

    @property
    def is_committing(self) -> bool:
        return any(each.commits for each in self._uses)

    def revoke(self) -> None:
        """Refuse the call's later uses, and end its wait for a database, unless for a COMMIT."""
        with self._changed:
            self.given_back = threading.Event()
            self.revoked = True
            self._forbid_own_commits()
            if not self.is_committing:
                for _resource, borrowed in self._resources():
                    if borrowed.streams or (self._uses and borrowed.reached_database):
                        borrowed.cut()
            for thread in self._connecting_threads():
                thread.interrupt_wait()

    def give_back(self) -> None:
        """Return the caller's resources. If revoked, first wait for the call to leave them."""
        if self.revoked and self.caller:
            self.caller.wait(self._has_left_callers_resources)
        for resource, borrowed in self._resources():
            if self.revoked and not borrowed.made_by_call:
                # If the caller has itself been abandoned, it may no longer touch the resource.
                kind = type(borrowed)
                with suppress(kind.error), using(kind, resource, Use.CHANGE):
                    borrowed.close_cursors()
                    borrowed.take_back()
            borrowed.give_back()
        if self.revoked:
            self.given_back.set()

    def _has_left_callers_resources(self) -> bool:
        return all(use.borrowed.made_by_call and not use.commits for use in self._uses)

    def _resources(self) -> list[tuple[Any, Borrowed]]:
        if self._borrowed is None:
            return []
        with self._changed:
            return list(self._borrowed.items())


current: ContextVar[Loan | None] = ContextVar("recloser_loan", default=None)


def open_loans(resource: object = None) -> list[Loan]:
    """Return the loans of the calls that the current code runs inside, outermost first."""
    loans, loan = [], current.get()
    while loan is not None:
        if loan.follows(resource):
            loans.append(loan)
        loan = loan.outer
    return loans[::-1]


def is_abandoned() -> bool:
    """Whether this code is part of a call that has timed out, and that its caller has left."""
    return any(loan.revoked and loan.caller for loan in open_loans())


def helpers_loan() -> Loan | None:
    """Return the loan of the call that this thread was started for, if it is a helper thread."""
    me = threading.get_ident()
    return next((each for each in open_loans() if each.caller and each.caller.helper == me), None)


@contextmanager
def using(kind: type[B], resource: object, use: Use) -> Iterator[list[B]]:
    """Report a use to every open loan. Any of them may refuse it."""
    with ExitStack() as stack:
        loans = open_loans(resource)
        yield [stack.enter_context(loan.using(kind, resource, use)) for loan in loans]
