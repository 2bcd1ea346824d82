"""The calls that a Redis or Valkey client makes: commands, pipelines and housekeeping."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

from ..._breaker import gate_of
from ..._calling.circuit_breaker import CircuitBreaker
from ..._errors.outcomes import FAILURE
from .._call import ClientCall
from .._errors import Errors
from .._libraries import library_of
from .commands import READS, blocking_time_of, is_read, name_of, word

# This is set while a lock is being released. If that were refused, the lock might be held forever.
releasing: ContextVar[bool] = ContextVar("recloser_releasing", default=False)


def redis_of(thing: object) -> Any:
    """Return the module, redis or valkey, that this object or class comes from."""
    return library_of(thing, "redis", "valkey")


@cache
def _errors(library: Any) -> Errors:
    base = library.ValkeyError if library.__name__ == "valkey" else library.RedisError
    return Errors(library.ConnectionError, library.TimeoutError, faults=(base,))


class RedisCall(ClientCall):
    """A call to Redis. `owner` is the client, pipeline or subscription that makes it."""

    def __init__(
        self, owner: object, breaker: CircuitBreaker, name: str, send: Callable[[], Any]
    ) -> None:
        super().__init__(gate_of(breaker), name, send)
        self.errors = _errors(redis_of(owner))


class Housekeeping(RedisCall):
    """A call, such as SUBSCRIBE, that changes no data and has no reply for `fail_if` to see."""

    changes_things = False

    def conclude(self, result: Any) -> Any:
        self.finish()
        return result


class Command(RedisCall):
    def __init__(
        self,
        owner: object,
        breaker: CircuitBreaker,
        send: Callable[[], Any],
        words: Sequence[object],
    ) -> None:
        super().__init__(owner, breaker, name_of(words), send)
        self.refusable = not releasing.get()
        self.changes_things = not (words and is_read(words))
        if words:
            self.repeatable, self.blocks_for = word(words[0]) in READS, blocking_time_of(words)


class Batch(RedisCall):
    def conclude(self, result: Any) -> Any:
        for reply in result:  # With `raise_on_error=False`, errors are among the replies.
            if isinstance(reply, self.errors.faults) and self.judge_error(reply) is FAILURE:
                self.settle(FAILURE, reply)
        return super().conclude(result)
