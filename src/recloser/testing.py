"""For the tests of programs that use Recloser."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from ._breaker import Gate, gate_of
from ._breaker.controls import Controls
from ._breaker.events import KINDS, Event, Kind
from ._registry.registry import Registry
from ._settings import checks
from ._settings.checks import Duration
from .clients._addresses import addresses

__all__ = [
    "ManualClock",
    "collect_events",
    "forget_addresses",
    "held_open",
    "renew",
    "skip_retry_waits",
]


class ManualClock:
    """A clock for `clock=` that moves only when it is told to."""

    def __init__(self, start: float = 0.0) -> None:
        self._now = float(start)

    def __call__(self) -> float:
        return self._now

    def advance(self, seconds: Duration) -> None:
        if seconds not in (0, timedelta(0)):
            self._now += checks.duration("advance", seconds)


@contextmanager
def held_open(breaker: Controls) -> Iterator[None]:
    """Have a breaker or a family reject every call in the block, then be as it was."""
    gate = gate_of(breaker)
    before = gate.update(lambda _now: gate.circuits.own.override)

    breaker.force_open("held open by a test")
    try:
        yield
    finally:
        gate.update(gate.circuits.restore, before)


@contextmanager
def collect_events(source: Registry | Controls, *kinds: Kind) -> Iterator[list[Event]]:
    """Gather the events of the block in a list: those of these kinds, or else all."""
    events: list[Event] = []
    with ExitStack() as stack:
        for kind in kinds or KINDS:
            stack.callback(source.off, kind, source.on(kind, lambda event: events.append(event)))
        yield events


@contextmanager
def skip_retry_waits(source: Registry | Controls) -> Iterator[None]:
    """Retry at once in the block. The number of attempts is unchanged."""
    registry = source if isinstance(source, Registry) else None

    def gates() -> list[Gate]:
        breakers = [source[name] for name in source] if isinstance(source, Registry) else [source]
        return [gate_of(breaker).family or gate_of(breaker) for breaker in breakers]

    before = {gate: gate.skips_waits for gate in gates()}
    registry_skipped = registry is not None and registry._skips_waits
    for gate in before:
        gate.skips_waits = True
    if registry is not None:
        registry._skips_waits = True
    try:
        yield
    finally:
        for gate in gates():
            gate.skips_waits = before.get(gate, registry_skipped)
        if registry is not None:
            registry._skips_waits = registry_skipped


def renew(registry: Registry) -> None:
    """Make every breaker as it was when it was registered, and stop sharing.

    States, overrides, counts, retry budgets, families' keys and `configure` are undone. The
    breakers are the same objects, so decorated functions go on working, and listeners stay.
    """
    registry._renew()


def forget_addresses() -> None:
    """Stop guarding every address and stop observing, also where an app's settings asked for it."""
    addresses.forget()
