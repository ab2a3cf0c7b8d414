"""Remembers that the kernels passed their check, which takes a CPU longer than the rest of a warm start."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import torch

from tokenloom_worker.ops.cpu import _native
from tokenloom_worker.ops.cpu.limits import cpu_name


def unless_passed(folder: Path | None, facts: object, check: Callable[[], list[str]]) -> list[str]:
    """The ops that fail `check`. A pass holds for the same `facts`, code and kind of CPU; a failure is never kept."""
    if folder is None:
        return check()
    identity = repr((facts, _code_digest(), torch.__version__, cpu_name(), _native.instruction_sets()))
    record = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.passed"
    with contextlib.suppress(OSError):
        if record.exists():
            return []
    if not (failing := check()):
        with contextlib.suppress(OSError):  # the next start checks again
            folder.mkdir(parents=True, exist_ok=True)
            record.touch()
    return failing


@functools.cache
def _code_digest() -> str:
    files = [Path(_native.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()  # images give all files one time
