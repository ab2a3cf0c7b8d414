"""Draws tokenloom's lead over the fastest peer as bars."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_AHEAD, _BEHIND = "#2a7f62", "#c4513d"


def draw(bars: Sequence[tuple[str, float, str]], file: Path) -> None:
    """A bar is a label, a ratio and the peer's name."""
    figure = Figure(figsize=(9, 0.9 + 0.22 * len(bars)), layout="constrained")
    axes, (labels, ratios, peers), rows = figure.subplots(), zip(*bars, strict=True), range(len(bars))
    axes.barh(rows, ratios, 0.7, color=[_BEHIND if ratio < 1 else _AHEAD for ratio in ratios], tick_label=labels)
    axes.axvline(1, color="#333", linestyle="--", linewidth=1)
    axes.secondary_yaxis("right").set_yticks(rows, map("{:.2f}x {}".format, ratios, peers))
    axes.set(title="tokenloom's speed over the fastest peer's", ylim=(len(bars) - 0.4, -0.6))
    # Text stays text, and the same bars give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenloom"}):
        figure.savefig(file, metadata={"Date": None})
