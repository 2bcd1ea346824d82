"""What a soak must show, judged from its record."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.traffic import Visit

from .soak_apps import BREAKERS

# A visitor with less patience than this is meant to hang up.
HASTY = 1.0
ANSWERS = {200: "served", 204: "cancelled", 502: "failed", 503: "rejected", 504: "timed out"}
HUNG_UP, KILLED, UNACCOUNTED = "hung up", "lost with a killed worker", "unaccounted for"


class Vitals(NamedTuple):
    memory: float  # resident, in MiB
    threads: int
    descriptors: int


ALLOWED_GROWTH = Vitals(memory=8, threads=1, descriptors=1)


class Check(NamedTuple):
    claim: str
    found: str
    passed: bool


@dataclass
class Record:
    """One server's soak.

    Attributes:
        storm: The visits while things were being broken.
        calm: The visits once everything had been mended, and given time.
        kills: When its workers were killed.
        status: Its status route's answer at the end.
        before, after: The vitals at rest of the worker that was never killed. None if it died.
    """

    storm: list[Visit] = field(default_factory=list)
    calm: list[Visit] = field(default_factory=list)
    kills: list[float] = field(default_factory=list)
    status: dict[str, Any] = field(default_factory=dict)
    before: Vitals | None = None
    after: Vitals | None = None


def fate(visit: Visit, kills: list[float]) -> str:
    if visit.ending == "answered":
        return ANSWERS.get(visit.status or 0, UNACCOUNTED)
    if visit.ending == "gave up":
        return HUNG_UP if visit.stream.patience < HASTY else UNACCOUNTED
    # A dying process closes its sockets a moment after the signal.
    in_flight = any(visit.due - 0.25 <= kill <= visit.due + visit.seconds for kill in kills)
    return KILLED if in_flight else UNACCOUNTED


def judge(record: Record, workers: int) -> Iterator[Check]:
    visits = record.storm + record.calm
    fates = Counter(fate(visit, record.kills) for visit in visits)
    found = ", ".join(f"{count:,} {name}" for name, count in fates.most_common())
    yield Check(
        "Every request is accounted for", f"{len(visits):,}: {found}", not fates[UNACCOUNTED]
    )

    # A soak in which nothing went wrong would pass all the rest, and prove nothing.
    opened = {visit.stream.path for visit in record.storm if visit.status == 503}
    opened &= {f"/{name}" for name in BREAKERS}
    found = (
        f"{len(opened)} of {len(BREAKERS)} breakers rejected; {len(record.kills)} workers killed"
    )
    bit = len(opened) == len(BREAKERS) and record.kills and fates["timed out"] and fates[HUNG_UP]
    yield Check("The faults took effect", found, bool(bit))

    served = [visit for visit in record.calm if visit.status == 200]
    pairs = {(visit.stream.path, visit.body) for visit in served}
    closed = [each["state"] for each in record.status["breakers"].values()].count("closed")
    found = (
        f"{len(served)} of {len(record.calm)} served afterwards, by {len(pairs)} of "
        f"{workers * len(BREAKERS)} worker and breaker pairs; {closed} of {len(BREAKERS)} closed"
    )
    free = len(served) == len(record.calm) and len(pairs) == workers * len(BREAKERS)
    yield Check("No breaker sticks", found, free and closed == len(BREAKERS))

    scope, healthy = record.status["scope"], record.status["store"]["healthy"]
    found = f"scope {scope}, store {'healthy' if healthy else 'unhealthy'}"
    yield Check("Sharing resumes", found, scope == "fleet" and healthy)

    for index, name in enumerate(("Memory (MiB)", "Threads", "Descriptors")):
        allowed = ALLOWED_GROWTH[index]
        claim = f"{name}: level, within {allowed}"
        if record.before is None or record.after is None:
            yield Check(claim, "the worker died", False)
        else:
            before, after = record.before[index], record.after[index]
            yield Check(claim, f"{before:g} to {after:g}", after - before <= allowed)
