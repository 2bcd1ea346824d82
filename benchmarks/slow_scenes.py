"""The servers and the traffic that a simulated site is put through."""

import heapq
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .simulated_site import NEVER, Call, Dependency, Server, Visit, arrivals

SYNC_4, THREADS_8 = Server("4 sync workers", 4, 1), Server("8 threads", 1, 8)
THREADS_16, THREADS_40 = Server("16 threads", 1, 16), Server("40 threads", 1, 40)
ASYNC = Server("async", 1, math.inf)
POOLS = [SYNC_4, THREADS_8, THREADS_40]
TINY_POOLS = [Server("2 sync workers", 2, 1), Server("3 sync workers", 3, 1)]
HANG = 10 * NEVER
WARM_UP, LENGTH = 60.0, 120.0

# Makes a visit at a time, given the dice and a call to the dependency.
Page = Callable[[float, random.Random, Call], Visit]


def one_call(at: float, _dice: random.Random, call: Call) -> Visit:
    return Visit(at, (call,), f"/page-{'ab'[call.dependency]}")


@dataclass(frozen=True)
class Scene:
    """Made-up traffic. Its trouble, if any, begins after the warm-up.

    Attributes:
        dependency: Makes one, given the dice.
        surge: What the rate of visits is multiplied by after the warm-up.
    """

    rate: float
    dependency: Callable[[random.Random], Dependency]
    dependencies: int = 1
    page: Page = one_call
    timeout: float = 30.0
    surge: float = 1.0
    warm_up: float = WARM_UP
    length: float = LENGTH
    page_seconds: float = 0.002

    def visits(self, seed: int) -> Iterator[Visit]:
        streams = [self._visits_for(each, seed) for each in range(self.dependencies)]
        return heapq.merge(*streams, key=lambda visit: visit.at)

    def _visits_for(self, dependency: int, seed: int) -> Iterator[Visit]:
        def rate(now: float) -> float:
            return self.rate / self.dependencies * (self.surge if now > self.warm_up else 1)

        takes = self.dependency(random.Random(f"dependency {dependency} {seed}"))
        call, dice = Call(takes, dependency=dependency), random.Random(f"{dependency} {seed}")
        for at in arrivals(dice, rate, self.warm_up + self.length):
            yield self.page(at, dice, call)


Draw = Callable[[random.Random], float]
# Makes a scene for a server and a rate, or None if the two make no sense together.
Family = Callable[[Server, float], Scene | None]


def about(seconds: float, spread: float = 0.2) -> Draw:
    """Log-normal, with this mean."""
    return lambda dice: seconds * dice.lognormvariate(-(spread**2) / 2, spread)


def mix(usual: Draw, share: float, other: Draw) -> Draw:
    return lambda dice: (other if dice.random() < share else usual)(dice)


def changing(
    before: Draw, after: Draw, at: float = WARM_UP
) -> Callable[[random.Random], Dependency]:
    return lambda dice: lambda now: (before if now < at else after)(dice)


def usual_seconds(server: Server, rate: float) -> float:
    """200 ms, or less if that would keep more than a quarter of the pool busy."""
    return min(0.2, server.size / 4 / rate)


def trouble(share: float, seconds: float, dependencies: int = 1) -> Family:
    def scene(server: Server, rate: float) -> Scene:
        usual = about(usual_seconds(server, rate))
        return Scene(rate, changing(usual, mix(usual, share, about(seconds))), dependencies)

    return scene


def slowing_surge(server: Server, rate: float) -> Scene:
    return Scene(rate / 10, changing(about(0.1), about(2)), surge=10)


def lost_capacity(server: Server, rate: float) -> Scene:
    """A queue with enough servers, until only a third of the demand is met. Callers wait 2 s."""
    usual = usual_seconds(server, rate)
    lanes = max(1, round(rate * usual / 3))

    def dependency(dice: random.Random) -> Dependency:
        free_at = [0.0] * lanes

        def answer(now: float) -> float:
            if now < WARM_UP:
                return about(usual)(dice)
            done = max(now, heapq.heappop(free_at)) + about(lanes * 3 / rate)(dice)
            heapq.heappush(free_at, done)
            return done - now

        return answer

    return Scene(rate, dependency, timeout=2.0)


