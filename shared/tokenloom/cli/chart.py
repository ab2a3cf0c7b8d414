"""Draws labelled points, joined by dots, in plain characters."""

import itertools
import math
from collections.abc import Sequence

_ROWS_PER_STEP = 3


def chart(points: Sequence[tuple[float, float, str]], x_name: str, y_name: str, width: int) -> str:
    """Both axes start at zero. A point is an `o`, with its label beside it where there is room."""
    xs, ys = _ticks(max(x for x, _, _ in points)), _ticks(max(y for _, y, _ in points))
    margin, longest = max(len(_shown(y)) for y in ys), max(len(label) for *_, label in points)
    step = max(4, (width - margin - longest - 6) // (len(xs) - 1))
    right, top = step * (len(xs) - 1), _ROWS_PER_STEP * (len(ys) - 1)
    grid = [[" "] * (right + longest + 3) for _ in range(top + 1)]
    cells = [(round(x / xs[-1] * right), round(y / ys[-1] * top)) for x, y, _ in points]

    for (x0, y0), (x1, y1) in itertools.pairwise(cells):
        dots = max(abs(x1 - x0) // 2, abs(y1 - y0))
        for dot in range(1, dots):
            grid[round(y0 + (y1 - y0) * dot / dots)][round(x0 + (x1 - x0) * dot / dots)] = "."
    for x, y in cells:
        grid[y][x] = "o"
    for (x, y), (*_, label) in zip(cells, points, strict=True):
        for start, text in ((x + 1, f" {label} "), (x - len(label) - 2, f" {label} ")):
            if start >= 0 and set(grid[y][start : start + len(text)]) <= {" ", "."}:
                grid[y][start : start + len(text)] = text
                break

    lines = [y_name]
    for row in range(top, -1, -1):
        tick, between = divmod(row, _ROWS_PER_STEP)
        lines.append(f"{'' if between else _shown(ys[tick]):>{margin}} {'|' if between else '+'}{''.join(grid[row])}")
    lines.append(" " * (margin + 2) + ("+" + "-" * (step - 1)) * (len(xs) - 1) + "+")
    lines.append(" " * (margin + 2) + "".join(_shown(x).ljust(step) for x in xs))
    lines.append(x_name.rjust(margin + 3 + right))
    return "\n".join(line.rstrip() for line in lines)


def _ticks(highest: float) -> list[float]:
    """At most six round steps, from zero to `highest` or just past it."""
    power = 10.0 ** math.floor(math.log10(highest / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _shown(value: float) -> str:
    return f"{value:.10g}"
