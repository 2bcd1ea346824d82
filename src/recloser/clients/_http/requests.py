"""A requests `Session`."""

from contextvars import ContextVar
from typing import Any

import urllib3
from requests import PreparedRequest, Session, exceptions
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth

from ..._errors.error_readers import lineage
from ..._runtime.hooks import Method, hook
from .._errors import Errors
from .._guarded import guard_copies, guarded, hook_client
from .._timed import time_part
from .request import Breaker, GuardedRequest, path_of
from .urllib3 import fit_found_pool, hook_urllib3
from .urllib3_body import follow_body

_RELEASES = "requests 2"
_FIND_POOL = "get_connection_with_tls_context"

# A session calls its own `send` again for each redirect.
_sending: ContextVar[Session | None] = ContextVar("recloser_sending", default=None)


def adapt(session: Any, _breaker: Breaker, _library: object) -> Any:
    hook_urllib3()
    kind = session.__class__
    if ("requests_cache", "CacheMixin") in lineage(kind):
        # A hit says nothing about the dependency, so only what the cache passes on is guarded.
        # `Session` is not taken by its name, which `install_cache` gives to another class.
        plain = next(base for base in kind.__mro__ if base.__module__ == "requests.sessions")
        hook(plain, "send", _send, guarded.get, _RELEASES)
    else:
        hook_client(session, "send", _send, _RELEASES)
    guard_copies(kind)
    return session


def _send(
    unguarded: Method, session: Any, breaker: Breaker, /, request: Any, **options: Any
) -> Any:
    if _sending.get() is session or not isinstance(request, PreparedRequest):
        return unguarded(request, **options)

    def work() -> Any:
        token = _sending.set(session)
        try:
            return unguarded(request, **options)
        finally:
            _sending.reset(token)

    operation = _Request(breaker, request.method or "", request.url, path_of(request.url), work)
    operation.prepare(session, request, options.get("stream", session.stream))
    try:
        return operation.call()
    finally:
        del operation.session  # or one that keeps its last response would keep both for good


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
            if hasattr(type(each), _FIND_POOL):
                time_part(each, _RELEASES, **{_FIND_POOL: fit_found_pool})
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
