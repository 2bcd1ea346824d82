"""Showing the status in a terminal."""

import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from .._breaker.reporting.status import Document, as_typed
from .._rules.incidents import Trouble
from ._errors import CommandError, Exit
from ._incidents import incident_list
from ._words import breakers_in, moment, named, plain, span

_STYLES = {"closed": "green", "half_open": "yellow", "open": "bold red"}
_WORST_FIRST = [*Trouble, None]
INCIDENTS_SHOWN = 5


def report(document: Document) -> RenderableType:
    store, workers = document["store"], document["workers"]
    breakers = breakers_in(document)
    troubled = sum(bool(each.get("trouble")) for each in breakers.values())
    status = document["status"]
    count = f", {troubled:,} of {len(breakers):,} in trouble"
    colour = "red" if status != "ok" else "yellow" if troubled else "green"
    heading = plain(status + count * bool(troubled), f"bold {colour}")
    covers = f"scope {document['scope']}, {workers} worker{'s' * (workers != 1)}"
    lines = [Text.assemble(heading, "  ", plain(f"{covers}, {store['kind']} store", "dim"))]
    if not store["healthy"]:
        lines.append(Text("The store cannot be used: these figures are one worker's.", "yellow"))
    if not breakers:
        return Group(*lines, Text("No breaker is registered."), *_unguarded(document))
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("BREAKER", overflow="fold")
    table.add_column("STATE", no_wrap=True)
    for column in ("SUCCESS", "FAILURE", "REJECTED", "NO ANSWER", "P99", "RUNNING"):
        table.add_column(column, justify="right", no_wrap=True)
    notes = []
    for name, breaker in sorted(breakers.items(), key=lambda pair: (_rank(pair[1]), pair[0])):
        calls = breaker["calls"]
        rate = _unanswered(breaker)
        p99 = breaker["latency"]["p99"]
        table.add_row(
            plain(name),
            _state(breaker),
            *(f"{calls[outcome]:,}" for outcome in ("success", "failure", "rejected")),
            "-" if rate is None else f"{rate:.1%}",
            "-" if p99 is None else span(p99),
            f"{breaker.get('in_flight', 0):,}",
        )
        if note := "; ".join(notes_on(breaker)):
            notes.append(Text.assemble(plain(name, "bold"), ": ", plain(note)))
    more = [*_operations(document), "", incident_list(document, INCIDENTS_SHOWN)]
    return Group(*lines, "", table, *([""] if notes else []), *notes, *more, *_unguarded(document))


def _unanswered(breaker: Document) -> float | None:
    """An older server tells only of failures."""
    share: float | None = breaker.get("unanswered", breaker["failure_rate"])
    return share


def _operations(document: Document) -> list[RenderableType]:
    """The operations of the one breaker that was asked for, slowest first."""
    if not (operations := document.get("operations")):
        return []
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("OPERATION (IN ONE WORKER)", overflow="fold")
    for column in ("SUCCESS", "FAILURE", "USUAL", "LONGEST"):
        table.add_column(column, justify="right", no_wrap=True)
    for each in sorted(operations, key=lambda each: -(each["longest"] or 0)):
        name = plain(each["name"] + " (failing)" * each["failing"])
        times = ("-" if each[x] is None else span(each[x]) for x in ("usual", "longest"))
        table.add_row(name, f"{each['success']:,}", f"{each['failure']:,}", *times)
    return ["", table]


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
        table.add_row(plain(each["address"]), *figures, span(each["mean"]), span(each["longest"]))
    lines = [plain(each["guard"]) for each in unguarded["addresses"]]
    return ["", table, "", Text("To guard them:", "dim"), *lines]


def _state(breaker: Document) -> Text:
    state, trouble = breaker["state"], breaker.get("trouble")
    if state != "closed" and breaker.get("shadow"):  # It refuses nobody, so it is not red.
        return plain(state.replace("_", "-"), "yellow")
    if state != "closed" or trouble is None:
        return plain(state.replace("_", "-"), _STYLES.get(state, ""))
    if trouble == Trouble.KEYS:
        return plain(f"{breaker['family']['tripped']:,} tripped", "yellow")
    return plain("closed here" if trouble == Trouble.OTHER_HOSTS else trouble, "yellow")


