"""One outage, in three shops side by side: with no breaker, with no settings, and with two.

python -m examples.demo
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from harness.markdown import table
from harness.signals import exit_on_signal
from harness.traffic import Visit, traffic

from .outage import Outage, is_served, is_whole, latency, recovery
from .recommendations import BROKEN_SECONDS, HEALTHY_SECONDS
from .stage import HOME, PRODUCT, THREADS, Stage, stage

SHOPS = {"No breaker": "off", "No settings": "default", "With a timeout": "on"}
RATE, COLUMN = 4, 14
CALM_SECONDS, OUTAGE_SECONDS, LONGEST_RECOVERY = 3, 12, 18

INTRODUCTION = f"""\
Three copies of examples/shop.py: with no breaker, with a breaker that has no settings, and with one
that opens after 3 failures and allows a call 2 s. Each has {THREADS} threads. It gets
{RATE} requests a second for its home page, and {RATE} for a product page, which calls a service.

Starting the servers ..."""

HEADING = f"""
One mark for each page:  # served   + served without recommendations   x timed out

{"":8}{"".join(f"{name.upper():{2 * COLUMN}}" for name in SHOPS).rstrip()}
{"":8}{f"{'home':{COLUMN}}{'product':{COLUMN}}" * len(SHOPS)}""".rstrip()


@dataclass
class Commentary:
    """Prints a line of pages each second, and the breaker's changes of state as they happen."""

    guarded: Stage
    shops: list[list[Visit]]
    start: float = field(default_factory=time.monotonic)
    shown: list[int] = field(default_factory=lambda: [0] * len(SHOPS))

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.start:4.0f} s  {text}".rstrip(), flush=True)

    def follow(self, seconds: int, until: Callable[[], bool] = lambda: False) -> None:
        end = time.monotonic() + seconds
        while round(end - time.monotonic()) > 0 and not until():
            time.sleep(1 - (time.monotonic() - self.start) % 1)
            self.say("".join(map(self._new_pages, range(len(self.shops)))))
            for change in self.guarded.news():
                self.say(f"{'':{4 * COLUMN}}{change}")

    def _new_pages(self, shop: int) -> str:
        visits = self.shops[shop][self.shown[shop] :]
        self.shown[shop] += len(visits)
        pages = ([v for v in visits if v.stream.path == path] for path in (HOME, PRODUCT))
        return "".join(f"{''.join(map(mark, page)) or 'waiting':{COLUMN - 1}} " for page in pages)


def mark(visit: Visit) -> str:
    return "#" if is_whole(visit) else "+" if is_served(visit) else "x"


def play(stages: list[Stage]) -> list[Outage]:
    with ExitStack() as stack:
        shops = [stack.enter_context(traffic(*s.visitors(home=RATE, product=RATE))) for s in stages]
        commentary = Commentary(stages[-1], shops)

        commentary.say(f"The service is healthy, and answers in {HEALTHY_SECONDS * 1000:g} ms.")
        commentary.follow(CALM_SECONDS)

        for each in stages:
            each.break_service()
        broken = time.monotonic()
        commentary.say(f"The service breaks, and takes {BROKEN_SECONDS:g} s to answer.")
        commentary.follow(OUTAGE_SECONDS)

        for each in stages:
            each.mend_service()
        mended = time.monotonic()
        commentary.say("The service recovers.")
        commentary.follow(
            LONGEST_RECOVERY, until=lambda: all(recovery(v, mended) is not None for v in shops)
        )
    return [
        Outage(visits, broken, mended, each.calls_while_broken())
        for each, visits in zip(stages, shops, strict=True)
    ]


def compare(outages: list[Outage]) -> str:
    rows: dict[str, Callable[[Outage], object]] = {
        "Home pages served": lambda outage: outage.served(HOME),
        "Home page, median": lambda outage: latency(outage.during(HOME), 0.5),
        "Home page, slowest": lambda outage: latency(outage.during(HOME), 1),
        "Product pages served": lambda outage: outage.served(PRODUCT),
        "Product page, median": lambda outage: latency(outage.during(PRODUCT), 0.5),
        "Calls to the broken service": lambda outage: outage.calls_while_broken,
        "Back to normal after": Outage.time_to_recover,
    }
    header = ["During the outage", *SHOPS]
    return table(header, *([label, *map(figure, outages)] for label, figure in rows.items()))


def main() -> None:
    print(INTRODUCTION, flush=True)
    with ExitStack() as stack:
        stages = [stack.enter_context(stage(env={"BREAKER": each})) for each in SHOPS.values()]
        urls = (f"{name}: {each.shop.url}" for name, each in zip(SHOPS, stages, strict=True))
        print(f"{'   '.join(urls)}\n{HEADING}")
        print(f"\n{compare(play(stages))}\n", flush=True)
    print("The servers have stopped. `make serve` keeps the shop up, with its dashboard.")


if __name__ == "__main__":
    with exit_on_signal():
        main()
