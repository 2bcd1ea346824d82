"""Random overlapping calls, clock steps and overrides, against a model with no shortcuts.

Every calling style, with or without listeners and nesting, has to give the model's verdicts.
"""

import math
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from recloser import BreakerError, BulkheadFullError, CircuitOpenError, Registry, Retry
from recloser._breaker import gate_of
from recloser.testing import ManualClock, collect_events, skip_retry_waits
from tests.core.scenes import (
    ASYNC_FUNCTIONS,
    ASYNC_STYLES,
    FUNCTIONS,
    SYNC_STYLES,
    Call,
    DownError,
    function,
    ok,
    status,
)

ERRORS = {"success": None, "failure": DownError, "ignored": KeyError}
LONGEST_WAIT = 60


@dataclass(eq=False)
class Ticket:
    epoch: int | None  # None if its outcome can change nothing
    late_at: float
    seated: bool
    number: int
    slot_until: float | None = None
    counted: bool = False


class Model:
    def __init__(self, given, longest_probe):
        self.given, self.longest_probe = given, longest_probe
        self.now = self.epoch = self.run = self.passed = self.ignored = self.probe_at = 0
        self.state, self.override, self.override_until = "closed", None, math.inf
        self.history, self.tickets, self.totals = [], [], Counter()
        self.clean, self.tuned_threshold = True, 5
        self.sent = self.last_answered = 0

    @property
    def shown(self):
        return self.override or self.state

    def change(self, state):
        self.state, self.passed, self.ignored = state, 0, 0
        for ticket in self.tickets:
            is_kept = ticket.slot_until and state != "closed"
            ticket.slot_until = min(ticket.slot_until, self.now) if is_kept else None
        self.epoch += 1

    def open(self):
        self.probe_at = self.now + self.wait
        self.change("open")

    def close(self):
        self.run, self.history = 0, []
        self.change("closed")

    @property
    def wait(self):
        return self.given["open_timeout"] or LONGEST_WAIT

    def force(self, override, duration=None):
        self.override, self.override_until = override, self.now + (duration or math.inf)
        self.change(self.state)

    def reset(self):
        self.force(None)
        self.close()
        self.clean = True

    def tick(self):
        self.now += 1
        for ticket in self.tickets:
            if ticket.late_at == self.now:
                self.count(ticket, "failure")
        if self.now >= self.override_until:
            self.force(None)
        if self.state == "open" and not self.override and self.now >= self.probe_at:
            self.change("half_open")

    def refusal(self):
        slots = [t.slot_until for t in self.tickets if t.slot_until and not t.counted]
        held, most = sum(until > self.now for until in slots), self.given["half_open_calls"]
        running = sum(until + LONGEST_WAIT > self.now for until in slots)
        is_full = self.shown == "half_open" and (held >= most or running >= most + 2)
        if self.shown == "open" or is_full:
            return CircuitOpenError
        if sum(t.seated for t in self.tickets) >= (self.given["max_concurrency"] or math.inf):
            return BulkheadFullError
        return None

    def admit(self, late_after=None):
        """A ticket, or the type of the rejection."""
        refusal = self.refusal()
        if refusal and not self.given["shadow"]:
            self.totals["rejected"] += 1
            return refusal
        self.totals["would_reject"] += bool(refusal)
        epoch = None if refusal or self.override else self.epoch
        self.sent += 1
        ticket = Ticket(epoch, self.now + (late_after or math.inf), not refusal, self.sent)
        if self.shown == "half_open" and not refusal:
            ticket.slot_until = self.now + (self.given["call_timeout"] or self.wait)
            ticket.late_at = self.now + (late_after or self.longest_probe())
        self.tickets.append(ticket)
        return ticket

    def end(self, ticket, outcome):
        self.count(ticket, outcome)
        self.tickets.remove(ticket)

    def count(self, ticket, outcome):
        if ticket.counted:
            return
        ticket.counted = True
        self.totals[outcome] += 1
        if ticket.epoch != self.epoch:
            return
        self.ignored = self.ignored + 1 if outcome == "ignored" else 0
        if outcome == "ignored":
            if self.state == "half_open" and self.ignored == 3:
                self.close()
            return
        failed = outcome == "failure"
        if not failed:
            self.last_answered = max(self.last_answered, ticket.number)
        if self.state == "half_open":
            self.passed += 1
            if failed:
                self.open()
            elif self.passed >= self.given["success_threshold"]:
                self.close()
            return
        is_overtaken = failed and self.run and ticket.number < self.last_answered
        self.clean = self.clean and (failed or not self.run) and not is_overtaken
        self.run = self.run + (not is_overtaken) if failed else 0
        self.history.append((self.now, failed))
        if self.trips():
            self.open()

    def trips(self):
        threshold, rate = self.given["failure_threshold"], self.given.get("failure_rate")
        if rate is None:
            return self.run >= (threshold or self.tuned_threshold)
        recent = [failed for at, failed in self.history if at > self.now - self.given["window"]]
        by_rate = len(recent) >= self.given["minimum_calls"] and sum(recent) / len(recent) >= rate
        return by_rate or self.run >= (threshold or math.inf)


