"""Turns the rows of the layer kinds into a table, and writes that beside the kept rows."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness.interface import OURS
from benchmarks.harness.results import Row, table
from benchmarks.suites.kinds.models import MODELS
from benchmarks.suites.kinds.rows import PEER, PEER_KINDS, WORKLOADS

_OPENING = """# Each kind of layer beside llama.cpp

`python -m benchmarks kinds --render` writes this page from the rows in the folders beside it.
[Benchmarks](../../../docs/reference/benchmarks.md#layer-kinds) has the method. A cell holds tokenloom's tokens/s,
llama.cpp's, and their ratio, which is bold where llama.cpp is faster. `prefill` counts prompt tokens."""


def tables(rows: Sequence[Row]) -> str:
    """One for each machine."""
    header = "|".join(["kind", "shape", "weights", *(f"{name}:" for name in WORKLOADS)])
    return "\n\n".join(
        f"## On {machine}\n\n{table(header, _lines([row for row in rows if row.machine == machine]))}"
        for machine in sorted({row.machine for row in rows})
    )


def write_page(rows: Sequence[Row], folder: Path) -> None:
    shapes = {name: workload.full for name, workload in WORKLOADS.items()}
    sizes = ((f"`{name}`", str(it.requests), f"{it.prompt} / {it.answer}") for name, it in shapes.items())
    parts = [_OPENING, table("workload|requests at once:|tokens in / out:", sizes), tables(rows) or "No rows are kept."]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_text("\n\n".join(parts) + "\n")


def _lines(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    for kind, format in itertools.product(MODELS, PEER_KINDS):
        if own := {row.workload: row for row in rows if (row.model, row.format) == (kind, format)}:
            shape = f"{MODELS[kind].shape}: {next(iter(own.values())).weights / 1e9:.2f}B"
            yield f"`{kind}`", shape, format, *(_cell(own[name]) if name in own else "not run" for name in WORKLOADS)


def _cell(row: Row) -> str:
    [figure] = WORKLOADS[row.workload].judged
    own, theirs = (row.entries[engine].median(figure) for engine in (OURS, PEER))
    ratio = f"{own / theirs:.2f}x"
    return f"{own:.1f} / {theirs:.1f} = {ratio if own >= theirs else f'**{ratio}**'}"
