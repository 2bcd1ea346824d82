"""Recorded calls through a simulated site, with Recloser's defaults and with no breaker.

Each file is CSV, or gzipped CSV, with the columns `at` (seconds from the start), `seconds`, `ok`
and `operation`. docs/scorecard.md gives the method.
"""

import argparse
import csv
import gzip
import json
import logging
import math
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from .report import table
from .simulated_site import PATIENCE, Call, Maker, Server, Site, Visit, no_breaker, recloser
from .slow_scenes import ASYNC, HANG, SYNC_4, THREADS_8, THREADS_16, THREADS_40, TINY_POOLS

SERVERS = [*TINY_POOLS, SYNC_4, THREADS_8, THREADS_16, THREADS_40, ASYNC]
SUBJECTS: dict[str, Maker] = {"recloser": recloser, "none": no_breaker}

HEALTHY = 0.995  # the share of home pages that a healthy site serves with no breaker
SPLICED_AT = (0.4, 0.7)  # of the calls
HISTORY, INCIDENT, AFTERMATH = 120.0, 60.0, 30.0  # seconds
CLIENT_TIMEOUT = 30.0
LONGEST_TRACE = 24 * 3600  # seconds, each of which has home pages to simulate

# What becomes of a call's recorded seconds.
INCIDENTS: dict[str, Callable[[float, random.Random], float]] = {
    "all hang": lambda seconds, dice: HANG,
    "30% hang": lambda seconds, dice: HANG if dice.random() < 0.3 else seconds,
    "20 times as long": lambda seconds, dice: 20 * seconds,
}
COLUMNS = ("at", "seconds", "ok", "operation")
TRUTH = {"1": True, "true": True, "0": False, "false": False}

Line = dict[str, Any]


class Recorded(NamedTuple):
    at: float
    seconds: float
    ok: bool
    operation: str


def read(path: Path) -> list[Recorded]:
    """A trace's calls, in order, with the first at time 0."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, restval="")
        rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or ()]
        if missing := [name for name in COLUMNS if name not in rows.fieldnames]:
            raise ValueError(f"its first line lacks the columns {', '.join(missing)}")
        filled = (row for row in rows if any(row[name].strip() for name in COLUMNS))
        calls = sorted((_call_in(row, rows.line_num) for row in filled), key=lambda call: call.at)
    if not calls:
        raise ValueError("it has no calls")
    if calls[-1].at - calls[0].at > LONGEST_TRACE:
        raise ValueError("it spans more than a day; `at` has to be in seconds")
    return [call._replace(at=call.at - calls[0].at) for call in calls]


def _call_in(row: dict[str, str], line: int) -> Recorded:
    at, seconds, ok, operation = (row[name].strip() for name in COLUMNS)
    try:
        call = Recorded(float(at), float(seconds), TRUTH[ok.lower()], operation)
        if math.isfinite(call.at) and 0 <= call.seconds < math.inf:
            return call
    except (ValueError, KeyError):
        pass
    raise ValueError(f"line {line} needs two times in seconds and 1 or 0, not {at, seconds, ok}")


@dataclass
class Replay:
    """Some calls as a site's traffic. An incident, if there is one, begins after the warm-up."""

    calls: list[Recorded]
    warm_up: float
    length: float
    incident: str | None = None
    timeout: float = math.inf
    page_seconds: float = 0.002

    @classmethod
    def spliced(cls, calls: list[Recorded], share: float, incident: str) -> "Replay":
        begins = calls[int(share * len(calls))].at
        start, end = max(0.0, begins - HISTORY), begins + INCIDENT + AFTERMATH
        part = [call._replace(at=call.at - start) for call in calls if start <= call.at < end]
        return cls(part, begins - start, INCIDENT + AFTERMATH, incident, CLIENT_TIMEOUT)

    def visits(self, seed: int) -> Iterator[Visit]:
        dice = random.Random(seed)
        for recorded in self.calls:
            call = Call(self._takes(recorded, dice), recorded.operation, is_ok=recorded.ok)
            patience = PATIENCE + (recorded.seconds if recorded.seconds > 1 else 0)
            yield Visit(recorded.at, (call,), patience=patience)

    def _takes(self, call: Recorded, dice: random.Random) -> Callable[[float], float]:
        if self.incident is None:
            return lambda _now: call.seconds
        # Drawn as it arrives, so that the same calls hang with a breaker and without.
        in_incident = INCIDENTS[self.incident](call.seconds, dice)
        return lambda now: in_incident if 0 <= now - self.warm_up < INCIDENT else call.seconds


