"""Times other tile sizes for the quantized matmul and for attention, beside those that the kernels choose today."""

import fcntl
import itertools
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.suites.gpu import rehearsal
from benchmarks.suites.gpu.isolation import run_parallel
from benchmarks.suites.gpu.kernels import llama_shape, open_checking
from benchmarks.suites.gpu.run import Run
from tokenloom_worker.ops.checks.cases import Case, Cases
from tokenloom_worker.ops.checks.timing import seconds
from tokenloom_worker.ops.cuda.device import TOLERANCES
from tokenloom_worker.ops.cuda.kernels import attention, coded_matmul
from tokenloom_worker.ops.device import Capturable

Changes = dict[str, int]  # to the fields of today's tile

_FEW_ROWS: list[Changes] = [{"stages": 3}, {"stages": 6}, {"resident": 2}, {"resident": 8}, {"outputs": 128}]
_MANY_ROWS: list[Changes] = [{"stages": 4}, {"rows": 256}, {"outputs": 256}, {"outputs": 64, "warps": 4}, {"rows": 64}]
_DECODE: list[Changes] = [{"stages": 3}, {"span": 32}, {"span": 128}, {"warps": 8}]
_PREFILL: list[Changes] = [{"span": 128}, {"span": 128, "stages": 2}, {"stages": 5}, {"rows": 64, "warps": 4}]


@dataclass(frozen=True)
class _Sweep:
    op: str
    word: str  # that the sizes of its cases in `tokenloom doctor` have
    index: int  # among those
    candidates: list[Changes]

    def case(self, cases: Cases) -> Case:
        matching = (case for case in cases if case.op == self.op and self.word in case.size.split())
        return next(itertools.islice(matching, self.index, None))


_SWEEPS = (
    _Sweep("coded_linear", "fp8", 1, _MANY_ROWS),
    _Sweep("attention", "keys", 3, _PREFILL),
    _Sweep("coded_linear", "int4", 0, _FEW_ROWS),
    _Sweep("attention", "keys", 2, _DECODE),
    _Sweep("coded_linear", "fp8", 0, _FEW_ROWS),
    _Sweep("coded_linear", "fp8", 2, _MANY_ROWS),
    _Sweep("coded_linear", "int4", 1, _MANY_ROWS),
    _Sweep("coded_linear", "int4", 2, _MANY_ROWS),
)


def sweep(run: Run) -> None:
    """A tile that does not compile or is wrong fails alone, and is no failure of the sweep."""
    if run.rehearsal:
        rehearsal.simulate_gpu()
    first, chosen = len(run.recorded()), run.sized(_SWEEPS, _SWEEPS[:2])
    failed = run_parallel(
        {
            f"{each.op} {each.word} {each.index} {changes}": partial(_time, run, each, changes)
            for each in chosen
            for changes in run.sized(each.candidates, each.candidates[-1:])
        }
    )
    timed = run.recorded()[first:]
    for case in (cases := dict.fromkeys(result["what"] for result in timed)):
        best = max((result for result in timed if result["what"] == case), key=lambda result: result["speedup"])
        run.record(f"best for {case}", tile=best["tile"], speedup=best["speedup"])
    run.record("in all", timed=len(timed), unusable=list(failed))
    if len(cases) < len(chosen):
        raise SystemExit(f"only {len(cases)} of {len(chosen)} cases could be timed")


def _time(run: Run, sweep: _Sweep, changes: Changes) -> None:
    """Many processes compile at once, but one is timed only while no other uses the GPU."""
    with (run.scratch / "tiles.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        case, today, expected = _prepare(run, sweep)
        tiles: list[Any] = []
        with _changed(sweep, changes, tiles):
            _, candidate, result = _prepare(run, sweep)
            error = float((result - expected).abs().max() / expected.abs().max())
            if not error <= TOLERANCES[torch.bfloat16]:
                raise SystemExit(f"with {changes}, {case.op} is off by {error:.3g}")
            fcntl.flock(lock, fcntl.LOCK_EX)
            taken = candidate()
        usual = today()
    run.record(f"{case.op}, {case.size}", tile=asdict(tiles[-1]), us=taken * 1e6, speedup=usual / taken)


def _changed(sweep: _Sweep, changes: Changes, tiles: list[Any]) -> Any:
    """Within this context the kernel takes the changed tile, which is added to `tiles`."""
    module, name = (attention, "_choose_tiles") if sweep.op == "attention" else (coded_matmul, "choose_tile")
    choose = getattr(module, name)

    def changed(*arguments: Any) -> Any:
        if sweep.op != "attention":
            tiles.append(replace(choose(*arguments), **changes))
            return tiles[-1]
        both, which = list(choose(*arguments)), int(sweep.candidates is _DECODE)
        both[which] = replace(both[which], **changes)
        tiles.append(both[which])
        return both

    return mock.patch.object(module, name, changed)


def _prepare(run: Run, sweep: _Sweep) -> tuple[Case, Callable[[], float], Tensor]:
    """Compiles the case. Returns with it a function that times one call, and a result."""
    shape = llama_shape(run)
    probe = shape.probe(run.sized(torch.bfloat16, torch.float16))  # the interpreter has no bfloat16
    device = open_checking(run, probe)
    torch.manual_seed(0)
    calls = (case := sweep.case(Cases(device, shape, probe))).prepare(device.ops)

    def call_all() -> Tensor:
        return [call() for call in calls][-1]

    def measure() -> float:
        replays = device.capture([Capturable(lambda: None, call_all)]) if device.capture else []
        return seconds(device, replays[0] if replays else call_all) / len(calls)

    return case, measure, call_all().float()
