"""Turns the rows of the layer kinds into a table, and writes that into the docs."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness.files import ROOT
from benchmarks.harness.interface import OURS
from benchmarks.harness.results import Row, table
from benchmarks.suites.kinds.models import MODELS
from benchmarks.suites.kinds.rows import PEER, PEER_KINDS, WORKLOADS

PAGE = ROOT / "docs/reference/benchmarks.md"
_BEGIN, _END = "<!-- `python -m benchmarks kinds --render` writes from here -->", "<!-- to here, for the kinds -->"


def tables(rows: Sequence[Row]) -> str:
    """One for each machine."""
    header = "|".join(["kind", "shape", "weights", *(f"{name}:" for name in WORKLOADS)])
    return "\n\n".join(
        f"On {machine}:\n\n{table(header, _lines([row for row in rows if row.machine == machine]))}"
        for machine in sorted({row.machine for row in rows})
    )


def write_page(rows: Sequence[Row], page: Path = PAGE) -> None:
    if not rows:
        raise SystemExit("there are no rows to render; run `python -m benchmarks kinds` first")
    text = page.read_text()
    page.write_text("\n\n".join([text[: text.index(_BEGIN)] + _BEGIN, tables(rows), text[text.index(_END) :]]))


def _lines(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    for kind, format in itertools.product(MODELS, PEER_KINDS):
        if own := {row.workload: row for row in rows if (row.model, row.format) == (kind, format)}:
            shape = f"{MODELS[kind].shape}: {next(iter(own.values())).weights / 1e9:.2f}B"
            yield f"`{kind}`", shape, format, *(_cell(own[name]) if name in own else "not run" for name in WORKLOADS)


def _cell(row: Row) -> str:
    [figure] = WORKLOADS[row.workload].judged
    own, theirs = (row.entries[engine].median(figure) for engine in (OURS, PEER))
    ratio = f"{own / theirs:.2f}x"
    return f"{own:.1f} / {theirs:.1f} = {ratio if own >= theirs else f'**{ratio}, missed**'}"
