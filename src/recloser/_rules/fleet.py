"""The circuit that all hosts share. A host follows it when it has no evidence of its own."""

from dataclasses import dataclass, field

from .._errors.outcomes import FAILURE, SUCCESS
from .._settings.settings import Settings
from .causes import Cause, Reason
from .circuit import CLOSED, Circuit, Sample

# A host ignores the fleet's circuit for this many seconds after a success.
OWN_EVIDENCE_LASTS = 60.0
HOSTS_TO_TRIP = 3


def is_followed_by(host: Circuit, now: float) -> bool:
    return now - host.evidence.last_success > OWN_EVIDENCE_LASTS


def settings_for(host: Settings) -> Settings:
    """The fleet's settings. It hears of few successes, so it uses no rate and closes on one."""
    by_rate = host.minimum_calls if host.failure_rate else None
    return Settings(
        failure_threshold=host.failure_threshold or by_rate,
        open_timeout=host.open_timeout,
        success_threshold=1,
    )


@dataclass(slots=True)
class Fleet:
    """The fleet's circuit and the hosts that are failing, with all times on one clock.

    Attributes:
        failing: The last few hosts to fail since any host succeeded, and when each last did.
    """

    circuit: Circuit
    failing: dict[str, float] = field(default_factory=dict)

    def take(self, host: str, sample: Sample, settings: Settings) -> None:
        circuit = self.circuit
        if sample.lease in circuit.leases:
            circuit.take(sample, settings)
        elif sample.outcome is FAILURE and sample.at >= circuit.evidence.last_success:
            self._failed(host, sample._replace(lease=None), settings)
        if sample.outcome is SUCCESS:
            self.failing = {each: at for each, at in self.failing.items() if at > sample.at}
            circuit.evidence.succeeded(sample.at, 1, settings)
            if circuit.state is not CLOSED and len(self.failing) < HOSTS_TO_TRIP:
                circuit.close(max(sample.at, circuit.since), Cause(Reason.A_HOST_SUCCEEDED))

    def _failed(self, host: str, sample: Sample, settings: Settings) -> None:
        if self.circuit.state is not CLOSED:
            return
        self.failing.pop(host, None)
        self.failing = dict([*self.failing.items(), (host, sample.at)][-HOSTS_TO_TRIP:])
        for _ in range(sample.calls - 1):
            self.circuit.evidence.failed(sample.at, settings)
        if len(self.failing) < HOSTS_TO_TRIP:
            self.circuit.evidence.failed(sample.at, settings)
        else:
            self.circuit.take(sample, settings)
            if self.circuit.state is not CLOSED:
                self.circuit.tripped_by = Cause(Reason.OTHER_HOSTS)
