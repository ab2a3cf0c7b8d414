"""Draws tokenloom's lead over the fastest peer as bars."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_GOOD, _SHORT, _BEHIND = "#2a7f62", "#7a93ad", "#c4513d"


def draw(bars: Sequence[tuple[str, float, float | None, str]], file: Path) -> None:
    """A bar is a label, a ratio, its target and the peer's name."""
    figure = Figure(figsize=(9, 0.9 + 0.22 * len(bars)), layout="constrained")
    axes, (labels, ratios, targets, peers), rows = figure.subplots(), zip(*bars, strict=True), range(len(bars))
    colours = [_BEHIND if ratio < 1 else _SHORT if ratio < (target or 1) else _GOOD for _, ratio, target, _ in bars]
    axes.barh(rows, ratios, 0.7, color=colours, tick_label=labels)
    axes.plot([target or float("nan") for target in targets], rows, "k|", markersize=12, markeredgewidth=2)
    axes.axvline(1, color="#333", linestyle="--", linewidth=1)
    axes.secondary_yaxis("right").set_yticks(rows, map("{:.2f}x {}".format, ratios, peers))
    axes.set(title="tokenloom over the fastest peer. A tick marks the target.", ylim=(len(bars) - 0.4, -0.6))
    # Text stays text, and the same bars give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenloom"}):
        figure.savefig(file, metadata={"Date": None})
