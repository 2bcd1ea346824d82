"""Showing incidents in a terminal."""

from datetime import datetime

from rich.console import Group, RenderableType
from rich.text import Text

from .._breaker.reporting.status import Document
from ._words import breakers_in, moment, named, plain, span


def incident_list(document: Document, most: int | None = None) -> RenderableType:
    """The incidents of all the breakers, latest first. With `most`, a line each for that many."""
    breakers = breakers_in(document)
    if not breakers:
        return Text("No breaker is registered.")
    if "incidents_since" not in document:
        return Text("This server's Recloser keeps no record of incidents.", "dim")
    found = [(name, each) for name, breaker in breakers.items() for each in breaker["incidents"]]
    found.sort(key=lambda pair: pair[1]["began"], reverse=True)
    since = moment(document["incidents_since"])
    if not document["store"]["healthy"]:
        lines = [Text("Incidents. The store cannot be used, so some may be missing.", "yellow")]
    elif found:
        lines = [Text(f"Incidents. The record is complete since {since}.", "dim")]
    else:
        return Text(f"No incidents since {since}, which is as far back as the record goes.", "dim")
    for name, incident in found[:most]:
        began = moment(incident["began"])
        story = _story(incident, has_trouble=bool(breakers[name]["trouble"]))
        lines.append(Text.assemble(began, "  ", plain(name, "bold"), "  ", plain(story)))
        if most is None:
            lines += [plain(f"    {detail}", "dim") for detail in _details(incident)]
    if most is not None and len(found) > most:
        lines.append(Text(f"And {len(found) - most:,} more: see `recloser incidents`.", "dim"))
    return Group(*lines)


def _story(incident: Document, *, has_trouble: bool) -> str:
    length = "still going on" if has_trouble else "recovering"
    if incident["ended"]:
        began, ended = (datetime.fromisoformat(incident[end]) for end in ("began", "ended"))
        length = f"lasted {span((ended - began).total_seconds())}"
    parts = [
        ", ".join(map(named, incident["troubles"])),
        length,
        f"{incident['failed']:,} failed, {incident['refused']:,} refused",
        incident["last_error"] and f"last error {incident['last_error']}",
    ]
    return "; ".join(filter(None, parts))


def _details(incident: Document) -> list[str]:
    """What the token shows."""
    lists = [part for part in ("hosts", "operations", "keys") if incident.get(part)]
    details = [f"{part}: {', '.join(incident[part])}" for part in lists]
    for order in incident.get("orders", ()):
        reason = f" ({order['reason']})" if order["reason"] else ""
        details.append(f"{moment(order['at'])}: {order['action']}{reason}")
    return details
