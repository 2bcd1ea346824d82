import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recloser import CircuitBreaker
from recloser._breaker.reporting.snapshot import read
from recloser._sharing.encoding import (
    DamagedRecordError,
    NewerRecordError,
    decode_fleet,
    decode_host,
    decode_version_1,
    encode,
)
from recloser._sharing.record import shifted
from recloser._status.document import describe

SAMPLES = {
    name: json.loads(Path(__file__).with_name(f"record-{name}.json").read_text())
    for name in ("version-1", "version-2-host", "version-2-fleet")
}
FIELDS = [(name, field) for name, sample in SAMPLES.items() for field in sample]
DOCS = Path(__file__).parents[2] / "docs" / "record.md"

values = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["open", "half_open", "7", ""]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(["7", "-1", "state", "failure"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def stored(name, **changes):
    return json.dumps(SAMPLES[name] | changes).encode()


@pytest.mark.parametrize(("kind", "decode"), [("host", decode_host), ("fleet", decode_fleet)])
def test_version_2_is_written_back_as_it_was_read(kind, decode):
    name = f"version-2-{kind}"
    unused = {"usual": [{}, {}, {}], "learning": [0, 0]} if kind == "host" else {}
    blame = {"operation": "POST /chat/completions small", "only_throttled": True}
    no_blame = {"operation": None, "only_throttled": False}
    assert json.loads(encode(decode(stored(name)))) == SAMPLES[name] | unused | no_blame
    assert json.loads(encode(decode(stored(name, **blame)))) == SAMPLES[name] | unused | blame


def test_version_1_loses_nothing_but_its_writers():
    host, fleet = (json.loads(encode(each)) for each in decode_version_1(stored("version-1")))
    totals = ("born", "calls", "latency", "seconds", "carried", "last_error", "steps", "spans")
    kept = host | {field: fleet[field] for field in totals}
    kept["changes"] = [change[:3] for change in kept["changes"]]
    lost = [field for field, value in SAMPLES["version-1"].items() if kept.get(field) != value]
    assert lost == ["version", "receipts", "failing"]
    assert fleet["orders"]["override"] == SAMPLES["version-1"]["override"]


def test_the_seconds_of_a_large_fleets_calls_are_not_taken_for_damage():
    seconds = 10_000 * 366 * 24 * 3600.0  # so many calls at a time, for a year
    assert decode_fleet(stored("version-2-fleet", seconds=seconds)).stats.total.seconds == seconds


def test_the_docs_describe_every_field():
    assert [field for _, field in FIELDS if f"`{field}`" not in DOCS.read_text()] == []


@given(st.sampled_from(FIELDS), values)
def test_a_record_is_refused_or_harmless(where, value):
    documents = {name: stored(name, override=None) for name in SAMPLES}
    documents[where[0]] = stored(where[0], **{"override": None, where[1]: value})
    try:
        host, fleet = decode_version_1(documents["version-1"])
        if where[0] != "version-1":
            host = decode_host(documents["version-2-host"])
            fleet = decode_fleet(documents["version-2-fleet"])
    except (DamagedRecordError, NewerRecordError):
        return
    breaker = CircuitBreaker("a", clock=lambda: 1767225610, failure_rate=0.5, shadow=True)
    gate = breaker._gate
    gate.circuits.adopt(shifted(host.circuit, 0))
    gate.recorder.adopt(gate.clock(), fleet.stats, 0.0)
    assert breaker.call(int, "7") == 7
    assert describe(read(gate), trusted=True, detail=True)["state"] == breaker.state
