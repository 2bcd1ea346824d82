"""The incidents of one breaker or family, as this worker knows them."""

import operator
from typing import Any

from ..._rules.incidents import GivenOrder, Incident, Trouble, merged
from ..._rules.operations import LONGEST_NAME
from ..stats import Recorder

STILL_TROUBLED = 2.0  # Trouble that was seen within this many seconds is taken to go on.


class IncidentLog:
    """Use it under the gate's lock. Its times are on the gate's clock.

    Attributes:
        incidents: The latest, oldest first, with all that the store has told of other workers.
        unsent: The parts of them that the store has yet to hear of.
        started: When this worker began to keep the log.
        kept_since: When any worker did.
    """

    def __init__(self, now: float, recorder: Recorder) -> None:
        self._recorder = recorder
        self._hosts: tuple[str, ...] = ()
        self.renew(now)

    def renew(self, now: float) -> None:
        self.incidents: tuple[Incident, ...] = ()
        self.started = self.kept_since = now
        self.forget_unsent()

    def forget_unsent(self) -> None:
        """Forget what the store has not heard of. After a fork, the parent process tells it."""
        self.unsent: tuple[Incident, ...] = ()
        # These failures are in no incident so far. They may prove to be the first sign of one.
        self._lead_up: Incident | None = None
        self._refused = 0  # These refusals wait for the next look to put them in an incident.

    def name_host(self, host: str) -> None:
        self._hosts = (host[:LONGEST_NAME],)

    def current(self, now: float) -> Incident | None:
        latest = self.incidents[-1:]
        return latest[0] if latest and not latest[0].is_over(now) else None

    # What this worker sees

    def note(
        self,
        trouble: Trouble,
        began: float,
        last_seen: float,
        operation: str | None = None,
        key: str | None = None,
    ) -> None:
        """There was trouble between these times. The calls refused lately are put down to it."""
        kinds, refused = frozenset([trouble]), self._refused
        self._add(self._part(began, last_seen, operation, key, troubles=kinds, refused=refused))
        self._refused = 0
        self._claim_lead_up()

    def count_refusal(self) -> None:
        self._refused += 1

    def claim_refusals(self, now: float) -> None:
        """Put the waiting refusals into the incident that is going on, if there is one."""
        if self._refused and self._add_to_current(now, refused=self._refused):
            self._refused = 0

    def count_failure(self, now: float, error: str, operation: str, key: str | None) -> None:
        """Take a failure, before the recorder does. By itself it is no incident."""
        failure = self._part(now, now, operation, key, failed=1, last_error=error[:LONGEST_NAME])
        earlier = self._lead_up
        if earlier is None or self._has_blown_over(earlier, now):
            self._lead_up = failure
        else:
            self._lead_up = earlier.plus(failure, operator.add)

    def weigh_failures(self, now: float, *, is_host_failing: bool) -> None:
        """Make an incident of the latest failures, if there have been enough of them."""
        if (failures := self._lead_up) is None:
            return
        if failures.is_over(now):
            self._lead_up = None
            return
        recorder = self._recorder
        recorder.file()
        if is_host_failing or recorder.stats.is_failing(now + recorder.offset):
            self._lead_up = None
            self._add(failures._replace(troubles=frozenset([Trouble.FAILING])))

    def note_order(self, now: float, action: str, reason: str | None) -> None:
        self._add_to_current(now, orders=(GivenOrder(now, action, reason),))

    def _add_to_current(self, now: float, **fields: Any) -> bool:
        """Add to the incident that is going on, without making it longer. False if none is."""
        if incident := self.current(now):
            self._add(Incident(incident.last_seen, incident.last_seen, **fields))
        return incident is not None

    def _part(
        self, began: float, last_seen: float, operation: str | None, key: str | None, **fields: Any
    ) -> Incident:
        operations = () if operation is None else (operation,)
        keys = () if key is None else (key[:LONGEST_NAME],)
        return Incident(
            began, last_seen, hosts=self._hosts, operations=operations, keys=keys, **fields
        )

    def _has_blown_over(self, failures: Incident, now: float) -> bool:
        if failures.is_over(now):
            return True
        self._recorder.file()
        is_troubled = self.incidents and now - self.incidents[-1].last_seen < STILL_TROUBLED
        return self._recorder.stats.total.has_recovered and not is_troubled

    def _claim_lead_up(self) -> None:
        """Count the waiting failures in the latest incident, if they came before it or in it."""
        if (failures := self._lead_up) is None or not self.incidents:
            return
        latest = self.incidents[-1]
        if failures.began <= latest.last_seen and not failures.is_over(latest.began):
            self._lead_up = None
            self._add(failures._replace(last_seen=min(failures.last_seen, latest.last_seen)))

    def _add(self, part: Incident) -> None:
        self.incidents = merged(self.incidents, [part])
        self.unsent = merged(self.unsent, [part])

    # Sharing

    def take_unsent(self) -> tuple[Incident, ...]:
        unsent, self.unsent = self.unsent, ()
        return unsent

    def adopt(self, shared: list[Incident]) -> None:
        """Take all the workers' incidents from the store, with what it has yet to hear on top."""
        self.incidents = merged(shared, self.unsent)
        self._claim_lead_up()

    def reach_back(self, kept_since: float) -> None:
        self.kept_since = min(self.kept_since, kept_since)
