"""Times tokenloom through its router beside its peers on this CPU, and keeps each row as soon as it is measured."""

import argparse
import contextlib
import functools
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.harness.comparison import EnginePool, Trials
from benchmarks.harness.files import CACHE, count_weights
from benchmarks.harness.interface import Subject
from benchmarks.harness.results import FOLDER, Row, load_rows
from benchmarks.harness.workloads import PromptSource
from benchmarks.suites.peers import report, rows
from benchmarks.suites.peers.checks import Context
from benchmarks.suites.peers.models import MODELS, RANDOM, REAL, folder_of
from benchmarks.suites.peers.texts import real_prompts
from tokenloom.errors import TokenloomError
from tokenloom_worker.ops.cpu.limits import cpu_name, usable_threads

_FIXED_SIZE = ("start", "overhead")  # --scale does not shorten them


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=MODELS, help=f"{', '.join(MODELS)}, a hub name or a folder")
    add("--formats", nargs="+", choices=(*report.FORMATS, "nf4"), default=report.FORMATS)
    add("--workloads", nargs="+", choices=rows.ROWS, default=rows.ROWS)
    add("--peers", nargs="*", choices=rows.PEERS, default=list(rows.PEERS))
    add("--repeats", type=int, default=3, help="0 runs only the trials that choose the peers' settings")
    add("--scale", type=float, default=1, help="shortens prompts and answers; such rows are kept beside the full ones")
    add("--retune", action="store_true", help="run the trials again, and not only those that are new")
    add("--prepare", action="store_true", help="only download, build and convert")
    add("--missing", action="store_true", help="skip the rows that --results has for this machine and scale")
    add("--render", action="store_true", help="only write the kept rows into README.md in --results")
    add("--results", type=Path, default=FOLDER, help="where rows are kept")
    add("--cache", type=Path, default=CACHE, help="where the peers, their weights and the trials' times are kept")
    given = parser.parse_args()
    if not 0 < given.scale <= 1 or given.repeats < 0:
        parser.error("--scale must be above 0 and at most 1, and --repeats at least 0")
    return given


def _has_room(weights: int) -> bool:
    """To load one more engine in float32, with its cache."""
    return psutil.virtual_memory().available >= 4 * weights + (3 << 30)


def _measure(given: argparse.Namespace) -> tuple[list[Row], list[str]]:
    """The rows, and what failed. One failure does not cost the others."""
    threads, measured, failures = usable_threads(), [], []
    machine = f"{threads} cores of {cpu_name()}"
    commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], capture_output=True, text=True).stdout.strip()
    trials = Trials(given.cache / "trials.json", given.retune)
    earlier = load_rows(given.results) if given.missing else []
    kept = {(row.model, row.format, row.workload, row.scale) for row in earlier if row.machine == machine}
    for model, format in itertools.product(given.models, given.formats):
        if not any(report.applies(model, format, workload) for workload in given.workloads):
            continue
        folder = folder_of(model, given.cache)
        subject, weights = (
            Subject(REAL.get(model, str(folder)), folder, format, threads, given.cache, model == RANDOM),
            count_weights(folder),
        )
        vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
        source = PromptSource(vocab_size, functools.cache(functools.partial(real_prompts, folder)))
        with contextlib.closing(EnginePool(functools.partial(_has_room, weights))) as engines:
            context = Context(subject, source, engines, tuple(given.peers), given.repeats, given.scale)
            for workload in given.workloads:
                scale = 1 if workload in _FIXED_SIZE else given.scale
                if (model, format, workload, scale) in kept or not report.applies(model, format, workload):
                    continue
                if given.prepare:
                    rows.setups(context, workload)
                    continue
                print(name := f"{model}, {format}, {workload}", file=sys.stderr, flush=True)
                began = time.monotonic()
                row = Row(model, format, workload, machine, commit, weights, scale=scale)
                try:
                    row = rows.measure(row, context, trials)
                except (RuntimeError, OSError, TokenloomError) as error:
                    failures.append(f"{name} failed: {error}")
                    print(failures[-1], file=sys.stderr)
                    continue
                print(f"  that took {time.monotonic() - began:.0f} s", file=sys.stderr)
                if row.entries:
                    measured.append(row)
                    row.save(given.results)
    return measured, failures


def main() -> None:
    given = _parse()
    if given.render:
        return report.write_page(load_rows(given.results), given.results)
    measured, failures = _measure(given)
    print(report.tables(measured))
    sys.exit("\n".join(failures) or 0)
