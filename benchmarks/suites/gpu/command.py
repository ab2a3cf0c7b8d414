"""Checks and times a GPU in three stages of at most 8 minutes, on random weights and without a network."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from benchmarks.suites.gpu import carried
from benchmarks.suites.gpu.run import Run
from benchmarks.suites.gpu.stages import STAGE_SECONDS, STAGES, run_stage

_LIBRARIES = ("torch", "triton", "transformers", "huggingface-hub", "numpy")


def _parse() -> argparse.Namespace:
    listed = (f"{stage}: {', '.join(part.name for part in parts)}." for stage, parts in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="scripts/gpu", description=__doc__, epilog=f"The parts of stage {' '.join(listed)}"
    )
    add = parser.add_argument
    add("stage", nargs="?", type=int, choices=STAGES, help="unset: all three")
    add("--out", type=Path, default=carried.FOLDER / "results", metavar="DIR", help="results are added to its files")
    add("--only", nargs="+", metavar="PART", help="run only these, which then share the stage's time")
    add("--rehearse", action="store_true", help="run on the CPU, at toy sizes")
    add("--wheels", type=Path, metavar="DIR", help="use the libraries that `scripts/gpu wheels` has put there")
    add("--triton-cache", type=Path, metavar="FILE", help=f"start from an earlier stage's {carried.TRITON_ARCHIVE}")
    given = parser.parse_args()
    given.stages = [given.stage] if given.stage else list(STAGES)
    known = dict.fromkeys(part.name for stage in given.stages for part in STAGES[stage])
    if unknown := [name for name in given.only or () if name not in known]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(known)}")
    return given


def _gather_wheels() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu wheels", description=carried.gather_wheels.__doc__)
    parser.add_argument("--out", type=Path, default=carried.FOLDER / "wheels", metavar="DIR")
    parser.add_argument("--python", default="3.12", help="the version on that machine; default: %(default)s")
    parser.add_argument("--machine", default="x86_64", help="its processor; default: %(default)s")
    given = parser.parse_args(sys.argv[2:])
    carried.gather_wheels(given.out, given.python, given.machine)


def _attempt(run: Run, what: str, action: Callable[[], None]) -> bool:
    """Most parts can do without what is carried, so a failure here stops none."""
    try:
        action()
    except (OSError, EOFError, subprocess.CalledProcessError, tarfile.TarError) as error:
        print(f"{what} cannot be used: {error}", flush=True)
        run.record(what, status="failed", error=str(error)[:300])
        return False
    return True


def _prepare(run: Run, given: argparse.Namespace) -> bool:
    os.environ.setdefault("TRITON_CACHE_DIR", str(run.sized(carried.FOLDER, run.scratch) / "triton"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    passed = True
    if given.wheels:
        passed &= _attempt(run, "--wheels", lambda: carried.use_wheels(given.wheels, run.scratch / "site"))
    if given.triton_cache:
        passed &= _attempt(run, "--triton-cache", lambda: carried.unpack_triton_cache(given.triton_cache))
    versions = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    run.record("versions", python=platform.python_version(), **{name: versions.get(name) for name in _LIBRARIES})
    importlib.import_module("torch")  # once for all parts
    if run.rehearsal:
        importlib.import_module("benchmarks.suites.gpu.rehearsal").shrink()
    return passed


def main() -> None:
    if sys.argv[1:2] == ["wheels"]:
        return _gather_wheels()
    began, given = time.monotonic(), _parse()
    given.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folders = given.out.resolve(), Path(scratch)
        passed = _prepare(Run(*folders, given.rehearse, given.stages[0], "prepare"), given)
        for stage in given.stages:
            if parts := [part for part in STAGES[stage] if not given.only or part.name in given.only]:
                passed &= run_stage(Run(*folders, given.rehearse, stage), parts, began + STAGE_SECONDS)
            began = time.monotonic()
    sys.exit(not passed)
