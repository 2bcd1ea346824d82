"""Showing the status in a terminal."""

import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import datetime

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .._breaker.reporting.status import Document
from .._breaker.reporting.trouble import Trouble
from ._errors import CommandError, Exit, printable

_STYLES = {"closed": "green", "half_open": "yellow", "open": "bold red"}
_WORST_FIRST = [*Trouble, None]


def _text(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def report(document: Document) -> RenderableType:
    store, workers = document["store"], document["workers"]
    breakers = document["breakers"] if "breakers" in document else {document["name"]: document}
    troubled = sum(bool(each.get("trouble")) for each in breakers.values())
    status = document["status"]
    count = f", {troubled:,} of {len(breakers):,} in trouble"
    colour = "red" if status != "ok" else "yellow" if troubled else "green"
    heading = _text(status + count * bool(troubled), f"bold {colour}")
    covers = f"scope {document['scope']}, {workers} worker{'s' * (workers != 1)}"
    lines = [Text.assemble(heading, "  ", _text(f"{covers}, {store['kind']} store", "dim"))]
    if not store["healthy"]:
        lines.append(Text("The store cannot be used: these figures are one worker's.", "yellow"))
    if not breakers:
        return Group(*lines, Text("No breaker is registered."), *_unguarded(document))
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("BREAKER", overflow="fold")
    table.add_column("STATE", no_wrap=True)
    for column in ("SUCCESS", "FAILURE", "REJECTED", "FAILING", "P99", "RUNNING"):
        table.add_column(column, justify="right", no_wrap=True)
    notes = []
    for name, breaker in sorted(breakers.items(), key=lambda pair: (_rank(pair[1]), pair[0])):
        calls = breaker["calls"]
        rate = breaker["failure_rate"]
        p99 = breaker["latency"]["p99"]
        table.add_row(
            _text(name),
            _state(breaker),
            *(f"{calls[outcome]:,}" for outcome in ("success", "failure", "rejected")),
            "-" if rate is None else f"{rate:.1%}",
            "-" if p99 is None else _span(p99),
            f"{breaker.get('in_flight', 0):,}",
        )
        if note := "; ".join(notes_on(breaker)):
            notes.append(Text.assemble(_text(name, "bold"), ": ", _text(note)))
    return Group(*lines, "", table, *([""] if notes else []), *notes, *_unguarded(document))


def _unguarded(document: Document) -> list[RenderableType]:
    """The addresses that an app which uses `observe` calls with no breaker."""
    if (unguarded := document.get("unguarded")) is None:
        return []
    if not unguarded["calls"]:
        return ["", Text("No call to an unguarded address has been seen.")]
    if "addresses" not in unguarded:
        calls = f"{unguarded['calls']:,} call{'s' * (unguarded['calls'] != 1)}"
        return ["", Text(f"{calls} had no breaker. Set RECLOSER_TOKEN to see the addresses.")]
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("UNGUARDED", overflow="fold")
    for column in ("CALLS", "FAILED", "MEAN", "LONGEST"):
        table.add_column(column, justify="right", no_wrap=True)
    for each in unguarded["addresses"]:
        figures = f"{each['calls']:,}", f"{each['failed']:,}"
        table.add_row(_text(each["address"]), *figures, _span(each["mean"]), _span(each["longest"]))
    lines = [_text(each["guard"]) for each in unguarded["addresses"]]
    return ["", table, "", Text("To guard them:", "dim"), *lines]


def _state(breaker: Document) -> Text:
    state, trouble = breaker["state"], breaker.get("trouble")
    if state != "closed" or trouble is None:
        return _text(state.replace("_", "-"), _STYLES.get(state, ""))
    if trouble == Trouble.KEYS:
        return _text(f"{breaker['family']['tripped']:,} tripped", "yellow")
    return _text("closed here" if trouble == Trouble.OTHER_HOSTS else trouble, "yellow")


def _rank(breaker: Document) -> tuple[int, bool]:
    trouble = breaker.get("trouble")  # A newer server may know more kinds.
    return _WORST_FIRST.index(trouble) if trouble in _WORST_FIRST else 0, not breaker["override"]


def notes_on(breaker: Document) -> list[str]:
    notes = []
    if breaker["override"]:
        left = breaker.get("override_ends_in")
        how_long = "until reset" if left is None else f"for another {_span(math.ceil(left))}"
        reason = f" ({breaker['reason']})" if breaker.get("reason") else ""
        notes.append(f"forced {breaker['override']} {how_long}{reason}")
    elif breaker["state"] != "closed":
        wait, error = breaker["retry_after"], breaker["last_error"]
        notes.append(breaker["cause"])
        notes.append(error and f"last error {error}")
        due = "probing" if breaker.get("in_flight") else "the next call is a probe"
        notes.append(due if wait is None else f"next probe in {_span(math.ceil(wait))}")
    notes += _held_back(breaker)
    if breaker.get("shadow"):
        notes.append(f"shadow mode, would have rejected {breaker['would_reject']:,}")
    if family := breaker.get("family"):
        notes.append(f"{family['tripped']:,} key{'s' * (family['tripped'] != 1)} tripped")
    if began := breaker.get("trouble_since"):
        notes.append(f"since {datetime.fromisoformat(began).astimezone():%d %b %H:%M:%S}")
    return [note for note in notes if note]


def _held_back(breaker: Document) -> list[str]:
    """Notes on trouble that the state of this host's circuit does not show."""
    notes, trouble = [], breaker.get("trouble")
    would = "would be " if breaker.get("shadow") else ""
    if (limit := breaker.get("limit")) is not None:
        trials = "would be limited to trial calls" if would else "only trial calls go"
        calls = f"{would}limited to {limit:,} at a time" if limit else trials
        notes.append(f"{calls}: {breaker['limit_cause']}")
    if ramp := breaker.get("ramp"):
        left = _span(math.ceil(ramp["ends_in"]))
        notes.append(f"{would}letting {ramp['share']:.0%} of calls through, and all in {left}")
    if trouble and (oldest := breaker["oldest_call"] or 0) >= 1:
        notes.append(f"{breaker['in_flight']:,} in flight, the oldest for {_span(oldest)}")
    if trouble == Trouble.FAILING:
        notes.append(f"{breaker['failure_rate']:.0%} of recent calls failed")
        notes.append(f"last error {breaker['last_error']}")
    hosts = breaker.get("hosts", {})
    if (everywhere := sum(hosts.values())) > 1 and (tripped := everywhere - hosts["closed"]):
        notes.append(f"open on {tripped:,} of {everywhere:,} hosts")
    return notes


def _span(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.3g} s"


def keep_showing(read: Callable[[], Document], interval: float, *, as_json: bool) -> None:
    """Show the status until interrupted. It outlasts a server that goes away for a while."""
    console = new_console()
    live = Live(console=console, auto_refresh=False) if console.is_terminal else None
    with suppress(KeyboardInterrupt), live if live and not as_json else nullcontext():
        while True:
            try:
                document = read()
            except CommandError as error:
                if error.code is not Exit.UNREACHABLE:
                    raise
                document = {"status": "unreachable", "detail": error.message}
            if as_json:
                click.echo(json.dumps(document))
            else:
                lost = document["status"] == "unreachable"
                shown = Text(document["detail"], "bold red") if lost else report(document)
                frame = Group(Text(time.strftime("%H:%M:%S"), "dim"), shown)
                if live:
                    live.update(frame, refresh=True)
                else:
                    console.print(frame, "")
            time.sleep(interval)


def new_console() -> Console:
    # In a pipe a breaker stays on one line, however long its name.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 1000)