class Block(Call):
    """A `with` block in progress, where `call_timeout` acts as `slow_call`."""

    def __init__(self, breaker):
        def guard(work):
            async def guarded():
                with breaker:
                    return await work()

            return guarded

        super().__init__(guard)


def alone(breaker, work):
    return lambda: work()


def inside_another(breaker, work):
    return breaker(lambda: work())


def after_another(breaker, work):
    return lambda: (breaker(ok)(), work())


def run(style, breaker, work):
    if style in SYNC_STYLES:
        return style(breaker, work)

    async def awaited():
        return work()

    with pytest.raises(StopIteration):
        style(breaker, awaited).send(None)


def one_of(*values):
    return st.sampled_from(values)


CHANGEABLE = {
    "failure_threshold": one_of(2, 1, 3, None),
    "success_threshold": one_of(2, 1, 3),
    "shadow": one_of(False, False, False, True),
}
FIXED = {
    "open_timeout": one_of(2, 5, 9, None),
    "half_open_calls": one_of(1, 2),
    "max_concurrency": one_of(None, None, None, 2, 3),
    "slow_call": one_of(None, None, None, 3),
    "call_timeout": one_of(None, None, None, 20),
    "retry": one_of(None, None, None, Retry(3)),
}
RATE = {"failure_rate": one_of(0.3, 0.5, 1), "window": one_of(4, 30), "minimum_calls": one_of(2, 5)}
# Left to chance alone, the settings that have to meet would seldom do so.
FOCUSES = {
    "any": {},
    "rate": RATE,
    "rate alone": RATE | {"failure_threshold": st.none(), "retry": st.none()},
    "self-tuned": {"failure_threshold": st.none(), "open_timeout": st.none()},
    "shadow": {"shadow": st.just(True), "max_concurrency": one_of(2, None)},
    "slow": {"slow_call": st.just(3), "max_concurrency": one_of(None, 3)},
    "retry": {"retry": st.just(Retry(3)), "failure_threshold": one_of(2, 5, 50)},
}
outcomes = one_of("failure", "success", "failure", "success", "ignored")


