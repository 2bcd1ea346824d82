"""What a user's type checker sees. Strict mode also fails on an ignore that is not needed."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SAMPLE = """
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import TypeVar, assert_type

from recloser import CircuitBreaker, CircuitOpenError, Event, Family, Registry, Retry, State
from recloser.testing import ManualClock, collect_events, held_open

T = TypeVar("T")

registry = Registry(clock=ManualClock())
breaker = registry.register("dep", open_timeout=timedelta(1), retry=Retry(), fail_on=(OSError,))
CircuitBreaker("alone", ignore=KeyError, fail_on=lambda error: error.code > 1)
CircuitBreaker("union", fail_on=OSError | KeyError)
registry.register("a", failure_treshold=1)  # type: ignore[call-arg]
registry.register("b", call_timeout="2s")  # type: ignore[arg-type]
breaker.configure(shadow="on")  # type: ignore[arg-type]
breaker.on("closed", print)  # type: ignore[call-overload]


@breaker
def plain(user: int, *, limit: int = 1) -> list[str]:
    return []


@breaker(fallback=lambda user: 0)
async def coroutine(user: int) -> int:
    return user


@breaker()
def rows(item: T) -> Iterator[T]:
    yield item


@breaker
async def stream() -> AsyncIterator[bytes]:
    yield b""


@registry.on("open")
def listener(event: Event) -> str:
    return event.name


class Client:
    @breaker
    def get(self, path: str) -> bytes:
        return b""


async def main(error: CircuitOpenError) -> int:
    assert_type(plain(1, limit=2), list[str])
    plain("1")  # type: ignore[arg-type]
    assert_type(await coroutine(1), int)
    await coroutine()  # type: ignore[call-arg]
    assert_type(rows(1.5), Iterator[float])
    assert_type(stream(), AsyncIterator[bytes])
    assert_type(Client().get("/"), bytes)
    assert_type(breaker.call(plain, 1, limit=2), list[str])
    assert_type(await breaker.call(coroutine, 1), int)
    breaker.call(plain, "1")  # type: ignore[arg-type]
    assert_type(breaker.state, State)
    assert_type(error.retry_after, float)
    assert_type(registry["dep"], CircuitBreaker)
    family = assert_type(registry.family("hosts", max_keys=9, call_timeout=2), Family)
    assert_type(family["key"], CircuitBreaker)
    with held_open(family), collect_events(registry, "open") as events:
        assert_type(listener(events[0]), str)
    async with breaker as entered:
        with assert_type(entered, CircuitBreaker):
            return 1  # a block swallows no error, so nothing follows it
"""


def test_signatures_and_settings_are_checked(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    command = [sys.executable, "-m", "mypy", "--strict", "sample.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
