"""Following the body of a urllib3 response to its end."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from urllib3.exceptions import ProtocolError

from .._operation import Operation

# Gives the error that the client will make of one of urllib3's, which is what `fail_on` names.
Translation = Callable[[BaseException], BaseException]


def follow_body(raw: Any, operation: Operation, as_raised: Translation) -> None:
    if not hasattr(raw, "_error_catcher") or raw.isclosed() or raw.length_remaining == 0:
        operation.finish()
    elif not operation.permit.done:
        body = _Body(raw, operation, as_raised)
        raw._error_catcher, raw.release_conn = body.read, body.release
        operation.streams(raw)


class _Body:
    """Stands in for two methods of urllib3's response: one around each read, and one at its end."""

    def __init__(self, raw: Any, operation: Operation, as_raised: Translation) -> None:
        # Weakly, so that a dropped response gives back its permit and its socket at once.
        self._raw: Callable[[], Any] = weakref.ref(raw)
        self._kind = type(raw)
        self._operation, self._as_raised = operation, as_raised
        self._reading = False

    @contextmanager
    def read(self) -> Iterator[None]:
        self._reading, raw = True, self._raw()
        try:
            with self._kind._error_catcher(raw):
                yield
        except BaseException as error:
            if self._operation.deadline.left() == 0:
                self._operation.fail(error)
            self._operation.broke(self._as_raised(error))
            raise
        finally:
            self._reading = False
        if not raw.isclosed():
            return
        if getattr(raw._original_response, "length", 0):  # not every client has it checked
            self._operation.broke(self._as_raised(ProtocolError("the body was cut short")))
        self._operation.finish()

    def release(self) -> None:
        if not self._reading:
            self._operation.closed()
        if (raw := self._raw()) is not None:
            self._kind.release_conn(raw)
