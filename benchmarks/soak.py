"""A flapping dependency, cancellations, killed workers and Redis restarts, on real servers."""

import argparse
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from examples.stage import NO_PROXY
from harness.markdown import table
from harness.servers import Server, serve, serve_redis, wait_for
from harness.signals import exit_on_signal
from harness.traffic import Stream, Visit, traffic

from .report import machine
from .soak_apps import BREAKERS, READY
from .soak_checks import Check, Record, Vitals, judge

WORKERS, THREADS, RATE, PATIENCE = 2, 16, 8, 10.0
SERVERS = {
    "uvicorn": ("benchmarks.soak_apps:asynchronous", ["--factory"]),
    "gunicorn": ("benchmarks.soak_apps:threaded()", ["--threads", str(THREADS)]),
}


def vitals(pid: int) -> Vitals | None:
    """The least of a few readings, so that a passing thread or socket does not count."""
    process, readings = Path("/proc", str(pid)), []
    for _ in range(5):
        time.sleep(0.1)
        try:
            pages = int((process / "statm").read_text().split()[1])
            counts = [len(os.listdir(process / each)) for each in ("task", "fd")]
        except FileNotFoundError:
            return None
        readings.append((round(pages * os.sysconf("SC_PAGESIZE") / 2**20, 1), *counts))
    return Vitals(*map(min, zip(*readings, strict=True)))


@dataclass
class Host:
    """A server under soak. One worker is spared, since a leak would die with the others."""

    name: str
    server: Server
    record: Record = field(default_factory=Record)
    spared: int | None = None

    def steady(self) -> list[Stream]:
        return [Stream(self.server.port, f"/{name}", RATE, PATIENCE) for name in BREAKERS]

    def hasty(self) -> list[Stream]:
        port = self.server.port
        hang_ups = [Stream(port, f"/{name}", 2, patience=0.03) for name in BREAKERS]
        cancels = [Stream(port, f"/{name}?cancel=0.03", 2, PATIENCE) for name in BREAKERS[:2]]
        return hang_ups + cancels if self.name == "uvicorn" else hang_ups

    def workers(self) -> list[int]:
        """Those that have said they are ready, and are still the server's."""
        lines = [line for line in self.server.log.splitlines() if READY in line]
        living = []
        for pid in (int(line.partition(READY)[2].split()[0]) for line in lines):
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.server.process.pid:
                    living.append(pid)
        return living

    def wait_for_workers(self) -> None:
        expected = WORKERS + len(self.record.kills)
        wait_for(lambda: self.server.log.count(READY) >= expected, 60, every=0.1)

    def spare_the_busiest(self) -> None:
        served = Counter(int(visit.body) for visit in self.record.storm if visit.status == 200)
        self.spared = max(self.workers(), key=lambda pid: served[pid])

    def kill_a_worker(self) -> None:
        self.wait_for_workers()
        victim = [pid for pid in self.workers() if pid != self.spared][-1]
        os.kill(victim, signal.SIGKILL)
        self.record.kills.append(time.monotonic())


