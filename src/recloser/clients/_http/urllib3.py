"""Guards urllib3's `PoolManager` and its pools, and so the libraries that are built on them."""

from functools import partial
from typing import Any

from urllib3 import HTTPConnectionPool, PoolManager, Retry, exceptions

from ..._runtime.hooks import Method, hook
from .._deadline import current, shorten_sleep
from .._errors import Errors
from .._guarded import Guard, breaker_for, guard_copies, guard_of, hook_client
from .._parts import hook_part
from .request import GuardedRequest, path_of
from .urllib3_body import RELEASES, follow_body
from .urllib3_pools import as_one_call, hook_found_pool, hook_pool, hook_urllib3, inside_a_call


def adapt(manager: Any, _breaker: Guard, _library: object) -> Any:
    _hook_parts()
    hook_client(manager, "urlopen", _send_by_manager, RELEASES, guard_of)
    guard_copies(manager.__class__)
    return manager


def hook_library(_library: object) -> None:
    _hook_parts()
    hook(PoolManager, "urlopen", _send_by_manager, guard_of, RELEASES)
    hook(HTTPConnectionPool, "urlopen", _send_by_pool, guard_of, RELEASES)


def _hook_parts() -> None:
    hook_urllib3()
    for name in ("get_backoff_time", "get_retry_after"):
        hook(Retry, name, shorten_sleep, _deadline_of_retries, RELEASES)


def _deadline_of_retries(_retry: object) -> object:
    return current.get() if inside_a_call.get() else None


def _send_by_manager(
    unguarded: Method,
    manager: Any,
    guard: Guard,
    /,
    method: str,
    url: str,
    *args: Any,
    **options: Any,
) -> Any:
    send = partial(unguarded, method, url, *args, **options)
    if (breaker := breaker_for(guard, url, inside_a_call.get())) is None:
        return send()
    hook_part(manager, RELEASES, connection_from_host=hook_found_pool)
    request = _Request(breaker, method, path_of(url), partial(as_one_call, send))
    return request.with_body(options.get("body")).call()


def _send_by_pool(
    unguarded: Method, pool: Any, guard: Guard, /, method: str, url: str, *args: Any, **options: Any
) -> Any:
    send = partial(unguarded, method, url, *args, **options)
    if (breaker := breaker_for(guard, _whole_url(pool, url), inside_a_call.get())) is None:
        return send()
    hook_pool(pool)
    request = _Request(breaker, method, path_of(url), partial(as_one_call, send))
    return request.with_body(args[0] if args else options.get("body")).call()


def _whole_url(pool: Any, url: str) -> str:
    """Add the pool's host to a path. A pool that forwards to a proxy already gets the whole URL."""
    if not url.startswith("/"):
        return url
    host = f"[{pool.host}]" if ":" in pool.host else pool.host
    return f"{pool.scheme}://{host}:{pool.port or ''}{url}"


class _Refusal(exceptions.MaxRetryError, exceptions.NewConnectionError):
    """It has both bases, since urllib3 raises the first with retries on and the second without."""

    pool = conn = url = reason = None  # type: ignore[assignment]


class _Timeout(exceptions.MaxRetryError, exceptions.ReadTimeoutError):
    pool = url = reason = None  # type: ignore[assignment]


class _Request(GuardedRequest):
    errors = Errors(_Refusal, _Timeout, faults=(exceptions.HTTPError,))

    def with_body(self, body: object) -> "_Request":
        self.repeatable &= isinstance(body, bytes | str | None)
        return self

    def sockets_obey_deadline(self) -> bool:
        return True

    def status_of(self, response: Any) -> int:
        return int(response.status)

    def response_in(self, error: BaseException) -> Any:
        return None

    def discard(self, result: Any) -> None:
        result.close()
        result.release_conn()

    def follow(self, response: Any) -> Any:
        follow_body(response, self, lambda error: error)
        return response
