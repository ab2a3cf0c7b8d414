"""The parts of each stage, the most valuable first, and the loop that runs them."""

import importlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.suites.gpu.isolation import GRACE, run_limited
from benchmarks.suites.gpu.run import Run

STAGE_SECONDS = 480
_SHOWN = 12  # results of a part, and lines of a failed part's log; the files have all


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float  # with whatever earlier parts have left of theirs
    function: str  # it takes a `Run`, and only the part's own process imports it


_KEEP = Part("triton-cache", 20, ".carried:pack_triton_cache")
STAGES = {
    1: (
        Part("compile", 60, ".kernels:check_dense"),
        Part("llama", 110, ".engines:llama"),
        Part("kernels", 90, ".kernels:check_all"),
        Part("doctor", 90, ".kernels:run_doctor"),
        Part("tests", 90, ".kernels:run_tests"),
        _KEEP,
    ),
    2: (
        Part("compile", 25, ".kernels:check_dense"),
        Part("races", 70, ".races:repeat_matmuls"),
        Part("defaults", 100, ".engines:defaults"),
        Part("no-invariance", 65, ".engines:without_invariance"),
        Part("serve", 110, ".serving:steady_arrivals"),
        Part("kinds", 85, ".kinds:time_kinds"),
        _KEEP,
    ),
    3: (
        Part("compile", 30, ".kernels:check_quantized"),
        Part("fp8", 105, ".serving:fp8"),
        Part("int4", 75, ".engines:int4"),
        Part("experts", 75, ".engines:experts"),
        Part("tiles", 125, ".tiles:sweep"),
        Part("profile", 45, ".engines:profile"),
        _KEEP,
    ),
}


def run_stage(run: Run, parts: Sequence[Part], deadline: float) -> bool:
    """Whether every part passed. `deadline` is `time.monotonic`'s."""
    endings = {}
    for index, part in enumerate(parts):
        own, began, first = replace(run, part=part.name), time.monotonic(), len(run.recorded())
        print(f"\n== stage {run.stage}, {part.name}", flush=True)
        with run.log.open("a") as log:
            print(f"\n== stage {run.stage}, {part.name}", file=log)
        seconds = deadline - began - GRACE - sum(later.seconds for later in parts[index + 1 :])
        ending = run_limited(partial(_run_part, part, own), seconds, run.log)
        own.record("ended", status=ending, seconds=round(time.monotonic() - began, 1))
        endings[part.name] = ending
        for result in run.recorded()[first:][-_SHOWN:]:
            figures = (f"{name} {value}" for name, value in result.items() if name not in ("stage", "part", "what"))
            print(f"{result['what']}: {', '.join(figures)}", flush=True)
        if ending != "ok":
            lines = run.log.read_text(errors="replace").rpartition("\n== stage ")[2].splitlines()[1:]
            print(*(f"  | {line[:200]}" for line in lines[-_SHOWN:]), sep="\n", flush=True)
    print(f"\nStage {run.stage}: {', '.join(f'{name} {ending}' for name, ending in endings.items())}. See {run.out}.")
    return set(endings.values()) == {"ok"}


def _run_part(part: Part, run: Run) -> None:
    from tokenloom.serving.logs import configure_logging

    configure_logging(part.name, "info")
    module, _, function = part.function.partition(":")
    getattr(importlib.import_module(module, __package__), function)(run)
