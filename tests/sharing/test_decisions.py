"""Sharing's pure functions, with no store, thread or clock."""

import json

import pytest

from recloser._breaker.reporting.snapshot import Activity
from recloser._breaker.stats import Counts
from recloser._errors.outcomes import FAILURE, SUCCESS
from recloser._rules.circuit import CLOSED, OPEN, Circuit, Override, Sample
from recloser._rules.fleet import Fleet
from recloser._settings.settings import Settings
from recloser._sharing import journal, presence
from recloser._sharing.journal import Claim
from recloser._sharing.merge import Batch, Sender, merge_fleet, merge_host
from recloser._sharing.orders import OrderBook, Orders, obey
from recloser._sharing.presence import BreakerReport
from recloser._sharing.record import FleetRecord, HostRecord, keeps_slot

SETTINGS = Settings(open_timeout=10.0)
FORCED = Override(OPEN, None, "maintenance")


class Store:
    """One fleet's record."""

    def __init__(self):
        self.record = FleetRecord(key=None, written=0, born=0, fleet=Fleet(Circuit(since=0)))
        self.circuit, self.batches = self.record.fleet.circuit, 0

    def hear(self, host, *entries):
        self.batches += 1
        batch, me = Batch(self.batches, list(entries)), Sender(host, host, 0)
        return merge_fleet(self.record, batch, None, Orders(), SETTINGS, me, entries[-1].at)


@pytest.fixture
def tripped():
    store = Store()
    for at, host in enumerate("abcde", 1):
        store.hear(host, Sample(at, FAILURE))
    assert store.circuit.state is OPEN
    return store


@pytest.mark.parametrize(
    ("hosts", "state"), [("ab" * 50, CLOSED), ("abcd", CLOSED), ("aabbc", OPEN)]
)
def test_the_fleet_opens_when_three_hosts_failures_add_up_to_a_trip(hosts, state):
    store = Store()
    for at, host in enumerate(hosts, 1):
        store.hear(host, Sample(at, FAILURE))
    assert store.circuit.state is state


@pytest.mark.parametrize(("at", "state"), [(0.5, OPEN), (3.5, CLOSED), (6, CLOSED)])
def test_a_success_closes_it_unless_three_hosts_have_failed_since(tripped, at, state):
    tripped.hear("well", Sample(at, SUCCESS))
    assert tripped.circuit.state is state


def test_further_failures_are_not_written_to_an_open_fleet(tripped):
    assert not tripped.hear("f", Sample(6, FAILURE)).write


def test_one_follower_gets_the_probe_and_its_failure_reopens_the_fleet(tripped):
    for host in "fg":
        tripped.hear(host, Claim(16, host, 3))
    assert list(tripped.circuit.leases) == ["f"]
    tripped.hear("f", Sample(17, FAILURE, lease="f"))
    assert (tripped.circuit.state, tripped.circuit.probe_at) == (OPEN, 27)


def test_a_batch_that_is_sent_twice_counts_once():
    store, me = Store(), Sender("worker", "host", 0)
    host = HostRecord(key=None, written=0, circuit=Circuit(since=0))
    batch = Batch(1, [Sample(1, FAILURE)], counts=Counts({"failure": 1}))
    for _ in range(2):
        merge_fleet(store.record, batch, None, Orders(), SETTINGS, me, 1)
        merge_host(host, batch, None, Orders(), SETTINGS, me, 1)
    assert (store.record.stats.total.calls, host.circuit.evidence.run) == ({"failure": 1}, 1)


def test_an_order_follows_the_one_that_its_giver_knew_whatever_the_clock_says():
    first = Orders().then(5000, FORCED)
    second = first.then(10, None)
    assert first.merged(second) == second.merged(first) == second


