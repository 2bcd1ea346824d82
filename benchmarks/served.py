"""What a breaker adds to a call inside a request, on real servers."""

import sys

import httpx

from harness.servers import serve

from .report import machine, table

UNIT = "interlock-cb"  # Its decorator is the measure, because it is the peer that does the most.
CALL_TARGET, CLIENT_TARGET = 0.75, 3.0
TARGETS = {
    "A decorator": CALL_TARGET,
    "breaker.call": CALL_TARGET,
    "A with block": CALL_TARGET,
    "family[key].call": CALL_TARGET,
    "With max_concurrency, slow_call and retry": CALL_TARGET,
    "A request of a guarded httpx client": CLIENT_TARGET,
}
# For each column: the server, its workers, the site and the page.
PLACES = {
    "gunicorn's thread": ("gunicorn-threads", 1, "flask", "/blocking"),
    "gunicorn's sync worker": ("gunicorn", 4, "flask", "/blocking"),
    "anyio's thread": ("uvicorn", 1, "starlette", "/blocking"),
    "uvicorn's loop": ("uvicorn", 1, "starlette", "/async"),
}


def measure() -> dict[str, dict[str, float]]:
    """For each place, the nanoseconds that each contender adds."""
    measured = {}
    for place, (kind, workers, site, page) in PLACES.items():
        with serve(kind, f"benchmarks.served_apps:{site}", workers=workers) as server:
            response = httpx.get(server.url + page, timeout=120, trust_env=False)
            if response.is_error:
                raise RuntimeError(server.log)
            measured[place] = response.json()
    return measured


def report() -> list[str]:
    """Print the table, and give the targets that were missed."""
    measured, missed, rows = measure(), [], []
    for what in [each for each in measured["gunicorn's thread"] if each != "no breaker"]:
        cells, target = [], TARGETS.get(what)
        for place, added in measured.items():
            if what not in added:
                cells.append("")
                continue
            ratio = added[what] / added[UNIT]
            cells.append(f"{added[what] / 1000:.1f} ({ratio:.2f})")
            is_dear_rejection = what == "A rejection" and added[what] > added["A decorator"]
            if is_dear_rejection or (target and ratio > target):
                missed.append(f"{what}, on {place}")
        rows.append([what, *cells, "a call" if what == "A rejection" else target or ""])
    table(f"Microseconds added (and the ratio to {UNIT})", ["", *measured, "Target"], rows)
    return missed


if __name__ == "__main__":
    print(machine())
    sys.exit(bool(report()))
