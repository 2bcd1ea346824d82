"""The demo's outage at a fixed request rate: no breaker, the best peer, and Recloser."""

import argparse
import shutil
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from examples.outage import Outage, latency, recovery
from examples.stage import HOME, THREADS, stage
from harness.markdown import table
from harness.servers import ROOT, serve_redis, wait_for
from harness.signals import exit_on_signal
from harness.traffic import between, traffic

from .load_plot import plot
from .load_shop import CONTENDERS, DEFAULTS, NONE, PEER_ON_REDIS, READY
from .report import machine

WORKERS = 4
HOME_RATE, PRODUCT_RATE = 40, 10
WARM_UP, CALM, OUTAGE, LONGEST_RECOVERY = 1, 2, 12, 18
SERVERS = {
    "uvicorn": ("benchmarks.load_shop:asynchronous", ["--factory"]),
    "gunicorn": ("benchmarks.load_shop:threaded()", ["--threads", str(THREADS)]),
}


def measure(server: str, contender: str) -> Outage:
    app, arguments = SERVERS[server]
    env = {"CONTENDER": contender}
    with ExitStack() as stack:
        if contender == PEER_ON_REDIS:
            env["REDIS_URL"] = stack.enter_context(serve_redis()).url
        running = stack.enter_context(
            stage(server, app, workers=WORKERS, arguments=arguments, env=env)
        )
        wait_for(lambda: running.shop.log.count(READY) >= WORKERS, 60)
        with traffic(*running.visitors(home=HOME_RATE, product=PRODUCT_RATE)) as visits:
            time.sleep(WARM_UP + CALM)
            running.break_service()
            broken = time.monotonic()
            time.sleep(OUTAGE)
            running.mend_service()
            mended = time.monotonic()
            with suppress(TimeoutError):  # the table says so
                wait_for(lambda: recovery(visits, mended) is not None, LONGEST_RECOVERY, every=0.5)
        return Outage(between(visits, broken - CALM), broken, mended, running.calls_while_broken())


def report(outages: dict[str, dict[str, Outage]]) -> str:
    header = "Server", "Protection", "Home p99", "Pages served", "Sick calls", "Time to recover"
    rows = [
        (
            server,
            contender,
            latency(outage.during(HOME), 0.99),
            outage.served(),
            outage.calls_while_broken,
            outage.time_to_recover(),
        )
        for server, runs in outages.items()
        for contender, outage in runs.items()
    ]
    return table(header, *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=SERVERS, help="only this one")
    parser.add_argument("--plots", type=Path, default=ROOT / "docs", help="the plots' directory")
    options = parser.parse_args()
    if not options.plots.is_dir():
        parser.error(f"there is no directory {options.plots} for the plots")
    contenders = list(CONTENDERS)
    if shutil.which("redis-server") is None:
        print(f"redis-server is not installed: leaving out {PEER_ON_REDIS}.", file=sys.stderr)
        contenders.remove(PEER_ON_REDIS)
    outages: dict[str, dict[str, Outage]] = {}
    for server in [options.server] if options.server else SERVERS:
        for contender in contenders:
            print(f"{server}: {contender} ...", file=sys.stderr)
            outages.setdefault(server, {})[contender] = measure(server, contender)
    print(f"\n{machine()}\n\n{report(outages)}\n")
    plot(outages, options.plots / "load.png")
    if runs := outages.get("gunicorn"):
        hang = {contender: runs[contender] for contender in (NONE, DEFAULTS)}
        plot({"gunicorn": hang}, options.plots / "hang.png")
    print(f"The plots are in {options.plots}.")


if __name__ == "__main__":
    with exit_on_signal():
        main()
