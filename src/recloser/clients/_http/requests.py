"""A requests `Session`."""

from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import urllib3
from requests import PreparedRequest, Session, exceptions
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth

from ..._core.error_readers import lineage
from .._errors import Errors
from .._intercept import Method, intercept
from .request import Breaker, GuardedRequest
from .urllib3 import fit_found_pool
from .urllib3_body import follow_body

_FIND_POOL = "get_connection_with_tls_context"

# A session calls its own `send` again for each redirect.
_sending: ContextVar[Session | None] = ContextVar("recloser_sending", default=None)


def adapt(session: Any, breaker: Breaker, _library: object) -> Any:
    kind: type = type(session)
    if ("requests_cache", "CacheMixin") in lineage(kind):
        session.__class__ = _guarded_below_cache(kind)
    else:
        intercept(session, "send", partial(_send, session, breaker))
    return session


@cache
def _guarded_below_cache(kind: type) -> Any:
    """A hit says nothing about the dependency, so only what the cache passes on is guarded."""
    # Not by its name in `requests`, which `install_cache` gives to another class.
    plain: Any = next(base for base in kind.__mro__ if base.__module__ == "requests.sessions")

    class Guarded(plain):  # type: ignore[misc]
        def send(self, request: Any, **options: Any) -> Any:
            return _send(self, self._recloser, super().send, request, **options)

    return type(kind.__name__, (kind, Guarded), {"__module__": kind.__module__})


def _send(session: Any, breaker: Breaker, unguarded: Method, request: Any, **options: Any) -> Any:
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


class _Request(GuardedRequest):
    errors = Errors(
        refusal=exceptions.ConnectionError,
        timeout=exceptions.ReadTimeout,
        faults=(exceptions.RequestException, urllib3.exceptions.HTTPError),
    )
    status_error = exceptions.HTTPError

    def prepare(self, session: Session, request: PreparedRequest, streamed: bool) -> None:
        self.session, self.request, self.streamed = session, request, streamed
        # Digest auth keeps its state by thread, and answers one challenge for a prepared request.
        owners = [getattr(hook, "__self__", None) for hook in request.hooks.get("response", ())]
        self.digest = any(isinstance(owner, HTTPDigestAuth) for owner in owners)
        self.repeatable &= isinstance(request.body, bytes | str | None) and not self.digest

    def sockets_keep_time(self) -> bool:
        for each in list(self.session.adapters.values()):  # a redirect can lead to any
            if hasattr(each, _FIND_POOL):
                intercept(each, _FIND_POOL, fit_found_pool)
        adapter = self.session.get_adapter(self.request.url)
        stock = type(adapter) is HTTPAdapter and adapter.max_retries.total in (0, False)
        return self.digest or (stock and hasattr(adapter, _FIND_POOL))  # urllib3's retries sleep

    def follow(self, response: Any) -> Any:
        follow_body(response.raw if self.streamed else None, self, _as_requests_raises)
        return response


def _as_requests_raises(error: BaseException) -> BaseException:
    for theirs, raised in (
        (urllib3.exceptions.ProtocolError, exceptions.ChunkedEncodingError),
        (urllib3.exceptions.ReadTimeoutError, exceptions.ConnectionError),
        (urllib3.exceptions.SSLError, exceptions.SSLError),
    ):
        if isinstance(error, theirs):
            return raised(str(error))
    return error
