"""What the breaker's tests have in common: errors, calls in progress, and the status route."""

import functools
import json
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from contextvars import Context
from itertools import pairwise
from types import SimpleNamespace
from wsgiref.util import setup_testing_defaults

import anyio.lowlevel
import pytest

from recloser import BreakerError
from recloser.wsgi import CircuitBreakerMiddleware

# How long a test waits for something that must happen. Only a failing test waits it out.
PATIENCE = 30


class DownError(Exception):
    pass


class HTTPError(Exception):
    def __init__(self, status, headers=None):
        self.response = SimpleNamespace(status_code=status, headers=headers or {})


def chained(*errors):
    """The first error, with each as if it had been raised `from` the next."""
    for error, cause in pairwise(errors):
        error.__cause__ = cause
    return errors[0]


def ok():
    return "ok"


def down():
    raise DownError


def throw(error):
    raise error


def fail(breaker, times=1, error=None):
    error = error or DownError()
    for _ in range(times):
        with pytest.raises(type(error)):
            breaker.call(throw, error)


def succeed(breaker, times=1):
    for _ in range(times):
        assert breaker.call(ok) == "ok"


def rejection(breaker):
    with pytest.raises(BreakerError) as caught:
        breaker.call(pytest.fail, "the call was attempted")
    return caught.value


def status(registry, name="dep", *, trusted=False):
    environ = {"PATH_INFO": f"/_breakers/{name}", "QUERY_STRING": "detail"}
    if trusted:
        environ["HTTP_AUTHORIZATION"] = "Bearer secret"
    setup_testing_defaults(environ)
    app = CircuitBreakerMiddleware(None, registry, token="secret")
    return json.loads(b"".join(app(environ, lambda *_: None)))


def calls(registry, name="dep"):
    """The totals that are not zero."""
    return {outcome: count for outcome, count in status(registry, name)["calls"].items() if count}


def settings(registry, name="dep"):
    return status(registry, name)["settings"]


class Pause:
    """Suspends a coroutine that is driven by hand. Gives what is sent in."""

    def __await__(self):
        return (yield)


class Call:
    """A call in progress, in a context of its own like a task's, which ends when it is told to."""

    def __init__(self, breaker):
        async def work():
            return await Pause()

        self._context, self._coroutine = Context(), breaker(work)()
        self._context.run(self._coroutine.send, None)

    def succeed(self, result=None):
        with pytest.raises(StopIteration):
            self._context.run(self._coroutine.send, result)

    def fail(self, error=None):
        error = error or DownError()
        with pytest.raises(type(error)):
            self._context.run(self._coroutine.throw, error)


def on_threads(count, work):
    """The result or the error of `work` on each of so many threads."""
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(work) for _ in range(count)]
    return [future.exception() or future.result() for future in futures]


def eventually(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.002)


def run_program(source):
    """What a program prints. It must end by itself, with nothing on its standard error."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


# The ways to call. Each runs `work` through the breaker and gives its result. `work` is a plain
# function for the sync styles, and a coroutine function for the async ones.


def function(breaker, work):
    return breaker(lambda: work())()


def call(breaker, work):
    return breaker.call(work)


def partial(breaker, work):
    return breaker(functools.partial(lambda given: given(), work))()


def method(breaker, work):
    class Client:
        @breaker
        def get(self):
            return work()

    return Client().get()


def block(breaker, work):
    with breaker:
        return work()


def exit_stack(breaker, work):
    with ExitStack() as stack:
        stack.enter_context(breaker)
        return work()


def context_manager(breaker, work):
    @contextmanager
    def session():
        with breaker:
            yield

    with session():
        return work()


def generator(breaker, work):
    @breaker
    def items():
        yield "first"
        yield work()

    return list(items())[-1]


async def coroutine(breaker, work):
    @breaker
    async def get():
        return await work()

    return await get()


async def async_call(breaker, work):
    return await breaker.call(work)


async def async_partial(breaker, work):
    return await breaker(functools.partial(work))()


async def async_method(breaker, work):
    class Client:
        @breaker
        async def get(self):
            return await work()

    return await Client().get()


async def async_callable(breaker, work):
    class Getter:
        async def __call__(self):
            return await work()

    return await breaker(Getter())()


async def returned_awaitable(breaker, work):
    return await breaker.call(lambda: work())


async def async_block(breaker, work):
    async with breaker:
        return await work()


async def async_exit_stack(breaker, work):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(breaker)
        return await work()


async def async_context_manager(breaker, work):
    @asynccontextmanager
    async def session():
        async with breaker:
            yield

    async with session():
        return await work()


async def async_generator(breaker, work):
    @breaker
    async def items():
        yield "first"
        yield await work()

    return [item async for item in items()][-1]


FUNCTIONS = [function, call, partial, method]
SYNC_STYLES = [*FUNCTIONS, block, exit_stack, context_manager, generator]
ASYNC_FUNCTIONS = [
    coroutine,
    async_call,
    async_partial,
    async_method,
    async_callable,
    returned_awaitable,
]
ASYNC_STYLES = [
    *ASYNC_FUNCTIONS,
    async_block,
    async_exit_stack,
    async_context_manager,
    async_generator,
]


async def through(style, breaker, work):
    """Run a plain function in any style."""
    if style in SYNC_STYLES:
        return style(breaker, work)

    async def awaited():
        await anyio.lowlevel.checkpoint()
        return work()

    return await style(breaker, awaited)
