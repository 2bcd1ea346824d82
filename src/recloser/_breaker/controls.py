"""What users can read of a breaker or a family, and tell it to do."""

from collections.abc import Mapping
from typing import Any, Protocol, Unpack

from .._rules.circuit import State
from .._settings import checks
from .._settings.checks import Duration
from .._settings.settings import Options, Settings
from . import commands
from .events import Kind, Listener, Observable
from .gate import Gate
from .reporting.snapshot import Snapshot, read
from .reporting.status import as_typed, describe
from .stats import Stats
from .waits import StoreWait

_ACTIONS = {State.OPEN: "open", State.CLOSED: "close", None: "reset"}


def settings_of(name: str, base: Settings, *layers: Mapping[str, Any]) -> Settings:
    try:
        return base.changed(*layers)
    except (TypeError, ValueError) as error:
        raise type(error)(f"breaker {name!r}: {error}") from None


class Others(Protocol):
    """The other workers, as a breaker in a registry knows them."""

    def sync(self, only: Gate | None = None) -> StoreWait | None: ...

    def shared_stats(self, gate: Gate) -> Stats | None: ...

    def with_others(self, snapshot: Snapshot) -> Snapshot: ...

    def note_order(self) -> None: ...


class Controls(Observable):
    """What a breaker and a family have in common: a name, a state, overrides and settings."""

    __slots__ = ("_gate", "_others")

    _gate: Gate
    _others: Others | None

    @property
    def name(self) -> str:
        return self._gate.name

    @property
    def state(self) -> State:
        """The state now, overrides included. Once the wait is over it is `half_open`."""
        self._gate.wait_for_store()
        return self._gate.update(lambda _now: self._gate.circuits.deciding().shown)

    def status(self, *, detail: bool = False) -> dict[str, Any]:
        """Its entry in `/_breakers`, with the fields that take the token there.

        It waits for one exchange with the store, 0.3 s at most, but never on an event loop.
        A key of a family has its own state and calls in flight, and the family's totals.

        Args:
            detail: Whether to add what `?detail` does, such as its incidents and operations.
        """
        if self._others and (wait := self._others.sync(self._gate.family or self._gate)):
            wait.block()
        return describe(self._snapshot(with_keys=True), trusted=True, detail=detail)

    def force_open(self, reason: str | None = None, duration: Duration | None = None) -> None:
        """Reject every call, for `duration` seconds or until `reset`."""
        self._force(State.OPEN, reason, duration)

    def force_closed(self, reason: str | None = None, duration: Duration | None = None) -> None:
        """Let calls through however they end, for `duration` seconds or until `reset`."""
        self._force(State.CLOSED, reason, duration)

    def reset(self) -> None:
        """Lift any override, close, and forget past failures. The running totals stay."""
        self._force(None, None, None)

    def configure(self, **settings: Unpack[Options]) -> None:
        """Change these settings, in this process, and keep the state. None restores a default."""
        gate = self._gate
        configuration = gate.configuration
        gate.lock.run(lambda: self._use(settings_of(self.name, configuration.own, settings)))

    def _force(self, state: State | None, reason: str | None, duration: Duration | None) -> None:
        seconds = None if duration is None else checks.duration("duration", duration)
        commands.force(self._gate, state, checks.reason(reason), seconds)
        self._note_order(_ACTIONS[state], reason)

    def _order_settings(
        self, settings: Mapping[str, Any], seconds: float, reason: str | None
    ) -> None:
        """Change settings in every worker, or with none lift that. A contradiction raises."""
        self._gate.update(self._gate.configuration.give, settings, seconds, reason)
        words = ", ".join(f"{name}={as_typed(name, value)}" for name, value in settings.items())
        self._note_order(f"configure {words}" if words else "lift settings", reason)

    def _note_order(self, action: str, reason: str | None) -> None:
        self._gate.update(self._gate.incidents.note_order, action, reason)
        if self._others:
            self._others.note_order()

    def _gates(self) -> list[Gate]:
        """Its own gate, and those that take their settings from it."""
        return [self._gate, *self._gate.members()]

    def _use(self, settings: Settings) -> None:
        for gate in self._gates():
            commands.set_own_settings(gate, settings)

    def _renew(self) -> None:
        for gate in self._gates():
            commands.forget_everything(gate)

    def _snapshot(self, *, with_keys: bool) -> Snapshot:
        """A snapshot that covers all the workers, without asking the store."""
        gate, others = self._gate, self._others
        shared = others.shared_stats(gate.family or gate) if others else None
        snapshot = self._read(shared, with_keys=with_keys)
        return others.with_others(snapshot) if others and gate.family is None else snapshot

    def _read(self, shared: Stats | None, *, with_keys: bool = False) -> Snapshot:
        self._gate.count_pending_of_all_keys()
        return read(self._gate, shared)

    def _listen(self, kind: Kind, listener: Listener, *, wanted: bool) -> None:
        self._gate.audience.amend(kind, listener, wanted=wanted)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.state}>"


def gate_of(breaker: Controls) -> Gate:
    """What an adapter or a client admits its calls through."""
    return breaker._gate
