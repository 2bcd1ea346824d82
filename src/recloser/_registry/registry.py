"""An app's breakers, by name."""

import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack, cast

from .._breaker import Clock, Gate, StoreWait
from .._breaker.controls import settings_of
from .._breaker.events import Audience, Kind, Listener, Observable
from .._breaker.reporting.snapshot import Snapshot
from .._breaker.reporting.usage import Usage
from .._calling.circuit_breaker import CircuitBreaker
from .._errors.error_log import sum_up_all
from .._runtime.lock import Lock
from .._runtime.log import log
from .._settings import checks
from .._settings.settings import Options, Settings
from .._sharing.membership import Coverage, Membership
from .._sharing.stores.location import MEMORY, Location, locate
from . import config
from .family import Family
from .unguarded import Unguarded

if TYPE_CHECKING:
    from redis import Redis, RedisCluster


class UnknownBreakerError(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class RegistrySnapshot(NamedTuple):
    """Some breakers at one moment.

    Attributes:
        has_latest_totals: If false, another worker may already have reported higher ones.
    """

    coverage: Coverage
    snapshots: list[Snapshot]
    has_latest_totals: bool


class Registry(Observable):
    """The breakers of one app. The middleware shows them, and the workers share them.

    Args:
        store: Where the workers share: `memory://`, `sqlite:///path`, a Redis URL or a redis-py
            client. Left out, it is `RECLOSER_STORE`, or else a file private to the server.
        namespace: Keeps apps on one store apart. Left out, it is `RECLOSER_NAMESPACE`.
        host: Who shares one circuit in Redis. Left out, `RECLOSER_HOST` or the machine's name.
        clock: Gives seconds that never go back.
    """

    def __init__(
        self,
        store: "str | Redis | RedisCluster | None" = None,
        *,
        namespace: str | None = None,
        host: str | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._clock = checks.clock(clock)
        self._lock = threading.RLock()
        self._entries: dict[str, CircuitBreaker | Family] = {}
        self._names_by_spelling: dict[str, list[str]] = {}
        self._audience = Audience(Lock())
        # The settings from the code. An app's configuration and the environment go on top.
        self._from_code: dict[str, Mapping[str, Any]] = {}
        self._configured: dict[str, dict[str, Any]] = {}
        self._reported: set[str] = set()
        self._skips_waits = False
        self._unguarded: Unguarded | None = None
        # A misspelled variable must stop start-up even if nothing is registered.
        config.check_environment()
        config.report_unknown_variables()
        self._given = store is not None, namespace is not None, host is not None
        location = _locate(config.variable("RECLOSER_STORE")) if store is None else locate(store)
        namespace = config.variable("RECLOSER_NAMESPACE") if namespace is None else namespace
        host = config.variable("RECLOSER_HOST") if host is None else host
        self._membership = Membership(location, *_checked(namespace, host), clock)

    def register(self, name: str, **settings: Unpack[Options]) -> CircuitBreaker:
        """Make the breaker for one dependency. The settings are `CircuitBreaker`'s."""
        with self._lock:
            if "max_keys" in config.from_environment(name := checks.name(name)):
                raise ValueError(f"breaker {name!r}: max_keys is only for families")
            if breaker := self._unclaimed(name):
                breaker._use(self._settings(name, settings))
                # Rename it in place, since other code may already hold it.
                if breaker.name != name:
                    self._remove(breaker)
                    breaker._gate.rename(name)
                    self._insert(breaker)
                    self._membership.add(breaker._gate)
            else:
                breaker = self._add(name, settings)
            self._from_code[name] = settings
        return breaker

    def family(self, name: str, *, max_keys: int = 1000, **settings: Unpack[Options]) -> Family:
        """Make a family of breakers, one for each key, which holds at most `max_keys`."""
        with self._lock:
            name, max_keys = checks.name(name), checks.count("max_keys", max_keys)
            if breaker := self._unclaimed(name):
                # Check the settings first, so that an error leaves the breaker in place.
                self._settings(name, settings)
                self._remove(breaker)
            gate = self._new_gate(name, settings)
            family = Family(gate, max_keys, self._membership)
            self._insert(family)
            self._from_code[name] = settings
            family._resize(self._max_keys(name))
        return family

    def __getitem__(self, name: str) -> CircuitBreaker:
        """The breaker of this name. A family is found too, though not by type checkers."""
        return cast("CircuitBreaker", self._entry(name))

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._entries))

    def close(self) -> None:
        """Send the last counts to the log and the store, and stop sharing, until the next call.

        It happens by itself when a process exits normally or an ASGI server shuts down.
        """
        sum_up_all()
        self._membership.stop()

    def _listen(self, kind: Kind, listener: Listener, *, wanted: bool) -> None:
        self._audience.amend(kind, listener, wanted=wanted)

    def _entry(self, name: str) -> CircuitBreaker | Family:
        if (entry := self._entries.get(name)) is None:
            hint = checks.nearest(str(name), self)
            raise UnknownBreakerError(f"no breaker is registered as {name!r}; {hint}")
        return entry

    def _add(self, name: str, options: Mapping[str, Any]) -> CircuitBreaker:
        gate = self._new_gate(name, options)
        breaker = CircuitBreaker._around(gate, self._membership)
        self._insert(breaker)
        self._membership.add(breaker._gate)
        return breaker

    def _unclaimed(self, name: str) -> CircuitBreaker | None:
        """The breaker with this spelling, if configuration made it and no code has claimed it."""
        alike = self._names_by_spelling.get(config.spelling(name), ())
        return next((self[each] for each in alike if each not in self._from_code), None)

    def _insert(self, entry: CircuitBreaker | Family) -> None:
        self._entries[entry.name] = entry
        self._names_by_spelling.setdefault(config.spelling(entry.name), []).append(entry.name)

    def _remove(self, breaker: CircuitBreaker) -> None:
        del self._entries[breaker.name]
        self._names_by_spelling[config.spelling(breaker.name)].remove(breaker.name)
        self._membership.remove(breaker._gate)

    def _new_gate(self, name: str, options: Mapping[str, Any]) -> Gate:
        if name in self._entries:
            raise ValueError(f"a breaker is already registered as {name!r}")
        gate = Gate(name, self._settings(name, options), self._clock, registry=self._audience)
        gate.skips_waits = self._skips_waits
        return gate

    def _renew(self) -> None:
        self._membership.move(MEMORY, None, None)
        for name, entry in list(self._entries.items()):
            entry._renew()
            self._reapply(name)

    # Configuration

    def _external_layers(self, name: str) -> list[dict[str, Any]]:
        """What an app's configuration says of a breaker, then what the environment says."""
        return [
            dict(self._configured.get(config.spelling(name), {})),
            config.from_environment(name),
        ]

    def _max_keys(self, name: str) -> int | None:
        configured, environment = self._external_layers(name)
        return (configured | environment).get("max_keys")

    def _settings(self, name: str, coded: Mapping[str, Any]) -> Settings:
        layers = self._external_layers(name)
        for layer in layers:
            layer.pop("max_keys", None)
        try:
            return settings_of(name, Settings(), coded, *layers)
        except ValueError as error:
            if overridden := ", ".join(layers[0] | layers[1]):
                raise ValueError(f"{error} (RECLOSER_BREAKERS sets {overridden})") from None
            raise

    def _reapply(self, name: str) -> None:
        entry = self._entries[name]
        entry._use(self._settings(name, self._from_code.get(name, {})))
        if isinstance(entry, Family):
            entry._resize(self._max_keys(name))

    def _configure(self, source: str, breakers: object) -> None:
        """Take settings from an app's configuration, and declare the breakers that are new."""
        # Flask's `from_prefixed_env` can add a second spelling of a name, so merge their settings.
        found: dict[str, tuple[str, dict[str, Any]]] = {}
        for name, settings in config.from_mapping(source, breakers).items():
            found.setdefault(config.spelling(name), (name, {}))[1].update(settings)
        for env_name, (name, settings) in found.items():
            self._configured[env_name] = settings
            known = list(self._names_by_spelling.get(env_name, ()))
            for each in known:
                self._reapply(each)
            if not known:
                # `register` may claim this breaker later.
                self._add(name.lower() if name.isupper() else name, {})

    def _share(self, store: object, namespace: str | None, host: str | None) -> None:
        """Take the store, namespace and host from configuration, unless the code gave them."""
        location = None if store is None or self._given[0] else _locate(store)
        names = _checked(None if self._given[1] else namespace, None if self._given[2] else host)
        if location or any(names):
            self._membership.move(location, *names)

    def _report_unmatched_overrides(self) -> None:
        """Log each override in the environment whose breaker nobody registered, once."""
        known = {config.spelling(name) for name in self}
        for unmatched in sorted(config.check_environment() - known - self._reported):
            self._reported.add(unmatched)
            variable = f"{config.PREFIX}{unmatched.upper()}"
            hint = checks.nearest(unmatched, known)
            log.warning(
                "%s__* has no effect: no breaker is registered as %r; %s", variable, unmatched, hint
            )

    # Sharing and reading

    def _observe(self) -> Unguarded:
        """Begin to show the addresses that have no breaker, and give what counts their calls."""
        with self._lock:
            if self._unguarded is None:
                self._unguarded = Unguarded()
                self._membership.report_usage(self._unguarded.usage)
            return self._unguarded

    def _start_sharing(self) -> None:
        self._membership.start()

    def _sync(self, name: str = "") -> StoreWait | None:
        """Sync one breaker with the store, or all if `name` is empty. Return any wait for that."""
        return self._membership.sync(self._entry(name)._gate if name else None)

    def _usage(self) -> dict[str, Usage] | None:
        """All the workers' calls to addresses with no breaker, or None if it does not observe."""
        return None if self._unguarded is None else self._membership.usage_with_others()

    def _size(self) -> int:
        return len(self._entries)

    def _orders(self) -> object:
        """A value that changes with every order, whichever worker it was given to."""
        return self._membership.orders

    def _coverage(self) -> Coverage:
        return self._membership.coverage()

    def _is_delivered(self, name: str, *, of_settings: bool) -> bool:
        return self._membership.is_delivered(self._entry(name)._gate, of_settings=of_settings)

    def _snapshot(self) -> RegistrySnapshot:
        """Every breaker, across the workers. It waits briefly for the store, but not on a loop."""
        if wait := self._sync():
            wait.block()
        return self._last_snapshot(after=wait)

    def _last_snapshot(
        self, name: str = "", *, with_keys: bool = False, after: StoreWait | None = None
    ) -> RegistrySnapshot:
        """One breaker, or all if `name` is empty, without asking the store.

        Args:
            after: What `_sync` gave, if the caller has just waited for that.
        """
        is_synced = after is not None and after.answered
        entries = [self._entry(name)] if name else list(self._entries.values())
        snapshots = [entry._snapshot(with_keys=with_keys) for entry in entries]
        coverage = self._coverage()
        has_latest_totals = coverage.healthy and (is_synced or coverage.workers == 1)
        return RegistrySnapshot(coverage, snapshots, has_latest_totals)


def _locate(store: object) -> Location:
    """`locate`, for a store from the environment or an app's configuration."""
    try:
        return locate(store)
    except (TypeError, ValueError) as error:
        raise type(error)(f"RECLOSER_STORE: {error}") from None


def _checked(namespace: object, host: object) -> tuple[str | None, str | None]:
    if namespace is not None and not (isinstance(namespace, str) and namespace.strip()):
        raise ValueError(f"namespace takes a name for the app, such as 'shop', not {namespace!r}")
    if host is not None and not (isinstance(host, str) and 0 < len(host.strip()) <= 255):
        raise ValueError(
            f"host takes a name of up to 255 characters, such as 'web-1', not {host!r}"
        )
    return namespace, host and host.strip()
