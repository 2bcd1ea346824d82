"""The replay of recorded traffic, on a small trace that is made up here."""

import gzip
import json
import random
import subprocess
import sys

import pytest

from benchmarks.replay import INCIDENTS, SERVERS, Recorded, read
from harness.servers import ROOT

HEAD = "at,seconds,ok,operation\n"


@pytest.mark.slow
def test_it_gives_a_line_for_each_server_and_incident(tmp_path):
    dice, trace = random.Random(0), tmp_path / "shop.csv.gz"
    rows = (f"{at / 2},{dice.uniform(0.05, 0.15):.3f},1,GET\n" for at in range(500))
    trace.write_bytes(gzip.compress((HEAD + "".join(rows)).encode()))
    command = [sys.executable, "-m", "benchmarks.replay", "--json", str(trace)]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    lines = {(x["threads"], x["incident"]): x for x in map(json.loads, printed.splitlines())}
    assert len(lines) == len(SERVERS) * (1 + len(INCIDENTS))
    calm = {"home": 1, "good": 1, "refused": 0, "wait": 0}
    assert lines[None, None] == {
        "trace": "shop",
        "server": "async",
        "threads": None,
        "incident": None,
        "recloser": calm,
        "none": calm,
    }
    hang = lines[8, "all hang"]
    assert hang["none"]["home"] < 0.5 < 0.98 < hang["recloser"]["home"]
    assert hang["none"]["refused"] == 0 < hang["recloser"]["refused"]


def test_a_trace_is_read_as_a_spreadsheet_saves_it(tmp_path):
    text = "Operation, OK ,at,seconds\r\n7,TRUE,101.5, 0.2\r\n,,,\r\nA,0,100,3\r\n"
    (path := tmp_path / "trace.csv").write_text(text, encoding="utf-8-sig")
    assert read(path) == [Recorded(0, 3, False, "A"), Recorded(1.5, 0.2, True, "7")]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("at,seconds\n", "lacks the columns ok, operation"),
        (HEAD, "no calls"),
        (HEAD + "0,1,1,a\n1,soon,1,a\n", "line 3"),
        (HEAD + "0,-1,1,a\n", "line 2"),
        (HEAD + "0,1,1,a\n1767225600000,1,1,a\n", "has to be in seconds"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, text, complaint):
    (path := tmp_path / "trace.csv").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        read(path)
