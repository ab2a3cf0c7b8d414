"""Turns rows into Markdown, and writes that and the charts beside the kept rows."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness.interface import GGUF_FORMATS, OURS
from benchmarks.harness.results import Entry, Row, file_name, table
from benchmarks.harness.workloads import WORKLOADS
from benchmarks.suites.peers import chart
from benchmarks.suites.peers.figures import Ratio, duration, findings, ratios
from benchmarks.suites.peers.models import MODELS, RANDOM
from benchmarks.suites.peers.rows import ROWS

_PLAIN = ("solo", "batch", "prefill")
FORMATS = ("16-bit", "int8", "int4", *GGUF_FORMATS)
_OPENING = """# tokenloom beside other engines

`scripts/benchmark --render` writes this page from the rows in the folders beside it.
[Benchmarks](../../docs/reference/benchmarks.md) has the method and the limits. [Layer kinds](kinds/README.md) and
[quality](quality.md) have pages of their own. A row with a scale ran with its prompts
and answers shortened by that factor."""


def applies(model: str, format: str, workload: str) -> bool:
    if format in GGUF_FORMATS:
        return model not in (RANDOM, "360M") and workload in _PLAIN
    if model == RANDOM:  # no peer's server runs it, since it has no tokenizer
        return format != "nf4" and workload in (*_PLAIN, "long")
    return workload == "solo" or format != "nf4"


def tables(rows: Sequence[Row]) -> str:
    rows = sorted(rows, key=_order)
    compared = [ratio for row in rows for ratio in ratios(row)]
    sections = {
        "Against the fastest peer": table(
            "model|weights|workload|tokens in / out:|tokenloom:|fastest peer|its tokens/s:|ratio:|of the ceiling:"
            "|commit",
            map(_ratio_cells, compared),
        ),
        "Where tokenloom loses": _losses(rows),
        "Latency, speculation and overhead": table(
            "model|weights|what|measured",
            ((row.model, row.format, what + _scale(row), measured) for row in rows for what, measured in findings(row)),
        ),
        "Size and quality": table(
            "model|weights|engine|bytes a weight:|perplexity against float32:|KL:",
            (
                (row.model, row.format + _scale(row), engine, _width(row, entry), *_quality(entry))
                for row in rows
                if row.workload == "quality"
                for engine, entry in row.entries.items()
            ),
        ),
        "Ceilings": table("model|weights|read GB/s:|G operations/s:", _ceilings(rows)),
        "Every engine": table(
            "row|engine|figures, with range and repeats|bytes a weight:|best settings",
            (cells for row in rows if row.workload in WORKLOADS for cells in _details(row)),
        ),
    }
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items() if body)


def write_page(rows: Sequence[Row], folder: Path) -> None:
    """Quality rows are left out, since the docs publish those figures from `python -m benchmarks quality` alone."""
    if not (rows := sorted((row for row in rows if row.workload != "quality"), key=_order)):
        raise SystemExit("there are no rows to render; run scripts/benchmark first")
    machines = (machine for machine, _ in Counter(row.machine for row in rows).most_common())
    parts = [_section([row for row in rows if row.machine == each], folder) for each in machines]
    (folder / "README.md").write_text("\n\n".join([_OPENING, *parts]) + "\n")


def _section(rows: Sequence[Row], folder: Path) -> str:
    """One machine's rows. Their chart is written into the folder."""
    machine = rows[0].machine
    parts, picture = [f"## On {machine}"], f"{file_name(machine)}.svg"
    if versions := {name: entry.version for row in rows for name, entry in row.entries.items() if entry.version}:
        parts.append(f"The peers are {', '.join(f'{name} {version}' for name, version in sorted(versions.items()))}.")
    if bars := [
        (f"{ratio.row.model}, {ratio.row.format}, {_workload(ratio)}", ratio.lead, ratio.peer)
        for row in rows
        for ratio in ratios(row)
        if ratio.lead and ratio.peer
    ]:
        chart.draw(bars, folder / picture)
        parts.append(f"![tokenloom's speed over the fastest peer's, for each row]({picture})")
    parts.append(tables(rows))
    if missing := table("model|weights|rows", _missing(rows)):
        parts.append(f"### Not measured\n\n{missing}")
    return "\n\n".join(parts)


def _order(row: Row) -> list[float]:
    places = ((MODELS, row.model), (FORMATS, row.format), (ROWS, row.workload))
    return [*(known.index(name) if name in known else len(known) for known, name in places), -row.scale]


