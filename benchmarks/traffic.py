"""Seeded traffic through a breaker, in virtual time."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from recloser import CircuitBreaker, State
from recloser.testing import ManualClock

WARM_UP = 60.0
LENGTH = 300.0


class Subject(NamedTuple):
    guard: Callable[[Callable[[], None]], Callable[[], None]]
    is_closed: Callable[[], bool]


Maker = Callable[[ManualClock], Subject]


def recloser(clock: ManualClock, **settings: float) -> Subject:
    breaker = CircuitBreaker("dependency", clock=clock, **settings)
    return Subject(breaker, lambda: breaker.state is State.CLOSED)


@dataclass(frozen=True)
class Traffic:
    """A dependency's error rate over time. It is healthy or steady during the warm-up."""

    name: str
    errors: Callable[[float], float]
    outage: float = 0.0

    @property
    def allowed_delay(self) -> float:
        return self.outage * (0.4 if self.errors(0) else 0.2) + 2


def outage(seconds: float, background: float = 0.0) -> Traffic:
    name = f"{seconds:.0f} s outage" + f" in {background:.0%} errors" * bool(background)
    return Traffic(name, lambda t: 1.0 if 0 <= t - WARM_UP < seconds else background, seconds)


def steady(rate: float) -> Traffic:
    return Traffic(f"Steady {rate:.0%} errors", lambda t: rate)


def blips(seconds: float, every: float) -> Traffic:
    name = f"A {seconds:g} s blip every {every:.0f} s"
    return Traffic(name, lambda t: float(t >= WARM_UP and (t - WARM_UP) % every < seconds))


FLAKY = [
    steady(0.05),
    steady(0.2),
    steady(0.4),
    Traffic("Sudden 40% errors", lambda t: 0.4 * (t >= WARM_UP)),
    Traffic("Errors growing to 40%", lambda t: 0.4 * t / LENGTH),
    blips(0.1, 10),
    blips(3, 60),
    blips(6, 120),
]
OUTAGES = [outage(60), outage(90), outage(180), outage(90, 0.2), outage(60, 0.4), outage(180, 0.4)]


class Score(NamedTuple):
    refused: float  # the share of calls that would have succeeded
    reached: int  # calls that got to the dependency during its outage
    delay: float  # from the end of the outage until the breaker is closed


def play(traffic: Traffic, make: Maker, per_second: float, seed: int) -> Score:
    """Send calls at random moments. They take no time, so none is in flight at a trip."""
    dice = random.Random(f"{traffic.name} {per_second} {seed}")
    random.seed(seed)  # the breaker's jitter
    clock = ManualClock()
    subject = make(clock)
    attempts = good = refused = reached = 0
    fails = False

    @subject.guard
    def dependency() -> None:
        nonlocal attempts
        attempts += 1
        if fails:
            raise ConnectionError

    mended = WARM_UP + traffic.outage
    while (now := clock()) < (mended + 2 * LENGTH if traffic.outage else LENGTH):
        fails, before = dice.random() < traffic.errors(now), attempts
        try:  # noqa: SIM105 - `suppress` would double the cost of the loop
            dependency()
        except Exception:
            pass
        good += not fails
        refused += not fails and attempts == before
        reached += WARM_UP <= now < mended and attempts > before
        if traffic.outage and now >= mended and subject.is_closed():
            break
        clock.advance(dice.expovariate(per_second))
    return Score(refused / good, reached, now - mended)
