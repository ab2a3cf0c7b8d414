"""Times each kind of layer through the router beside llama.cpp, and keeps each row as soon as it is measured."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.engines import llama_cpp_peer, ours
from benchmarks.engines.llama_cpp_build import WithoutTokenizer
from benchmarks.harness.comparison import EnginePool
from benchmarks.harness.files import CACHE, count_weights, run
from benchmarks.harness.interface import OURS, Setup, Subject
from benchmarks.harness.results import FOLDER, Row, load_rows
from benchmarks.harness.workloads import PromptSource
from benchmarks.suites.kinds import report
from benchmarks.suites.kinds.models import MODELS
from benchmarks.suites.kinds.rows import PEER_KINDS, WORKLOADS, measure
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.errors import TokenloomError
from tokenloom_worker.ops.cpu.limits import cpu_name, usable_threads

_FLAGS = ("--speculate=off", "--no-weight-cache", f"--tokenizer={DEFAULT_MODEL}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--kinds", nargs="+", choices=MODELS, default=list(MODELS))
    add("--formats", nargs="+", choices=PEER_KINDS, default=list(PEER_KINDS))
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add(
        "--repeats",
        type=int,
        default=1,
        help="runs of the peer's best settings; tokenloom runs before each of its runs",
    )
    add("--prepare", action="store_true", help="only build llama.cpp and convert for it")
    add("--render", action="store_true", help="only write the kept rows into README.md in --results")
    add("--results", type=Path, default=FOLDER / "kinds", help="where rows are kept")
    add("--cache", type=Path, default=CACHE, help="where llama.cpp and its weights are kept")
    given = parser.parse_args()
    if given.repeats < 1:
        parser.error("--repeats must be at least 1")
    return given


def _rows(kind: str, folder: Path, given: argparse.Namespace) -> Iterator[Row]:
    threads, weights = usable_threads(), count_weights(folder)
    machine, commit = f"{threads} cores of {cpu_name()}", run("git", "rev-parse", "--short", "HEAD").strip()
    source = PromptSource(json.loads((folder / "config.json").read_text())["vocab_size"])
    build = WithoutTokenizer(folder, threads, given.cache)
    for format in given.formats:
        flags = [*Subject(kind, folder, format, threads, given.cache).flags, *_FLAGS]
        own = Setup(OURS, "", " ".join(flags), partial(ours.start, str(folder), flags))
        with contextlib.closing(EnginePool()) as engines:
            for name in given.workloads:
                workload = WORKLOADS[name]
                peers = llama_cpp_peer.setups_of(build, PEER_KINDS[format], threads, workload.full.demands)
                if not given.prepare:
                    entries = measure(workload, source, engines, own, peers, given.repeats)
                    yield Row(kind, format, name, machine, commit, weights, entries)


def main() -> None:
    given, measured, failures, began = _parse(), [], [], time.monotonic()
    if given.render:
        return report.write_page(load_rows(given.results), given.results)
    for kind in given.kinds:
        # A checkpoint takes seconds to write and gigabytes to keep, so only what is converted from it stays.
        with tempfile.TemporaryDirectory() as scratch:
            MODELS[kind].write(folder := Path(scratch, MODELS[kind].name))
            try:
                for row in _rows(kind, folder, given):
                    row.save(given.results)
                    measured.append(row)
                    rates = ", ".join(f"{engine} {entry.figures}" for engine, entry in row.entries.items())
                    name = f"{kind}, {row.format}, {row.workload}"
                    print(f"after {time.monotonic() - began:.0f} s, {name}: {rates}", file=sys.stderr, flush=True)
            except (RuntimeError, OSError, TokenloomError) as error:  # one failure does not cost the other kinds
                failures.append(f"{kind} failed: {error}")
    print(report.tables(measured))
    sys.exit("\n".join(failures) or 0)
