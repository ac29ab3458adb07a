"""The chart of the breadth benchmark."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

COLUMNS = 4


def draw(outcomes: Sequence, path: str) -> None:
    """A panel for each interface, and a dot for each case."""
    interfaces = list(dict.fromkeys(outcome.interface for outcome in outcomes))
    rows = math.ceil(len(interfaces) / COLUMNS)
    figure = Figure(figsize=(10, 2.1 * rows + 0.6), layout="constrained")
    panels = figure.subplots(rows, COLUMNS, sharex=True, sharey=True, squeeze=False).ravel()
    for interface, panel in zip(interfaces, panels, strict=False):
        own = [outcome for outcome in outcomes if outcome.interface == interface]
        peers, ratios = [one.peer * 1e3 for one in own], [one.ratio for one in own]
        panel.scatter(peers, ratios, s=9, color="#2b6cb0", alpha=0.6, linewidths=0)
        panel.axhline(1, color="#c05621", linewidth=1.2)
        panel.set(title=interface, xscale="log", yscale="log")
        panel.set_xticks([0.01, 1, 100], ["10 µs", "1 ms", "0.1 s"])
        panel.set_yticks(ticks := [0.3, 1, 3, 10, 30], [f"{tick:g}x" for tick in ticks])
        panel.tick_params(labelbottom=True)
        for axis in panel.xaxis, panel.yaxis:
            axis.set_minor_locator(NullLocator())
        panel.spines[["top", "right"]].set_visible(False)
    for unused in panels[len(interfaces) :]:
        unused.remove()
    figure.suptitle("crossent's speed over the line that it replaces, one dot a call")
    figure.supxlabel("time of that line", fontsize="medium")
    figure.savefig(path, dpi=110)