def play(trace: str, calls: list[Recorded], server: Server, incident: str | None) -> Line:
    logging.disable()
    replays = [Replay(calls, 0.0, max(calls[-1].at, 1.0))]
    if incident is not None:
        replays = [Replay.spliced(calls, share, incident) for share in SPLICED_AT]
    threads = None if server.size == math.inf else int(server.size)
    line: Line = {"trace": trace, "server": server.name, "threads": threads, "incident": incident}
    for subject, make in SUBJECTS.items():
        scores = [Site(each, server, make, seed).play() for seed, each in enumerate(replays)]
        line[subject] = {
            "home": fmean(score.home for score in scores),
            "good": fmean(score.good_share for score in scores),
            "refused": fmean(score.refused for score in scores),
            "wait": fmean(score.held_back for score in scores),
        }
    return line


def _row(line: Line) -> list[str]:
    ours, none = line["recloser"], line["none"]
    shares = (ours["home"], none["home"], ours["good"], none["good"])
    cells = [line["trace"], line["server"], line["incident"] or "none"]
    cells += [f"{share:.1%}" for share in shares]
    return [*cells, f"{ours['refused']:.2%}", f"{1000 * ours['wait']:.0f}"]


def _summary(lines: list[Line]) -> Iterator[list[object]]:
    for server in SERVERS:
        own = [line for line in lines if line["server"] == server.name]
        calm = [x for x in own if x["incident"] is None and x["none"]["home"] >= HEALTHY]
        if not (traces := {line["trace"] for line in calm}):
            continue
        refused, wait = (max(x["recloser"][name] for x in calm) for name in ("refused", "wait"))
        row: list[object] = [server.name, len(traces), f"{refused:.2%}", f"{1000 * wait:.0f}"]
        for incident in INCIDENTS:
            struck = [x for x in own if x["incident"] == incident and x["trace"] in traces]
            ours, none = (fmean(x[subject]["home"] for x in struck) for subject in SUBJECTS)
            row.append(f"{ours:.0%} ({none:.0%})")
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print each line as a JSON object")
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path)
    given = parser.parse_args()
    traces: dict[str, list[Recorded]] = {}
    for path in given.files:
        name = path.name.removesuffix(".gz").removesuffix(".csv")
        try:
            traces[str(path) if name in traces else name] = read(path)
        except (OSError, EOFError, ValueError, csv.Error) as error:
            sys.exit(f"{path}: {error}")
    cells = [
        (name, calls, server, incident)
        for name, calls in traces.items()
        for server in SERVERS
        for incident in (None, *INCIDENTS)
    ]
    with ProcessPoolExecutor() as pool:
        lines = list(pool.map(play, *zip(*cells, strict=True)))
    if given.json:
        print("\n".join(map(json.dumps, lines)))
        return
    head = ["Home", "Home, no breaker", "Good", "Good, no breaker", "Refused", "Wait, ms"]
    table("Every run", ["Trace", "Server", "Incident", *head], map(_row, lines))
    head = ["Server", "Healthy traces", "Most refused", "Longest mean wait, ms", *INCIDENTS]
    table(
        "Healthy sites, and home pages in their incidents (with no breaker)", head, _summary(lines)
    )


if __name__ == "__main__":
    main()