@dataclass
class Soak:
    hosts: list[Host]
    dependency: Server
    redis: Server
    client: httpx.Client
    chance: random.Random
    rounds: int = 0

    def run(self, seconds: float) -> None:
        # gunicorn starts its threads as it needs them, which would look like a leak.
        with traffic(Stream(self.hosts[-1].server.port, "/nap", 8 * THREADS, PATIENCE)):
            time.sleep(1)
        self.storm(0, kill=False)  # so that all that is lazy has happened before the first reading
        for host in self.hosts:
            host.spare_the_busiest()
        self.calm()
        for host in self.hosts:
            host.record.before = vitals(host.spared)
        self.storm(seconds, kill=True)
        self.calm()
        for host in self.hosts:
            host.record.after = vitals(host.spared)  # first: asking for the status opens a socket
            host.record.status = self.client.get(f"{host.server.url}/_breakers").json()

    def storm(self, seconds: float, *, kill: bool) -> None:
        """Rounds of faults, at least one, for about this long."""
        end = time.monotonic() + seconds
        with self.visitors(lambda host: host.steady() + host.hasty()) as visits:
            self.round(kill=kill)
            while time.monotonic() < end:
                self.round(kill=kill)
        for host, own in zip(self.hosts, visits, strict=True):
            host.record.storm += own

    def round(self, *, kill: bool) -> None:
        """The dependency flaps twice, while the other faults strike in any order."""
        self.rounds += 1
        print(f"Round {self.rounds} ...", file=sys.stderr)
        faults = [
            self.restart_redis,
            *(h.kill_a_worker if kill else None for h in self.hosts),
            None,
        ]
        self.chance.shuffle(faults)
        for mood, fault in zip(("hanging", "healthy", "failing", "healthy"), faults, strict=True):
            self.client.post(f"{self.dependency.url}/{mood}").raise_for_status()
            time.sleep(self.chance.uniform(0.2, 1.5))
            if fault:
                fault()
            time.sleep(self.chance.uniform(1, 2))

    def restart_redis(self) -> None:
        self.redis.stop(patience=0)
        time.sleep(self.chance.uniform(0.2, 1.5))
        self.redis.start()

    def calm(self) -> None:
        """Give the breakers a few seconds of healthy traffic, then see what they do with more."""
        for host in self.hosts:
            host.wait_for_workers()
        with self.visitors(Host.steady) as settling:
            time.sleep(4)
        with self.visitors(Host.steady) as settled:
            time.sleep(4)
        for host, early, late in zip(self.hosts, settling, settled, strict=True):
            host.record.storm += host.record.calm + early
            host.record.calm = late

    @contextmanager
    def visitors(self, streams: Callable[[Host], list[Stream]]) -> Iterator[list[list[Visit]]]:
        with ExitStack() as stack:
            yield [stack.enter_context(traffic(*streams(host))) for host in self.hosts]


@contextmanager
def fleet(seed: int, *, sabotage: bool) -> Iterator[Soak]:
    """A uvicorn and a gunicorn that share their breakers through one Redis."""
    with ExitStack() as stack:
        start = stack.enter_context
        redis = start(serve_redis())
        dependency = start(
            serve("uvicorn", "benchmarks.soak_apps:dependency", arguments=["--factory"])
        )
        env = NO_PROXY | {
            "RECLOSER_STORE": redis.url,
            "RECLOSER_NAMESPACE": "soak",
            "DEPENDENCY_URL": dependency.url,
            "SABOTAGE": "on" if sabotage else "",
        }
        hosts = [
            Host(name, start(serve(name, app, workers=WORKERS, arguments=arguments, env=env)))
            for name, (app, arguments) in SERVERS.items()
        ]
        for host in hosts:
            host.wait_for_workers()
        client = start(httpx.Client(trust_env=False, timeout=PATIENCE))
        yield Soak(hosts, dependency, redis, client, random.Random(seed))


def report(results: dict[str, list[Check]]) -> str:
    rows = [
        (
            row[0].claim,
            *(check.found if check.passed else f"FAILED: {check.found}" for check in row),
        )
        for row in zip(*results.values(), strict=True)
    ]
    return table(("Check", *results), *rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=75, help="of faults (default: 75)")
    parser.add_argument("--seed", type=int, default=1, help="for the faults' order and timing")
    parser.add_argument("--sabotage", action="store_true", help="plant bugs; the checks must fail")
    options = parser.parse_args()
    if sys.platform != "linux" or shutil.which("redis-server") is None:
        parser.error("the soak needs Linux, for /proc, and redis-server")
    with fleet(options.seed, sabotage=options.sabotage) as soak:
        soak.run(options.seconds)
        logs = {host.name: host.server.log for host in soak.hosts}
    results = {host.name: list(judge(host.record, WORKERS)) for host in soak.hosts}
    failed = [name for name, checks in results.items() if not all(c.passed for c in checks)]
    for name in failed:
        print(f"\nThe end of {name}'s log:\n{logs[name][-2000:]}", file=sys.stderr)
    print(f"\n{machine()}; {soak.rounds} rounds\n\n{report(results)}\n")
    print(f"FAILED on {' and '.join(failed)}." if failed else "Every check passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    with exit_on_signal():
        sys.exit(main())