def cold_start(server: Server, rate: float) -> Scene:
    """It is down for 10 s. It comes back able to take a fifth of the traffic, and gains the rest
    over 20 s of work. A second of more than it can take brings it down for 5 s, and cold again."""

    def dependency(dice: random.Random) -> Dependency:
        up_at, load, last = WARM_UP + 10, 0.0, 0.0

        def answer(now: float) -> float:
            nonlocal up_at, load, last
            if WARM_UP <= now < up_at:
                raise ConnectionError
            capacity = rate * (0.2 + max(0.0, now - up_at) / 20)
            load, last = max(0.0, load - (now - last) * capacity) + 1, now
            if now > WARM_UP and load > 3 + capacity:
                up_at, load = now + 5, 0.0
                raise ConnectionError
            return about(0.05)(dice)

        return answer

    return Scene(rate, dependency, length=240)


def healthy(draw: Draw, mean: float, busiest: float = 0.6) -> Family:
    """Steady traffic, at any rate that the pool has room for."""

    def scene(server: Server, rate: float) -> Scene | None:
        fits = rate * mean <= busiest * server.size
        return Scene(rate, changing(draw, draw), timeout=HANG, length=300) if fits else None

    return scene


def everyday(server: Server, busy: float) -> Scene:
    """Calls of 100 ms, which keep this share of the pool busy."""
    return Scene(busy * server.size / 0.1, changing(about(0.1), about(0.1)))


def stalls(server: Server, rate: float) -> Scene:
    usual = about(usual_seconds(server, rate))
    return Scene(rate, lambda dice: lambda now: usual(dice) + max(0.0, 0.5 - now % 5))


def surge(server: Server, rate: float) -> Scene:
    usual = about(min(0.2, 0.9 * server.size / rate))
    return Scene(rate / 10, changing(usual, usual), surge=10)


def busy_pool(server: Server, rate: float) -> Scene | None:
    usual = about(0.75 * server.size / rate, 0.8)
    return Scene(rate, changing(usual, usual), timeout=HANG) if server != ASYNC else None


def lasting_slowdown(server: Server, rate: float) -> Scene:
    rate = min(rate, 0.3 * server.size)
    return Scene(rate, changing(about(0.1), about(2.0, 0.1)), length=600 if rate < 5 else 120)


def slowdown_of_callers_too(server: Server, rate: float, by: float = 4) -> Scene:
    rate = min(rate, 0.25 * server.size)
    return Scene(by * rate, changing(about(0.05), about(2.0, 0.1)), surge=1 / by)


def slight_slowdown(server: Server, rate: float) -> Scene:
    return Scene(min(rate, 7 * server.size), changing(about(0.02), about(0.1)))


def async_partial_hang(server: Server, rate: float) -> Scene | None:
    return replace(trouble(0.3, HANG)(server, rate), length=300) if server == ASYNC else None


def start_in_a_hang(server: Server, rate: float) -> Scene:
    return Scene(rate, changing(about(HANG), about(HANG)), warm_up=0)


# Mixes of operations

QUICK = Call(lambda _now: 0.005, "session")


def word(dice: random.Random, words: int) -> str:
    """One of so many, with no digit that a route's name would fold."""
    return "".join(chr(ord("a") + int(digit)) for digit in str(dice.randrange(words)))


def hang_on(page: Page, share: float = 1.0) -> Family:
    return lambda server, rate: replace(trouble(share, HANG)(server, rate), page=page)


def post_on(routes: int) -> Page:
    """Its first call is answered, so its second cannot be refused."""
    return lambda at, dice, call: Visit(at, (QUICK, call), f"/{word(dice, routes)}", "POST")


def after_a_session_query(at: float, dice: random.Random, call: Call) -> Visit:
    return Visit(at, (QUICK, call._replace(operation=word(dice, 10))))