def _rank(breaker: Document) -> tuple[int, bool]:
    trouble = breaker.get("trouble")  # A newer server may know more kinds.
    return _WORST_FIRST.index(trouble) if trouble in _WORST_FIRST else 0, not breaker["override"]


def notes_on(breaker: Document) -> list[str]:
    notes = []
    if breaker["override"]:
        left = breaker.get("override_ends_in")
        how_long = "until reset" if left is None else f"for another {span(math.ceil(left))}"
        reason = f" ({breaker['reason']})" if breaker.get("reason") else ""
        notes.append(f"forced {breaker['override']} {how_long}{reason}")
    elif breaker["state"] != "closed":
        wait, error = breaker["retry_after"], breaker["last_error"]
        notes.append(breaker["cause"])
        notes.append(error and f"last error {error}")
        due = "a probe is running" if breaker.get("probing") else "the next call is a probe"
        notes.append(due if wait is None else f"next probe in {span(math.ceil(wait))}")
    notes += _held_back(breaker) + notes_on_settings(breaker)
    if breaker.get("shadow"):
        notes.append(f"shadow mode, would have rejected {breaker['would_reject']:,}")
    if family := breaker.get("family"):
        here = " here" if breaker.get("elsewhere") else ""
        notes.append(f"{family['tripped']:,} key{'s' * (family['tripped'] != 1)} tripped{here}")
    if began := breaker.get("trouble_since"):
        notes.append(f"since {moment(began)}")
    return [note for note in notes if note]


def notes_on_settings(breaker: Document) -> list[str]:
    if not (order := breaker.get("configured")):
        return []
    values = ", ".join(
        f"{name}={as_typed(name, value)}" for name, value in order["settings"].items()
    )
    reason = f" ({order['reason']})" if order.get("reason") else ""
    notes = [f"configured with {values} for another {span(math.ceil(order['ends_in']))}{reason}"]
    if workers := order["workers_in_conflict"]:
        notes.append(f"not obeyed by {workers:,} worker{'s' * (workers != 1)}: {order['conflict']}")
    return notes


def _held_back(breaker: Document) -> list[str]:
    """Notes on trouble that the state of this host's circuit does not show."""
    notes, trouble = [], breaker.get("trouble")
    would = "would be " if breaker.get("shadow") else ""
    if (limit := breaker.get("limit")) is not None:
        trials = "would be limited to trial calls" if would else "only trial calls go"
        calls = f"{would}limited to {limit:,} at a time" if limit else trials
        notes.append(f"{calls}: {breaker['limit_cause']}")
    if ramp := breaker.get("ramp"):
        left = span(math.ceil(ramp["ends_in"]))
        notes.append(f"{would}letting {ramp['share']:.0%} of calls through, and all in {left}")
    if trouble and (oldest := breaker["oldest_call"] or 0) >= 1:
        notes.append(f"{breaker['in_flight']:,} in flight, the oldest for {span(oldest)}")
    if trouble == Trouble.FAILING:
        notes.append(f"{_unanswered(breaker) or 0:.0%} of recent calls failed")
        notes.append(f"last error {breaker['last_error']}")
    hosts = breaker.get("hosts", {})
    if (everywhere := sum(hosts.values())) > 1 and (tripped := everywhere - hosts["closed"]):
        notes.append(f"open on {tripped:,} of {everywhere:,} hosts")
    for each in breaker.get("elsewhere", ()):
        where = ", ".join(each.get("names", ()))
        count = f"{each['hosts']:,} other host{'s' * (each['hosts'] != 1)}"
        notes.append(f"{named(each['trouble'])} on {count}" + (f" ({where})" if where else ""))
    return notes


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
