"""A requests `Session`."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import urllib3
from requests import PreparedRequest, Session, exceptions
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth

from ._request import Breaker, Errors, GuardedRequest
from ._urllib3 import fit

# A session calls its own `send` again for each redirect.
_sending: ContextVar[Session | None] = ContextVar("recloser_sending", default=None)


def adapt(_library: object, session: Session, breaker: Breaker) -> Callable[..., Any]:
    def send(unguarded: Callable[..., Any], request: Any, **options: Any) -> Any:
        if _sending.get() is session or not isinstance(request, PreparedRequest):
            return unguarded(request, **options)

        def work() -> Any:
            token = _sending.set(session)
            try:
                return unguarded(request, **options)
            finally:
                _sending.reset(token)

        guarded = _Request(breaker, request.method or "", request.url, work)
        guarded.prepare(session, request, options.get("stream", session.stream))
        return guarded.call()

    return send


class _Request(GuardedRequest):
    errors = Errors(
        refusal=exceptions.ConnectionError,
        timeout=exceptions.ReadTimeout,
        status=exceptions.HTTPError,
        faults=(exceptions.RequestException, urllib3.exceptions.HTTPError),
    )

    def prepare(self, session: Session, request: PreparedRequest, streamed: bool) -> None:
        self.session, self.request, self.streamed = session, request, streamed
        # Digest auth keeps its state by thread, and answers one challenge for a prepared request.
        owners = [getattr(hook, "__self__", None) for hook in request.hooks.get("response", ())]
        self.digest = any(isinstance(owner, HTTPDigestAuth) for owner in owners)
        self.replayable = isinstance(request.body, bytes | str | None) and not self.digest

    def sockets_keep_time(self) -> bool:
        # All of them, because a redirect can lead to any.
        fitted = [adapter for adapter in list(self.session.adapters.values()) if fit(adapter)]
        adapter = self.session.get_adapter(self.request.url)
        stock = type(adapter) is HTTPAdapter and adapter.max_retries.total in (0, False)
        return self.digest or (stock and adapter in fitted)  # urllib3's retries sleep

    def follow(self, response: Any) -> Any:
        raw = response.raw
        arriving = self.streamed and hasattr(raw, "_error_catcher") and not raw.isclosed()
        if not arriving or raw.length_remaining == 0:
            self.finish()
        elif not self.permit.done:
            self.permit.answered()
            body = _Body(raw, self)
            raw._error_catcher, raw.release_conn = body.read, body.release
            self.permit.tie_to(raw)
        return response


class _Body:
    """Stands in for two methods of urllib3's response: one around each read, and one at its end."""

    def __init__(self, raw: Any, guarded: GuardedRequest) -> None:
        # Weakly, so that a dropped response gives back its permit and its socket at once.
        self._raw, self._kind, self._guarded = weakref.proxy(raw), type(raw), guarded
        self._reading = False

    @contextmanager
    def read(self) -> Iterator[None]:
        self._reading = True
        try:
            with self._kind._error_catcher(self._raw):
                yield
        except BaseException as error:
            self._guarded.broke(_as_requests_raises(error))
            raise
        finally:
            self._reading = False
        if self._raw.isclosed():
            self._guarded.finish()

    def release(self) -> None:
        if not self._reading:
            self._guarded.closed()
        with suppress(ReferenceError):
            self._kind.release_conn(self._raw)


def _as_requests_raises(error: BaseException) -> BaseException:
    """The error that `iter_content` makes of one, which is the one that `fail_on` will name."""
    for theirs, raised in (
        (urllib3.exceptions.ProtocolError, exceptions.ChunkedEncodingError),
        (urllib3.exceptions.ReadTimeoutError, exceptions.ConnectionError),
        (urllib3.exceptions.SSLError, exceptions.SSLError),
    ):
        if isinstance(error, theirs):
            return raised(str(error))
    return error
