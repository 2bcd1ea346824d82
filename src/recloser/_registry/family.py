"""A breaker for each key, made on demand, in bounded memory."""

import math
import weakref
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from uuid import UUID

from .._breaker import Gate
from .._breaker.controls import Controls
from .._breaker.incidents.watch import sign_of_circuit
from .._breaker.reporting.snapshot import Snapshot, read, tripped_circuits
from .._breaker.stats import Stats
from .._calling.circuit_breaker import CircuitBreaker
from .._rules.circuit import CLOSED, HALF_OPEN
from .._rules.incidents import Trouble
from .._rules.operations import MOST_OPERATIONS, Operations
from .._sharing.membership import Membership

LONGEST_KEY = 512
KEYS_SAMPLED = 50  # A family shows the operations of this many keys: the troubled, then the newest.
FORGOTTEN_AFTER = 600.0  # A troubled key counts as idle after this many seconds without a call.

Key = str | int | UUID

# Keys are evicted from the lowest rank that has any, least recently used first.
IDLE, BUSY, TROUBLED, FORCED = RANKS = range(4)


class _Member(CircuitBreaker):
    __slots__ = ("retire_on_collection",)

    retire_on_collection: "_RetireOnCollection"


class _RetireOnCollection:
    """Retires a member's gate when the member is garbage collected.

    The member has no `__del__` itself, because another thread could revive it while that ran.
    """

    __slots__ = ("_gate",)

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def __del__(self) -> None:
        self._gate.retire()


