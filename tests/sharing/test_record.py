import json
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from recloser import CircuitBreaker
from recloser._core.snapshot import read
from recloser._sharing.record import DamagedRecordError, NewerRecordError, decode, encode
from recloser._status.document import describe

VERSION_1 = json.loads(Path(__file__).with_name("record-version-1.json").read_text())
DOCS = Path(__file__).parents[2] / "docs" / "record.md"

values = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["open", "half_open", "7", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["7", "-1", "state", "failure"]), inner, max_size=3)
    ),
    max_leaves=6,
)


def test_version_1_is_written_back_as_it_was_read():
    assert json.loads(encode(decode(json.dumps(VERSION_1).encode()))) == VERSION_1


def test_the_docs_describe_every_field():
    assert [field for field in VERSION_1 if f"`{field}`" not in DOCS.read_text()] == []


@given(st.sampled_from(sorted(VERSION_1)), values)
def test_a_record_is_refused_or_harmless(field, value):
    try:
        record = decode(json.dumps(VERSION_1 | {"override": None, field: value}).encode())
    except (DamagedRecordError, NewerRecordError):
        return
    breaker = CircuitBreaker("a", clock=lambda: VERSION_1["written"], failure_rate=0.5, shadow=True)
    breaker._gate.circuit, breaker._gate.recorder.stats = record.circuit, record.stats
    assert breaker.call(int, "7") == 7
    assert describe(read(breaker._gate), trusted=True, detail=True)["state"] == breaker.state
