"""All that a breaker knows about sharing: what it has to tell the other workers."""

from typing import Protocol

from ..._rules.circuit import Override, Sample
from ..waits import StoreWait


class Replication(Protocol):
    """A breaker's link to the store. Every method but `join` is called under the gate's lock."""

    @property
    def joined(self) -> bool:
        """Whether the breaker has stopped waiting for its first answer from the store."""

    @property
    def is_cut_off(self) -> bool:
        """Whether the store is not answering, so that the breaker has to decide alone."""

    def join(self) -> StoreWait | None:
        """Start sharing if need be, and give the wait for the store's first answer."""

    def sampled(self, sample: Sample) -> None:
        """The circuit has taken this result."""

    def claim(self, at: float, lease: str, seconds: float) -> StoreWait | None:
        """Ask for a probe's slot. It has been refused if the circuit lacks it after the wait."""

    def lapsed(self, at: float) -> None:
        """The circuit has closed because its evidence was out of date."""

    def forced(self, at: float, override: Override | None) -> None:
        """An operator has given an override, or with None a reset."""

    def followed_reset(self) -> None:
        """A key has carried out its family's reset, which is not an order of its own."""