def test_a_later_override_does_not_undo_a_reset():
    circuit = Circuit(since=0)
    for at in range(5):
        circuit.take(Sample(at, FAILURE), SETTINGS)
    book = OrderBook()
    book.give(6, None)
    book.give(7, FORCED)
    assert obey(circuit, 0, book.latest(clock_offset=0), now=8) == 7
    assert (circuit.state, circuit.override) == (CLOSED, FORCED)


def test_an_order_is_obeyed_once():
    circuit, orders = Circuit(since=0), Orders().then(1, None)
    obeyed = obey(circuit, 0, orders, now=1)
    for at in range(2, 7):
        circuit.take(Sample(at, FAILURE), SETTINGS)
    obey(circuit, obeyed, orders, now=8)
    assert circuit.state is OPEN


def test_a_reset_from_long_before_a_trip_does_not_close_a_worker_that_hears_of_it_late():
    circuit = Circuit(since=1000)
    for at in range(1001, 1006):
        circuit.take(Sample(at, FAILURE), SETTINGS)
    assert obey(circuit, 0, Orders(7, None, 7), now=1006) == 7
    assert circuit.state is OPEN


def test_a_healthy_keys_journal_holds_about_one_window():
    entries, settings = [], Settings(failure_rate=0.5)
    for at in range(1000):
        journal.add(entries, Sample(at, SUCCESS), settings)
    assert len(entries) < 35
    assert sum(entry.calls for entry in entries) == 1000
    assert [entry.at for entry in entries[-30:]] == list(range(970, 1000))


@pytest.mark.parametrize(
    ("last_success", "failures", "told"), [(-100, 1, 1), (0, 4, None), (0, 5, 5)]
)
def test_the_fleet_hears_of_a_well_hosts_failures_only_as_a_trip(last_success, failures, told):
    host = Circuit(since=-100)
    host.take(Sample(last_success, SUCCESS), SETTINGS)
    for _ in range(failures):
        host.take(sample := Sample(1, FAILURE), SETTINGS)
    report = journal.for_fleet(sample, host, None)
    assert (report and report.calls) == told


@pytest.mark.parametrize(
    ("override", "now", "against_override", "keeps"),
    [(None, 5, False, True), (None, 5, True, False), (None, 11, False, False),
     (FORCED, 9000, True, True), (Override(OPEN, 60, None), 59, True, True),
     (Override(OPEN, 60, None), 61, False, False)],
)  # fmt: skip
def test_a_key_keeps_its_slot_briefly_or_for_its_override(override, now, against_override, keeps):
    record = Store().record
    record.orders = Orders().then(0, override)
    assert keeps_slot(record, now, against_override=against_override) is keeps


def test_a_note_goes_at_once_for_a_state_and_later_for_calls_in_flight():
    busy, tripped = (
        {"a": BreakerReport(CLOSED, Activity(3))},
        {"a": BreakerReport(OPEN, Activity())},
    )
    cases = [({}, None, 0), (tripped, {}, 0), (busy, {}, 0), (busy, {}, 2), (busy, busy, 2)]
    assert [presence.is_news(*case) for case in cases] == [True, True, False, True, False]


def test_a_note_that_cannot_be_read_is_left_out():
    notes = [b"\xff", b"[]", presence.encode("b", "there", {"a": BreakerReport(OPEN, Activity())})]
    hosts = presence.Presence(notes, "a", "here").hosts("a", CLOSED)
    assert hosts == {"closed": 1, "open": 1, "half_open": 0}


def test_notes_pass_both_ways_between_this_release_and_the_last():
    report = {"a": BreakerReport(CLOSED, Activity(3, 6000), "hanging", "a conflict")}
    _worker, _host, entries = json.loads(presence.encode("new", "here", report))
    state, figures = entries["a"]  # The last release takes a pair, and reads seven figures.
    assert (state, figures[:7]) == ("closed", [3, 6000, None, None, None, None, None])
    old = b'["old", "there", {"a": ["open", [0, null, null, null, null, null, null]]}]'
    assert presence.Presence([old], "new", "here").elsewhere("a") == {"there": "rejecting"}
