"""The pipelines, subscriptions and locks that a guarded client makes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from redis import exceptions

from ..._core.errors import BreakerError, CallTimeoutError
from ..._core.gate import Gate
from .._intercept import Mixin, mix_in
from .commands import blocks_for, name_of, word
from .operation import Batch, Command, Housekeeping, releasing


class _Derived(Mixin):
    _recloser_gate: Gate


class _Pipeline(_Derived):
    """From `WATCH` on it is a transaction, whose later commands are never refused."""

    watching: bool
    connection: Any
    command_stack: list[Any]
    explicit_transaction: bool
    _executing = False

    def pipeline(self, *args: Any, **kwargs: Any) -> Any:
        kind = Pipeline if isinstance(self, Pipeline) else AsyncPipeline
        made = self._unguarded("pipeline", *args, **kwargs)()
        return mix_in(kind, made, _recloser_gate=self._recloser_gate)

    def _command(self, *args: Any, **options: Any) -> Command:
        send = self._unguarded("immediate_execute_command", *args, **options)
        command = Command(self._recloser_gate, send, args)
        command.refusable, command.repeatable = not self.watching, False
        return command

    def _batch(self, atomic: bool, *args: Any, **kwargs: Any) -> Batch:
        batch = Batch(self._recloser_gate, "pipeline", self._unguarded("execute", *args, **kwargs))
        batch.refusable = not self.watching
        if not (atomic or self.explicit_transaction):  # inside MULTI nothing blocks
            batch.patience = sum(blocks_for(words) for words, _options in self.command_stack)
        return batch

    @contextmanager
    def _as_one_call(self) -> Iterator[None]:
        """It may load its scripts first, and unwatch afterwards."""
        self._executing = True
        try:
            yield
        finally:
            self._executing = False

    def _unwatch(self) -> Housekeeping | None:
        """The part of a reset that waits for the server, unless it is inside a call already."""
        if not self.watching or self.connection is None or self._executing:
            return None
        unwatch = Housekeeping(self._recloser_gate, "UNWATCH", self._unguarded("reset"))
        unwatch.refusable = False
        return unwatch


class Pipeline(_Pipeline):
    transaction: bool

    def immediate_execute_command(self, *args: Any, **options: Any) -> Any:
        command = self._command(*args, **options)
        return command.send() if self._executing else command.call()

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._batch(self.transaction, *args, **kwargs)
        if not (self.command_stack or self.watching):
            return batch.send()
        try:
            with self._as_one_call():
                return batch.call()
        except BreakerError:
            self.reset()  # as after any error, so that the commands are not sent next time
            raise

    def reset(self) -> None:
        unwatch, plain = self._unwatch(), self._unguarded("reset")
        try:
            unwatch.call() if unwatch else plain()
        except exceptions.TimeoutError:  # the connection is closed, which unwatches too
            self.watching = False
            plain()


class AsyncPipeline(_Pipeline):
    is_transaction: bool

    async def immediate_execute_command(self, *args: Any, **options: Any) -> Any:
        command = self._command(*args, **options)
        try:
            return await (command.send() if self._executing else command.call_async())
        except CallTimeoutError:
            self.watching = False  # the watch went with the connection, which redis-py misses
            await self.reset()
            raise

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._batch(self.is_transaction, *args, **kwargs)
        if not (self.command_stack or self.watching):
            return await batch.send()
        try:
            with self._as_one_call():
                return await batch.call_async()
        except BreakerError:
            await self.reset()
            raise

    async def reset(self) -> None:
        unwatch, plain = self._unwatch(), self._unguarded("reset")
        try:
            await (unwatch.call_async() if unwatch else plain())
        except exceptions.TimeoutError:
            self.watching = False
            await plain()


class _Subscription(_Derived):
    """Subscribing is a call. Waiting for a message is not, but a lost connection counts."""

    _listening = False

    def _command(self, *args: Any) -> Housekeeping:
        send = self._unguarded("execute_command", *args)
        command = Housekeeping(self._recloser_gate, name_of(args), send)
        # It subscribes again by itself when it has reconnected, and must not be left half done.
        command.refusable = not (word(args[0]).endswith("UNSUBSCRIBE") or self._listening)
        return command

    @contextmanager
    def _listen(self) -> Iterator[None]:
        self._listening = True
        try:
            yield
        except (exceptions.ConnectionError, exceptions.TimeoutError) as error:
            if not isinstance(error, BreakerError):
                Housekeeping(self._recloser_gate, "subscription", tuple).count_apart(error)
            raise
        finally:
            self._listening = False


class Subscription(_Subscription):
    def execute_command(self, *args: Any) -> Any:
        return self._command(*args).call()

    def parse_response(self, *args: Any, **kwargs: Any) -> Any:
        with self._listen():
            return self._unguarded("parse_response", *args, **kwargs)()


class AsyncSubscription(_Subscription):
    async def execute_command(self, *args: Any) -> Any:
        return await self._command(*args).call_async()

    async def parse_response(self, *args: Any, **kwargs: Any) -> Any:
        with self._listen():
            return await self._unguarded("parse_response", *args, **kwargs)()


@contextmanager
def _releasing() -> Iterator[None]:
    token = releasing.set(True)
    try:
        yield
    finally:
        with suppress(ValueError):  # its coroutine is being collected, in some other context
            releasing.reset(token)


class Lock(_Derived):
    def do_release(self, expected_token: Any) -> None:
        with _releasing():
            self._unguarded("do_release", expected_token)()


class AsyncLock(_Derived):
    async def do_release(self, expected_token: Any) -> None:
        with _releasing():
            await self._unguarded("do_release", expected_token)()