class Breakers(RuleBasedStateMachine):
    def __init__(self, focus):
        super().__init__()
        self.focus = focus
        self.stack, self.running = ExitStack(), []
        self.first_attempts = self.retries = 0

    @initialize(
        data=st.data(),
        # A look brings a review, and a breaker has to be right between reviews too.
        watched=st.booleans(),
        heard=one_of(False, False, True),
    )
    def register(self, data, watched, heard):
        self.given = data.draw(st.fixed_dictionaries(CHANGEABLE | FIXED | self.focus))
        self.clock, self.watched = ManualClock(), watched
        self.registry = Registry(clock=self.clock)
        self.breaker = self.registry.register("dep", ignore=KeyError, **self.given)
        self.model = Model(self.given, self.longest_probe)
        self.stack.enter_context(skip_retry_waits(self.breaker))
        kinds = () if heard else ("open", "half_open", "close")
        self.events = self.stack.enter_context(collect_events(self.breaker, *kinds))

    def longest_probe(self):
        return max(LONGEST_WAIT, math.ceil(2 * gate_of(self.breaker).operations.longest()))

    @rule(
        script=st.lists(outcomes, min_size=1, max_size=3),
        times=one_of(1, 1, 2, 5),
        style=one_of(*SYNC_STYLES, *ASYNC_STYLES),
        nest=one_of(alone, alone, inside_another, after_another),
    )
    def call(self, script, times, style=function, nest=None):
        if style in ASYNC_STYLES and (self.given["call_timeout"] or self.given["retry"]):
            style = function  # with these a coroutine would need an event loop
        retry = self.given["retry"] if style in FUNCTIONS + ASYNC_FUNCTIONS else None
        if nest is None or retry != self.given["retry"]:
            nest = alone  # or the inner function would be retried, where its block is not
        for _ in range(times):
            self.follow_the_tuning()
            endings = [*script, script[-1], script[-1]]
            work, raised = Mock(side_effect=[ERRORS[each] for each in endings]), None
            try:
                run(style, self.breaker, nest(self.breaker, work))
            except (BreakerError, DownError, KeyError) as error:
                raised = type(error)
            assert raised is self.replay(endings[: work.call_count], retry)

    def replay(self, endings, retry):
        """Check the attempts that one call made, and give the error that it must end in."""
        model = self.model
        if not endings:
            return model.admit()
        self.first_attempts += 1
        self.retries += len(endings) - 1
        due = True
        for made, outcome in enumerate(endings, 1):
            assert due
            ticket = model.admit()
            assert isinstance(ticket, Ticket)
            model.end(ticket, outcome)
            flowing = model.shown == "closed" or self.given["shadow"]
            due = retry and outcome == "failure" and made < retry.attempts and flowing
        assert not due or self.retries >= 10, "it gave up with retries in the budget"
        assert self.retries <= 10 + (self.first_attempts + model.now) / 5
        return ERRORS[endings[-1]]

    @rule(style=one_of(Call, Block), times=one_of(1, 1, 3))
    def begin(self, style, times):
        if self.given["call_timeout"] or self.given["retry"]:
            style = Block  # with these a coroutine would need an event loop
        for _ in range(times):
            ticket = self.model.admit(self.given["slow_call"] or self.given["call_timeout"])
            if isinstance(ticket, Ticket):
                self.running.append((style(self.breaker), ticket))
            else:
                with pytest.raises(ticket):
                    style(self.breaker)

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 9), outcome=outcomes)
    def end(self, which, outcome):
        call, ticket = self.running.pop(which % len(self.running))
        if error := ERRORS[outcome]:
            call.fail(error())
        else:
            call.succeed()
        self.model.end(ticket, outcome)

    @rule(seconds=one_of(1, 2, 3, 5, 9, 20))
    def wait(self, seconds):
        # A self-tuned wait has jitter, so each step goes past the longest that it can be.
        seconds = seconds if self.given["open_timeout"] else 2 * LONGEST_WAIT
        self.clock.advance(seconds)
        for _ in range(seconds):
            self.model.tick()

    @rule(times=one_of(1, 2, 3, 6))
    def burst_then_calm(self, times):
        self.call(["failure"], times)
        self.call(["success"], times)

    @precondition(lambda self: self.model.state == "open")
    @rule(probes=one_of(0, 1, 3))
    def recover(self, probes):
        self.wait(max(self.model.probe_at - self.model.now, 1))
        self.call(["success"], probes)

    @rule(state=one_of("open", "closed", None), duration=one_of(2, 4, 9, None))
    def override(self, state, duration):
        if state is None:
            self.breaker.reset()
            self.model.reset()
        else:
            getattr(self.breaker, f"force_{state}")(duration=duration)
            self.model.force(state, duration)

    @rule(change=st.fixed_dictionaries({}, optional=CHANGEABLE))
    def configure(self, change):
        self.breaker.configure(**change)
        self.given.update(change)

    @invariant()
    def follow_the_tuning(self):
        while gate_of(self.breaker).circuits.own.ramp.ends > self.clock():
            self.wait(1)  # the gradual return after a relapse has tests of its own
        if self.given["failure_threshold"] is None and "failure_rate" not in self.given:
            self.model.tuned_threshold = threshold = status(self.registry)["threshold"]
            assert 5 <= threshold <= (5 if self.model.clean else 20)

    @invariant()
    def agree_if_watched(self):
        if self.watched:
            self.agree()

    def agree(self):
        model, shown = self.model, status(self.registry)
        assert self.breaker.state == shown["state"] == model.shown
        assert shown["override"] == model.override
        assert shown["calls"] == {outcome: model.totals[outcome] for outcome in shown["calls"]}
        if self.given["shadow"]:
            assert shown["would_reject"] == model.totals["would_reject"]
        if model.shown == "open" and not model.override and self.given["open_timeout"]:
            assert shown["retry_after"] == model.probe_at - model.now
        changes = [e.kind for e in self.events if e.kind in ("open", "half_open", "close")]
        assert model.shown.startswith(changes[-1] if changes else "close")

    def teardown(self):
        with self.stack:
            for call, _ in self.running:
                self.stack.callback(call.succeed)
            if hasattr(self, "model"):
                self.agree()


@pytest.mark.parametrize("focus", FOCUSES)
@pytest.mark.slow
def test_the_breaker_agrees_with_the_model(focus):
    run_state_machine_as_test(
        lambda: Breakers(FOCUSES[focus]), settings=settings(max_examples=35, stateful_step_count=40)
    )


@pytest.mark.parametrize("style", SYNC_STYLES + ASYNC_STYLES)
@pytest.mark.parametrize("nest", [alone, inside_another, after_another])
@pytest.mark.parametrize("heard", [False, True], ids=["unheard", "heard"])
@pytest.mark.parametrize("keyed", [False, True], ids=["breaker", "key"])
def test_every_way_to_call_gets_the_same_verdicts(style, nest, heard, keyed):
    registry = Registry(clock=(clock := ManualClock()))
    made = (registry.family if keyed else registry.register)("dep", ignore=KeyError, open_timeout=9)
    breaker, verdicts = made["key"] if keyed else made, ""
    with collect_events(made, *(() if heard else ("open",))):
        for step in "ssffffsfifffffffffffs sfs sss":
            if step == " ":
                clock.advance(9)
                continue
            work = Mock(side_effect={"s": None, "f": DownError, "i": KeyError}[step])
            with suppress(DownError, KeyError, CircuitOpenError):
                run(style, breaker, nest(breaker, work))
            verdicts += step if work.called else "-"
    assert verdicts == "ssffffsfifffffff-----sf-sss"
    assert status(registry)["calls"] == {"success": 7, "failure": 13, "ignored": 1, "rejected": 6}
