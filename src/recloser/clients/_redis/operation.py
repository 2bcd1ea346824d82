"""A Redis command, or a pipeline of them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from redis import exceptions

from ..._core.gate import Gate
from ..._core.outcomes import FAILURE
from .._errors import Errors
from .._operation import Operation
from .commands import READS, blocks_for, name_of, word

# Set while a lock is being released. If that were refused, the lock might stay for good.
releasing: ContextVar[bool] = ContextVar("recloser_releasing", default=False)


class RedisOperation(Operation):
    errors = Errors(exceptions.ConnectionError, exceptions.TimeoutError, (exceptions.RedisError,))


class Housekeeping(RedisOperation):
    """It has no reply for `fail_if` to see."""

    def conclude(self, result: Any) -> Any:
        self.finish()
        return result


class Command(RedisOperation):
    def __init__(self, gate: Gate, send: Callable[[], Any], words: Sequence[object]) -> None:
        super().__init__(gate, name_of(words), send)
        self.refusable = not releasing.get()
        if words:
            self.repeatable, self.patience = word(words[0]) in READS, blocks_for(words)


class Batch(RedisOperation):
    def conclude(self, result: Any) -> Any:
        for reply in result:  # with `raise_on_error=False`, errors are among the replies
            if isinstance(reply, exceptions.RedisError) and self.judge_error(reply) is FAILURE:
                self.settle(FAILURE, reply)
        return super().conclude(result)
