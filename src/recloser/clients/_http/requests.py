"""Guards a requests `Session`."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import urllib3
from requests import PreparedRequest, Session, exceptions
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth
from requests.sessions import SessionRedirectMixin

from ..._errors.error_readers import lineage
from ..._runtime.context_variables import SetWithin
from ..._runtime.hooks import Method, hook
from .._errors import Errors
from .._guarded import Guard, breaker_for, guard_copies, guard_of, hook_client
from .._parts import hook_part
from .request import GuardedRequest, path_of
from .urllib3_body import follow_body
from .urllib3_pools import as_one_call, hook_found_pool, hook_urllib3

_RELEASES = "requests 2"
_FIND_POOL = "get_connection_with_tls_context"

# A session calls its own `send` again for each redirect.
_sending: ContextVar[object] = ContextVar("recloser_sending", default=None)

# requests-cache or a mock can rebind the name `Session`, so the class is found through its base.
_PlainSession = next(
    kind for kind in SessionRedirectMixin.__subclasses__() if kind.__module__ == "requests.sessions"
)


def adapt(session: Any, _breaker: Guard, _library: object) -> Any:
    hook_urllib3()
    kind = session.__class__
    # A cache hit says nothing about the dependency, so only the requests that miss are guarded.
    if ("requests_cache", "CacheMixin") not in lineage(kind):
        hook_client(session, "send", _send, _RELEASES, guard_of)
    _hook_plain_session()
    guard_copies(kind)
    return session


def hook_library(_library: object) -> None:
    hook_urllib3()
    _hook_plain_session()


def _hook_plain_session() -> None:
    hook(_PlainSession, "send", _send, guard_of, _RELEASES)
    hook(_PlainSession, "prepare_request", _prepare, guard_of, _RELEASES)


def _prepare(prepare: Method, _session: Any, _guard: Guard, /, *args: Any, **kwargs: Any) -> Any:
    """Hook `send` again, since requests-mock replaces it with a function that skips our hook."""
    hook(_PlainSession, "send", _send, guard_of, _RELEASES, over_patch=True)
    return prepare(*args, **kwargs)


def _send(unguarded: Method, session: Any, guard: Guard, /, request: Any, **options: Any) -> Any:
    if not isinstance(request, PreparedRequest):
        return unguarded(request, **options)
    if (breaker := breaker_for(guard, request.url, _sending.get() is session)) is None:
        return unguarded(request, **options)

    def work() -> Any:
        with SetWithin(_sending, session):
            return as_one_call(partial(unguarded, request, **options))

    call = _Request(breaker, request.method or "", path_of(request.url), work)
    call.prepare(session, request, options.get("stream", session.stream))
    try:
        return call.call()
    finally:
        del call.session  # Otherwise a session that keeps its last response is never freed.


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

    def sockets_obey_deadline(self) -> bool:
        for each in list(self.session.adapters.values()):  # A redirect can lead to any adapter.
            if hasattr(type(each), _FIND_POOL):
                hook_part(each, _RELEASES, **{_FIND_POOL: hook_found_pool})
        adapter = self.session.get_adapter(self.request.url)
        stock = type(adapter) is HTTPAdapter and adapter.max_retries.total in (0, False)
        # An adapter with retries sleeps between them, and no socket's timeout can end a sleep.
        return self.digest or (stock and hasattr(adapter, _FIND_POOL))

    def follow(self, response: Any) -> Any:
        follow_body(
            getattr(response, "raw", None) if self.streamed else None, self, _as_requests_raises
        )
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