class Family(Controls):
    """Breakers with the same settings, one for each key: `family[tenant]`.

    They share a name, totals and listeners. An override or a reset of the family holds for every
    key. `Registry.family` makes one.
    """

    __slots__ = ("_alive", "_coded_max_keys", "_max_keys", "_membership", "_ranks")

    def __init__(self, family: Gate, max_keys: int, membership: Membership) -> None:
        self._gate = family
        self._coded_max_keys = max_keys
        self._membership = membership
        self._others = membership
        self._max_keys = 0  # `_resize` sets the real size.
        self._ranks: list[OrderedDict[str, CircuitBreaker]] = [OrderedDict() for _ in RANKS]
        # An evicted breaker that is still in use, as by a decorator, stays its key's one breaker.
        self._alive: weakref.WeakValueDictionary[str, _Member] = weakref.WeakValueDictionary()
        family.members = partial(_gates_of, self._alive)

    def __getitem__(self, key: Key) -> CircuitBreaker:
        """The key's breaker. A number or a UUID is the same key as its text."""
        if type(key) is not str:
            if not isinstance(key, Key):
                takes = "text, an int or a UUID"
                raise TypeError(f"a key of family {self.name!r} is {takes}, not {key!r}")
            key = _text(key)
        return self._gate.lock.run(self._get_or_create, key)

    def _get_or_create(self, key: str) -> CircuitBreaker:
        """Make the key the most recently used, and make its breaker if it has none."""
        if (breaker := self._ranks[IDLE].get(key)) is not None:
            self._ranks[IDLE].move_to_end(key)
            return breaker
        if len(key) > LONGEST_KEY:
            raise ValueError(f"a key of family {self.name!r} has at most {LONGEST_KEY} characters")
        for rank in self._ranks:
            if (breaker := rank.pop(key, None)) is not None:
                break
        else:
            self._shrink(self._max_keys - 1)
            breaker = self._alive.get(key) or self._make(key)
        self._ranks[IDLE][key] = breaker
        return breaker

    def __len__(self) -> int:
        return sum(map(len, self._ranks))

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, Key):
            return False
        return self._gate.lock.run(any, (_text(key) in rank for rank in self._ranks))

    __iter__ = None  # Otherwise iteration would fall back on `__getitem__`, and make keys for ever.

    def _renew(self) -> None:
        super()._renew()
        self._gate.lock.run(self._shrink, 0)

    def _resize(self, max_keys: int | None) -> None:
        """Hold at most this many keys, or with None as many as the code asked for."""
        if (max_keys := max_keys or self._coded_max_keys) != self._max_keys:
            self._max_keys = max_keys
            self._gate.lock.run(self._shrink, max_keys)
            self._membership.add_family(self._gate, max_keys, self._find)

    def _shrink(self, keys: int) -> None:
        for _ in range(len(self) - keys):
            self._evict()

    def _make(self, key: str) -> CircuitBreaker:
        family = self._gate
        gate = Gate(family.name, family.configuration.own, family.clock, family, key)
        member = self._alive[key] = _Member._around(gate, self._membership)
        member.retire_on_collection = _RetireOnCollection(gate)
        self._membership.add_member(gate)
        return member

    def _find(self, key: str, wanted: bool) -> Gate | None:
        member = self[key[:LONGEST_KEY]] if wanted else self._alive.get(key)
        return member._gate if member else None

    def _evict(self) -> CircuitBreaker:
        """Drop one key.

        Keys that are passed over move up to their rank, so the search stays short.
        """
        now = self._gate.clock()
        # The oldest key of each higher rank may have become idle since it was ranked.
        for rank in self._ranks[BUSY:]:
            if rank:
                key, breaker = next(iter(rank.items()))
                if _rank(breaker._gate, now) == IDLE:
                    return rank.pop(key)
        for least, rank in enumerate(self._ranks):
            while rank:
                key, breaker = rank.popitem(last=False)
                if (current_rank := _rank(breaker._gate, now)) <= least:
                    return breaker
                self._ranks[current_rank][key] = breaker
        raise LookupError("a full family has no key")

    def _read(self, shared: Stats | None, *, with_keys: bool = False) -> Snapshot:
        gates, now = list(self._gate.members()), self._gate.clock()
        for gate in gates:
            is_busy = gate.has_fresh_successes or gate.has_late_call or gate.in_flight
            if is_busy or gate.limit.active or gate.watch.has_ended_sign(now):
                gate.refresh()
        troubled = [gate for gate in gates if not gate.circuits.own.is_unforced(CLOSED)]
        if troubled:
            self._gate.update(self._note_tripped_keys, troubled)
        family = read(self._gate, shared)
        if not with_keys:
            return family
        members = tuple(read(gate, family.stats) for gate in troubled)
        operations = Operations(MOST_OPERATIONS)
        for gate in list(dict.fromkeys([*troubled, *reversed(gates)]))[:KEYS_SAMPLED]:
            operations.take_in(gate.operations, now)
        return replace(family, members=members, operations=operations.most_notable())

    def _note_tripped_keys(self, now: float, troubled: list[Gate]) -> None:
        """Keep the incident going for keys that nobody calls, without reviewing each of them."""
        started = self._gate.incidents.started
        signs = (sign_of_circuit(each, now, started) for each in tripped_circuits(troubled, now))
        if began := [sign.began for sign in signs if sign]:
            trouble = Trouble.SHADOW if self._gate.settings.shadow else Trouble.KEYS
            self._gate.incidents.note(trouble, min(began), now)


def _gates_of(alive: "weakref.WeakValueDictionary[str, _Member]") -> list[Gate]:
    return [member._gate for ref in alive.valuerefs() if (member := ref()) is not None]


def _text(key: Key) -> str:
    # For a str enum, this gives the value and not the member's name.
    return str.__str__(key) if isinstance(key, str) else str(key)


def _rank(gate: Gate, now: float) -> int:
    circuit = gate.circuits.own
    if circuit.override and (circuit.override.until is None or now < circuit.override.until):
        return FORCED
    if circuit.state is CLOSED:
        # Failures that are adding up count too, or a new key could never trip in a full family.
        is_failing = circuit.evidence.run and not gate.has_fresh_successes
        in_window = any(failures for _start, _calls, failures in circuit.evidence.window)
        troubled_at = circuit.evidence.last_failure if is_failing or in_window else -math.inf
    else:
        troubled_at = circuit.since if circuit.state is HALF_OPEN else circuit.probe_at
    if now - troubled_at < FORGOTTEN_AFTER:
        return TROUBLED
    return BUSY if gate.in_flight else IDLE
