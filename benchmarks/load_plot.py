"""Every request of the load test as a dot: a row for each contender, a column for each server."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from examples.outage import Outage, is_served, is_whole
from examples.stage import HOME
from harness.traffic import Visit

STYLES = {
    "home page": ("#0072b2", "."),
    "product page": ("#009e73", "s"),
    "product page without recommendations": ("#e69f00", "^"),
    "not served": ("#b2182b", "x"),
}


def kind_of(visit: Visit) -> str:
    home, whole, degraded, unserved = STYLES
    if not is_served(visit):
        return unserved
    return home if visit.stream.path == HOME else whole if is_whole(visit) else degraded


def draw(axes: Axes, outage: Outage) -> None:
    axes.axvspan(0, outage.mended - outage.broken, color="0.92", label="the outage")
    for kind, (colour, marker) in STYLES.items():
        visits = [visit for visit in outage.visits if kind_of(visit) == kind]
        sent = [visit.due - outage.broken for visit in visits]
        took = [visit.seconds for visit in visits]
        axes.scatter(sent, took, s=12, color=colour, marker=marker, linewidths=0.6, label=kind)
    axes.set_yscale("log")
    axes.set_ylim(0.0005, 6)
    axes.set_yticks([0.001, 0.01, 0.1, 1], ["1 ms", "10 ms", "100 ms", "1 s"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def plot(outages: dict[str, dict[str, Outage]], path: Path) -> None:
    rows = max(map(len, outages.values()))
    figure = Figure(figsize=(11, 2 * rows + 0.8), layout="constrained")
    grid = figure.subplots(rows, len(outages), sharex=True, sharey=True, squeeze=False)
    for column, (server, runs) in zip(grid.T, outages.items(), strict=True):
        for axes, (contender, outage) in zip(column, runs.items(), strict=True):
            draw(axes, outage)
            calls = f"{outage.calls_while_broken} sick calls"
            axes.set_title(f"{server}: {contender} ({calls})", loc="left", fontsize=10)
    figure.supxlabel("When the request was sent, in seconds since the service broke", fontsize=10)
    figure.supylabel("Time to answer", fontsize=10)
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside upper center", ncols=5, markerscale=2, frameon=False
    )
    figure.savefig(path, dpi=100)
