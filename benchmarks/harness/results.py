"""Results as they are kept: a folder for each machine, with a JSON file for each row, which its next run replaces."""

import json
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.harness.interface import OURS

FOLDER = Path(__file__).parents[1] / "results"


@dataclass
class Entry:
    """One engine's part of a row."""

    version: str = ""
    settings: str = ""
    weight_bytes: float = 0
    figures: dict[str, list[float]] = field(default_factory=dict)  # by name, one for each repeat

    def add(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self.figures.setdefault(name, []).append(float(f"{value:.5g}"))

    def median(self, name: str) -> float:
        return statistics.median(self.figures[name])


@dataclass
class Row:
    """All of it comes from one run."""

    model: str
    format: str
    workload: str
    machine: str
    commit: str
    weights: int  # how many the model has
    entries: dict[str, Entry] = field(default_factory=dict)  # by engine
    left_out: dict[str, str] = field(default_factory=dict)  # by engine, why
    ceilings: dict[str, float] = field(default_factory=dict)
    scale: float = 1  # of the workload's prompts and answers

    def save(self, folder: Path) -> None:
        """A shortened row has a file of its own, so that it never replaces one of full size."""
        title = f"{self.model}-{self.format}-{self.workload}" + f"-scale-{self.scale:g}" * (self.scale != 1)
        file = folder / file_name(self.machine) / f"{file_name(title)}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(self), indent=1) + "\n")


def file_name(title: str) -> str:
    return "-".join(re.findall(r"[\w.]+", title.replace("(R)", "")))


def table(header: str, lines: Iterable[Sequence[str]]) -> str:
    """In Markdown. A colon after a heading aligns its column to the right. A table without lines is left out."""
    names, body = header.split("|"), [f"| {' | '.join(cells)} |" for cells in lines]
    rule = "|".join("--:" if name.endswith(":") else "---" for name in names)
    return "\n".join([f"| {' | '.join(name.rstrip(':') for name in names)} |", f"|{rule}|", *body]) if body else ""


SPEED_HEADER = f"workload|engine|tokens/s:|range:|{OURS} is:|best settings"


def speed_lines(workload: str, figure: str, entries: Mapping[str, Entry]) -> Iterator[Sequence[str]]:
    """For a table with `SPEED_HEADER`."""
    for engine, entry in entries.items():
        median, rates = entry.median(figure), entry.figures[figure]
        lead = "" if engine == OURS else f"{entries[OURS].median(figure) / median:.2f}x"
        yield workload, engine, f"{median:.1f}", f"{min(rates):.1f} to {max(rates):.1f}", lead, entry.settings


def load_rows(folder: Path) -> list[Row]:
    saved = (json.loads(file.read_text()) for file in sorted(folder.glob("*/*.json")))
    return [Row(**each | {"entries": {name: Entry(**it) for name, it in each["entries"].items()}}) for each in saved]