def _scale(row: Row) -> str:
    return f", scale {row.scale:g}" * (row.scale != 1)


def _name(row: Row) -> str:
    return f"{row.model}, {row.format}, {row.workload}{_scale(row)}"


def _workload(ratio: Ratio) -> str:
    name = ratio.row.workload
    detail = f", {ratio.figure.split()[0]}" if len(WORKLOADS[name].judged) > 1 else ", ngram" * (ratio.engine != OURS)
    return name + detail + _scale(ratio.row)


def _size(row: Row) -> str:
    shape = WORKLOADS[row.workload].full.scaled(row.scale)
    prompt = f"{shape.prefix + shape.prompt:,}" if shape.prompt else "text"
    return f"{'medians ' * shape.varied}{prompt} / {shape.answer}"


def _ratio_cells(ratio: Ratio) -> Sequence[str]:
    row, peer = ratio.row, ratio.peer
    own, theirs = (f"{row.entries[name].median(ratio.figure):,.1f}" if name else "" for name in (ratio.engine, peer))
    lead, share = f"{ratio.lead:.2f}x" if ratio.lead else "", f"{ratio.of_ceiling:.0%}" if ratio.of_ceiling else ""
    cells = _workload(ratio), _size(row), own, peer or "none run", theirs, lead, share, f"`{row.commit}`"
    return row.model, row.format, *cells


def _losses(rows: Sequence[Row]) -> str:
    """Every figure that a peer has too, times included."""
    lines, compared = [], False
    for row in (row for row in rows if ratios(row) or row.workload == "quality"):
        own = row.entries[ratios(row)[0].engine if ratios(row) else OURS]
        for figure in (figure for figure in own.figures if figure not in ("cold first token", "perplexity change")):
            sign = 1 if figure.endswith(("/s", "rate")) else -1
            peers = {name: it for name, it in row.entries.items() if not name.startswith(OURS) and figure in it.figures}
            compared |= bool(peers)
            best = max(peers, key=lambda name: sign * peers[name].median(figure), default=None)
            if best and sign * peers[best].median(figure) > sign * own.median(figure):
                ours, theirs = (_value(figure, entry.median(figure)) for entry in (own, peers[best]))
                if ours != theirs:
                    lines.append((_name(row), figure, best, ours, theirs))
    return table("row|figure|to|tokenloom:|the peer:", lines) or "In none of the measured rows." * compared


def _value(figure: str, value: float) -> str:
    if figure == "KL":
        return f"{value:z.4f}"
    return f"{value:,.1f}" if figure.endswith("/s") else f"{value:.1%}" if figure.endswith("rate") else duration(value)


def _width(row: Row, entry: Entry) -> str:
    return f"{entry.weight_bytes / row.weights:.3f}"


def _quality(entry: Entry) -> tuple[str, str]:
    return f"{entry.median('perplexity change'):+z.2%}", _value("KL", entry.median("KL"))


def _ceilings(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    for names, group in itertools.groupby((row for row in rows if row.ceilings), lambda row: (row.model, row.format)):
        rates = zip(*((row.ceilings["bandwidth"], row.ceilings["arithmetic"]) for row in group), strict=True)
        spans = (dict.fromkeys(f"{rate / 1e9:,.0f}" for rate in (min(each), max(each))) for each in rates)
        yield *names, *(" to ".join(span) for span in spans)


def _details(row: Row) -> Iterator[Sequence[str]]:
    name = _name(row)
    for engine, entry in row.entries.items():
        figures = []
        for figure, values in entry.figures.items():
            if not figure.endswith("growth"):
                spread = f"{min(values):,.1f} to {max(values):,.1f}, {len(values)}" if len(values) > 1 else "once"
                median = _value(figure, entry.median(figure))
                figures.append(f"{median} {figure} ({spread})" if figure.endswith("/s") else f"{figure} {median}")
        yield name, engine, "; ".join(figures), _width(row, entry), entry.settings
        name = ""
    for reason in dict.fromkeys(row.left_out.values()):
        engines = ", ".join(engine for engine in row.left_out if row.left_out[engine] == reason)
        yield "", engines, reason.replace("|", " "), "", ""


def _missing(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    have = {(row.model, row.format, row.workload) for row in rows}
    for model, format in itertools.product(MODELS, FORMATS):
        wanted = [name for name in ROWS if name != "quality" and applies(model, format, name)]
        if absent := [name for name in wanted if (model, format, name) not in have]:
            yield model, format, "all" if absent == wanted else ", ".join(absent)