def one_of(operations: int) -> Page:
    def page(at: float, dice: random.Random, call: Call) -> Visit:
        name = word(dice, operations)
        return Visit(at, (call._replace(operation=name),), f"/{name}")

    return page


def logins_beside_reports(server: Server, rate: float) -> Scene | None:
    """Each minute, reports of 12 s take three quarters of the threads. The logins are scored."""
    if server == ASYNC:
        return None
    return _WithReports(rate, changing(about(0.005), about(0.005)), reports=int(0.75 * server.size))


@dataclass(frozen=True)
class _WithReports(Scene):
    reports: int = 0

    def visits(self, seed: int) -> Iterator[Visit]:
        calls = (Call(lambda _now: 12.0, "report"),)
        times = range(int(self.warm_up), int(self.warm_up + self.length), 60)
        reports = [Visit(at, calls, "/report", is_scored=False) for at in times] * self.reports
        return iter(sorted([*super().visits(seed), *reports], key=lambda visit: visit.at))


def new_slugs(server: Server, rate: float) -> Scene | None:
    scene = busy_pool(server, rate)
    return scene and replace(scene, page=one_of(10**9))


MIXES: dict[str, Family] = {
    "30 operations hang": hang_on(one_of(30)),
    "30 operations hang on 30% of calls": hang_on(one_of(30), 0.3),
    "Each path is new, and hangs": hang_on(one_of(10**9)),
    "A quick query, then one of ten that hang": hang_on(after_a_session_query),
    "A POST's second call hangs": hang_on(post_on(1)),
    "The same, on ten routes": hang_on(post_on(10)),
}
TROUBLES: dict[str, Family] = {
    "All calls slow to 2 s": trouble(1, 2),
    "All calls slow to 9 s": trouble(1, 9),
    "All calls hang": trouble(1, HANG),
    "20% hang": trouble(0.2, HANG),
    "30% slow to 3 s": trouble(0.3, 3),
    "30% slow to 9 s": trouble(0.3, 9),
    "50% hang": trouble(0.5, HANG),
    "Two dependencies hang": trouble(1, HANG, dependencies=2),
    "Ten times the traffic, at 2 s": slowing_surge,
    "A start in a hang": start_in_a_hang,
    **MIXES,
}
HEALTHY: dict[str, Family] = {
    "A long tail": healthy(about(0.1, 1.5), 0.1),
    "5 ms, with 3 s in 2%": healthy(mix(about(0.005), 0.02, about(3)), 0.065),
    "5 ms, with 3 s in 4%": healthy(mix(about(0.005), 0.04, about(3)), 0.125),
    "5 ms, with 3 s in 30%": healthy(mix(about(0.005), 0.3, about(3)), 0.9),
    "Calls of up to a minute": healthy(lambda dice: 60 * dice.random() ** 3, 15),
    "Half-second stalls": stalls,
    "Ten times the traffic": surge,
    "A pool three quarters busy": busy_pool,
    "The same, and each path is new": new_slugs,
    "Logins beside reports of 12 s": logins_beside_reports,
    "A lasting slowdown to 2 s": lasting_slowdown,
    "The same, and a quarter of the calls": slowdown_of_callers_too,
    "A slowdown from 20 to 100 ms": slight_slowdown,
    "30% hang in an async app": async_partial_hang,
}


def half_busy(share: float, seconds: float, warm_up: float) -> Scene:
    """Calls of 5 ms, of which a share are long enough to keep two threads busy."""
    draw = mix(about(0.005), share, about(seconds))
    return Scene(
        2 / share / seconds,
        changing(draw, draw),
        timeout=HANG,
        warm_up=warm_up,
        length=20 * seconds,
    )


# Healthy traffic for four workers, whose long calls often look like a hang.
AT_THE_EDGE = {
    "3 s in 2% of calls": half_busy(0.02, 3, WARM_UP),
    "3 s in 10%": half_busy(0.1, 3, WARM_UP),
    "3 s in 2%, in the server's first minute": half_busy(0.02, 3, 0),
    "45 s in 30%, in its first 15 minutes": half_busy(0.3, 45, 0),
}
