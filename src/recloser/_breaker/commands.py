"""Carrying out what a program or an operator tells a breaker to do."""

from .._rules.circuit import Override, State
from .._settings.settings import Settings
from .gate import Gate


def force(gate: Gate, state: State | None, reason: str | None, duration: float | None) -> None:
    """Force a state. With None, reset the breaker, and its keys if it is a family."""

    def step(now: float) -> None:
        until = None if duration is None else now + duration
        gate.circuits.force(now, None if state is None else Override(state, until, reason))
        gate.limit.forget_trouble()
        for key in gate.members() if state is None else ():
            follow_reset(key)

    gate.wait_for_store()
    gate.update(step)


def follow_reset(key: Gate) -> None:
    """Carry out a family's reset in one of its keys. The caller must hold the lock."""
    key.tally.count_pending()
    if is_late := key.has_late_call:
        key.refresh()
    circuits = key.circuits
    has_history = circuits.own.changes or not circuits.own.evidence.is_clean
    if has_history or circuits.fleet or key.limit.active or is_late:
        key.require_review()
        circuits.own.force(None, key.clock())
        key.limit.forget_trouble()
        if key.replica:
            key.replica.followed_reset()
        # To review each of many keys now would hold the family's lock for too long.
        key.lock.afterwards(key.refresh)


def set_own_settings(gate: Gate, settings: Settings) -> None:
    """An operator's order still goes on top of them."""

    def step(_now: float) -> None:
        gate.configuration.own = settings

    gate.update(step)


def forget_everything(gate: Gate) -> None:
    """Have it forget every call and override, without an event."""

    def step(now: float) -> None:
        gate.audience.renew()
        gate.recorder.renew()
        gate.operations.renew()
        gate.limit.renew()
        gate.configuration.renew()
        gate.watch.renew()
        gate.incidents.renew(now)
        gate.circuits.renew(now)
        gate.in_flight.clear()
        gate.tally.renew(now)
        gate.admission.renew()

    gate.update(step)
    gate.error_log.sum_up()
