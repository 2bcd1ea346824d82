"""A `Redis` of redis-py, blocking or async."""

from functools import partial
from typing import Any

from ..._core.breaker import CircuitBreaker, gate_of
from .._intercept import Method, intercept, mix_in
from . import derived
from .operation import Command, Housekeeping
from .pool import fit

# The methods that make something to be guarded too, and its kind: blocking, then async.
_DERIVED = {
    "pipeline": (derived.Pipeline, derived.AsyncPipeline),
    "pubsub": (derived.Subscription, derived.AsyncSubscription),
    "lock": (derived.Lock, derived.AsyncLock),
}
_MODULES = ("json", "ts", "ft")  # each has pipelines of its own


def adapt(client: Any, breaker: CircuitBreaker, library: Any) -> Any:
    if hasattr(client, "command_stack"):
        raise TypeError("guard the Redis client, and its pipelines are guarded too")
    gate, is_async = gate_of(breaker), library.__name__ == "redis.asyncio"

    def execute(unguarded: Method, *args: Any, **options: Any) -> Any:
        command = Command(gate, partial(unguarded, *args, **options), args)
        return command.call_async() if is_async else command.call()

    def derive(name: str, make: Method, /, *args: Any, **kwargs: Any) -> Any:
        return mix_in(_DERIVED[name][is_async], make(*args, **kwargs), _recloser_gate=gate)

    def open_module(make: Method, *args: Any, **kwargs: Any) -> Any:
        intercept(module := make(*args, **kwargs), "pipeline", partial(derive, "pipeline"))
        return module

    def single(make: Method) -> Any:
        # A blocking one connects at once, and an async one with its first command.
        made = make() if is_async else Housekeeping(gate, "client", make).call()
        made._recloser = breaker
        return adapt(made, breaker, library)

    fit(client, blocking=not is_async)
    intercept(client, "execute_command", execute)
    intercept(client, "client", single)
    for name in _DERIVED:
        intercept(client, name, partial(derive, name))
    for name in _MODULES:
        if hasattr(client, name):
            intercept(client, name, open_module)
    return client
