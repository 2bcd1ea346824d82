"""The wrappers for the pipelines, subscriptions and locks that a guarded client makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..._calling.circuit_breaker import CircuitBreaker
from ..._errors.errors import BreakerError, CallTimeoutError
from ..._runtime.context_variables import SetWithin
from ..._runtime.hooks import Method, Table
from .calls import Batch, Command, Housekeeping, redis_of, releasing
from .commands import blocking_time_of, is_read, name_of, word

# A pipeline may load its scripts before it executes and unwatch afterwards, all in the one call.
_executing: Table[bool] = Table()
# A subscription that has reconnected while it listens subscribes again by itself.
_listening: Table[bool] = Table()


@contextmanager
def _marked_in(table: Table[bool], owner: object) -> Iterator[None]:
    table[owner] = True
    try:
        yield
    finally:
        table.discard(owner)


# Pipelines. After `WATCH` a pipeline is a transaction, so its later commands are never refused.


def _command(pipeline: Any, breaker: CircuitBreaker, send: Method, words: Any) -> Command:
    command = Command(pipeline, breaker, send, words)
    command.refusable, command.repeatable = not pipeline.watching, False
    return command


def _batch(pipeline: Any, breaker: CircuitBreaker, send: Method, atomic: bool) -> Batch:
    batch = Batch(pipeline, breaker, "pipeline", send)
    batch.refusable = not pipeline.watching
    batch.changes_things = not all(is_read(words) for words, _options in pipeline.command_stack)
    if not (atomic or pipeline.explicit_transaction):  # No command blocks inside MULTI.
        batch.blocks_for = sum(
            blocking_time_of(words) for words, _options in pipeline.command_stack
        )
    return batch


def _unwatch(pipeline: Any, breaker: CircuitBreaker, reset: Method) -> Housekeeping | None:
    """Return a call for the UNWATCH that a reset sends, or None if it needs no call of its own."""
    if not pipeline.watching or pipeline.connection is None or _executing.get(pipeline):
        return None
    unwatch = Housekeeping(pipeline, breaker, "UNWATCH", reset)
    unwatch.refusable = False
    return unwatch


def _execute_now(
    original: Method, pipeline: Any, breaker: CircuitBreaker, /, *args: Any, **options: Any
) -> Any:
    command = _command(pipeline, breaker, partial(original, *args, **options), args)
    return command.send() if _executing.get(pipeline) else command.call()


def _execute(
    original: Method, pipeline: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    batch = _batch(pipeline, breaker, partial(original, *args, **kwargs), pipeline.transaction)
    if not (pipeline.command_stack or pipeline.watching):
        return batch.send()
    try:
        with _marked_in(_executing, pipeline):
            return batch.call()
    except BreakerError:
        pipeline.reset()  # Drop the queued commands, as redis-py does after any error.
        raise


def _reset(original: Method, pipeline: Any, breaker: CircuitBreaker) -> None:
    unwatch = _unwatch(pipeline, breaker, original)
    try:
        unwatch.call() if unwatch else original()
    except redis_of(pipeline).TimeoutError:  # The connection was closed, which also unwatches.
        pipeline.watching = False
        original()


async def _execute_now_async(
    original: Method, pipeline: Any, breaker: CircuitBreaker, /, *args: Any, **options: Any
) -> Any:
    command = _command(pipeline, breaker, partial(original, *args, **options), args)
    try:
        return await (command.send() if _executing.get(pipeline) else command.call_async())
    except CallTimeoutError:
        pipeline.watching = False  # redis-py does not notice that the watch was lost.
        await pipeline.reset()
        raise


async def _execute_async(
    original: Method, pipeline: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    batch = _batch(pipeline, breaker, partial(original, *args, **kwargs), pipeline.is_transaction)
    if not (pipeline.command_stack or pipeline.watching):
        return await batch.send()
    try:
        with _marked_in(_executing, pipeline):
            return await batch.call_async()
    except BreakerError:
        await pipeline.reset()
        raise


async def _reset_async(original: Method, pipeline: Any, breaker: CircuitBreaker) -> None:
    unwatch = _unwatch(pipeline, breaker, original)
    try:
        await (unwatch.call_async() if unwatch else original())
    except redis_of(pipeline).TimeoutError:
        pipeline.watching = False
        await original()


PIPELINE: dict[str, Method] = {
    "immediate_execute_command": _execute_now,
    "execute": _execute,
    "reset": _reset,
}
ASYNC_PIPELINE: dict[str, Method] = {
    "immediate_execute_command": _execute_now_async,
    "execute": _execute_async,
    "reset": _reset_async,
}


# Subscriptions. Subscribing is a call. Waiting for a message is not, but a lost connection counts.


def _subscribing(
    original: Method, pubsub: Any, breaker: CircuitBreaker, words: Any
) -> Housekeeping:
    command = Housekeeping(pubsub, breaker, name_of(words), partial(original, *words))
    # Subscribing again after a lost connection must not be left half done.
    command.refusable = not (word(words[0]).endswith("UNSUBSCRIBE") or _listening.get(pubsub))
    return command


@contextmanager
def _listen(pubsub: Any, breaker: CircuitBreaker) -> Iterator[None]:
    library = redis_of(pubsub)
    try:
        with _marked_in(_listening, pubsub):
            yield
    except (library.ConnectionError, library.TimeoutError) as error:
        if not isinstance(error, BreakerError):
            Housekeeping(pubsub, breaker, "subscription", tuple).count_unadmitted(error)
        raise


def _subscribe(original: Method, pubsub: Any, breaker: CircuitBreaker, /, *words: Any) -> Any:
    return _subscribing(original, pubsub, breaker, words).call()


def _receive(
    original: Method, pubsub: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    with _listen(pubsub, breaker):
        return original(*args, **kwargs)


async def _subscribe_async(
    original: Method, pubsub: Any, breaker: CircuitBreaker, /, *words: Any
) -> Any:
    return await _subscribing(original, pubsub, breaker, words).call_async()


async def _receive_async(
    original: Method, pubsub: Any, breaker: CircuitBreaker, /, *args: Any, **kwargs: Any
) -> Any:
    with _listen(pubsub, breaker):
        return await original(*args, **kwargs)


SUBSCRIPTION: dict[str, Method] = {"execute_command": _subscribe, "parse_response": _receive}
ASYNC_SUBSCRIPTION: dict[str, Method] = {
    "execute_command": _subscribe_async,
    "parse_response": _receive_async,
}


# Locks


def release(original: Method, _lock: Any, _found: bool, /, expected_token: Any) -> None:
    with SetWithin(releasing, True):
        original(expected_token)


async def release_async(original: Method, _lock: Any, _found: bool, /, expected_token: Any) -> None:
    with SetWithin(releasing, True):
        await original(expected_token)
