"""Times other entries for the GPU's table of tiles, and writes a table of the best. It times torch's matmuls too."""

import itertools
import json
import os
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.suites.gpu import rehearsal
from benchmarks.suites.gpu.isolation import GpuTurns, run_parallel
from benchmarks.suites.gpu.kernels import llama_shape, open_checking
from benchmarks.suites.gpu.run import Run
from tokenloom_worker.ops.checks.cases import EXPERTS, TOP_K, Case, Cases
from tokenloom_worker.ops.checks.timing import seconds
from tokenloom_worker.ops.cuda.device import TOLERANCES, chip_of
from tokenloom_worker.ops.cuda.tiles import TILES_VARIABLE, TORCH_MATMULS
from tokenloom_worker.ops.device import Capturable, Device

TABLE = "tiles.json"
_LEAST_GAIN = 1.03  # less may be noise

Changes = dict[str, int]  # to the fields of today's tile; for the entry "torch", {name: whether it is listed}

_FEW_ROWS: list[Changes] = [{"stages": 3}, {"stages": 6}, {"columns": 128}]
_MANY_ROWS: list[Changes] = [{"stages": 4}, {"rows": 256}, {"columns": 256}, {"columns": 64, "warps": 4}]
_DECODE: list[Changes] = [{"stages": 3}, {"columns": 32}, {"columns": 128}, {"warps": 8}]
_PREFILL: list[Changes] = [{"columns": 128}, {"columns": 128, "stages": 2}, {"stages": 5}, {"rows": 64, "warps": 4}]


@dataclass(frozen=True)
class _Sweep:
    entry: str  # of the table; "" for a choice that is no part of it, which `candidates` then names
    op: str
    word: str  # that the sizes of its cases in `tokenloom doctor` have
    indices: tuple[int, ...]  # among those
    candidates: list[Changes]

    def cases(self, cases: Cases) -> list[Case]:
        matching = (case for case in cases if case.op == self.op and self.word in case.size.split())
        found = list(itertools.islice(matching, max(self.indices) + 1))
        return [found[index] for index in self.indices]


_SWEEPS = (
    _Sweep("torch", "coded_linear", "fp8", (0, 1, 2), [{"_scaled_mm": False}, {"_scaled_mm": True}]),
    _Sweep("prompt attention", "attention", "keys", (3,), _PREFILL),
    _Sweep("", "linear", "gated", (0, 1, 2), [{"split_sums": True}, {"triton": True}]),
    _Sweep("", "attention", "keys", (3,), [{"block_size": 64}]),
    _Sweep("torch", "coded_linear", "w8a8", (0, 1, 2), [{"_int_mm": False}, {"_int_mm": True}]),
    _Sweep("quantized matmul, 16 rows", "coded_linear", "int4", (0,), _FEW_ROWS),
    _Sweep("decode attention", "attention", "keys", (1, 2), _DECODE),
    _Sweep("quantized matmul", "coded_linear", "int4", (1, 2), _MANY_ROWS),
    _Sweep("8-bit matmul", "coded_linear", "w8a8", (1, 2), _MANY_ROWS),
    _Sweep("scan", "scan", "tokens", (1, 2), [{"columns": 8}, {"columns": 32, "warps": 2}, {"stages": 8}]),
    _Sweep("matmul", "linear", "gated", (2,), [{"rows": 128}, {"stages": 4}]),
)


def sweep(run: Run) -> None:
    """A tile that does not compile or is wrong fails alone, and is no failure of the sweep."""
    if run.rehearsal:
        rehearsal.simulate_gpu()
    first, chosen = len(run.recorded()), run.sized(_SWEEPS, _SWEEPS[:2])
    tasks = {
        f"{each.entry or each.op} {changes}": partial(_time, run, each, changes)
        for each in chosen
        for changes in run.sized(each.candidates, each.candidates[:1])
    }
    failed = run_parallel(tasks | {"_grouped_mm": partial(_time_grouped_mm, run)})
    timed = [result for result in run.recorded()[first:] if "speedup" in result]
    run.record("in all", timed=len(timed), unusable=list(failed))
    if len({result["what"] for result in timed}) < len(chosen):
        raise SystemExit("some sweeps have no result at all")


def _write_table(run: Run) -> None:
    """From the results so far, so that a sweep which runs out of time leaves one too."""
    table: dict[str, dict[str, Any]] = {}
    for result in sorted((each for each in run.recorded() if each.get("entry")), key=lambda each: each["speedup"]):
        entries = table.setdefault(result["chip"], {})
        if result["speedup"] >= _LEAST_GAIN:
            value = result["value"]
            if result["entry"] == "torch":  # each has a sweep of its own
                value = _listed(entries.get("torch", value), result["changes"])
            entries[result["entry"]] = value
    (run.out / TABLE).write_text(json.dumps(table, indent=2) + "\n")


def _listed(names: list[str], changes: Changes) -> list[str]:
    return [name for name in TORCH_MATMULS if changes.get(name, name in names)]


def _time(run: Run, sweep: _Sweep, changes: Changes) -> None:
    with GpuTurns(run.scratch) as turns:
        today = _prepare(run, sweep, {})
        chip, value = chip_of(torch.device("cuda:0")), None
        if sweep.entry:
            table = chip.table
            is_tile = sweep.entry != "torch"
            value = asdict(table.tiles[sweep.entry]) | changes if is_tile else _listed([*table.torch_matmuls], changes)
            path = run.scratch / f"tiles-{os.getpid()}.json"
            path.write_text(json.dumps({f"sm_{chip.capability}": {sweep.entry: value}}))
            os.environ[TILES_VARIABLE] = str(path)
        candidates = _prepare(run, sweep, changes)
        for (case, _, expected), (_, _, result) in zip(today, candidates, strict=True):
            error = float((result - expected).abs().max() / expected.abs().max())
            if not error <= TOLERANCES[torch.bfloat16] and "block_size" not in changes:  # whose cache has other keys
                raise SystemExit(f"with {changes}, {case.op} is off by {error:.3g}")
        turns.wait_until_alone()
        usual = [measure() for _, measure, _ in today]
        if changes.get("split_sums"):  # as without batch invariance
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
        taken = [measure() for _, measure, _ in candidates]
        run.record(
            f"{sweep.entry or sweep.op}, {sweep.word}",
            chip=f"sm_{chip.capability}",
            entry=sweep.entry,
            changes=changes,
            value=value,
            us={case.size: round(each * 1e6, 1) for (case, _, _), each in zip(today, taken, strict=True)},
            speedup=statistics.geometric_mean(a / b for a, b in zip(usual, taken, strict=True)),
        )
        _write_table(run)


def _prepare(run: Run, sweep: _Sweep, changes: Changes) -> list[tuple[Case, Callable[[], float], Tensor]]:
    """Compiles its cases. Returns with each a function that times one call, and a result."""
    shape = llama_shape(run)
    probe = shape.probe(torch.bfloat16, changes.get("block_size", 16))
    device = open_checking(run, probe)
    if changes.get("triton") or sweep.entry == "matmul":
        device.ops.retreat("linear")  # type: ignore[attr-defined]
    torch.manual_seed(0)
    return [(case, *_timer(device, case.prepare(device.ops))) for case in sweep.cases(Cases(device, shape, probe))]


def _timer(device: Device, calls: Any) -> tuple[Callable[[], float], Tensor]:
    def call_all() -> Any:
        return [call() for call in calls][-1]

    def measure() -> float:
        replays = device.capture([Capturable(lambda: None, call_all)]) if device.capture else []
        return seconds(device, replays[0] if replays else call_all) / len(calls)

    return measure, call_all().float()


def _time_grouped_mm(run: Run) -> None:
    """torch's two products alone, beside our whole layer. It needs all experts in one tensor, unlike ours."""
    shape = llama_shape(run)
    probe, hidden = shape.probe(torch.bfloat16), shape.heads * shape.head_size
    with GpuTurns(run.scratch) as turns:
        device = open_checking(run, probe)
        random = partial(torch.randn, dtype=torch.bfloat16, device=device.place)
        mlp_in, mlp_out = random(EXPERTS, hidden, hidden).mT, random(EXPERTS, hidden, hidden // 2).mT
        cases = [case for case in Cases(device, shape, probe) if case.op == "mix_experts"]
        timers = {}
        for case, rows in list(zip(cases, (1, device.batch_size, device.batch_tokens), strict=True))[run.sized(0, 2) :]:
            x, gated = random(rows * TOP_K, hidden), random(rows * TOP_K, hidden // 2)
            ends = torch.arange(len(x), device=device.place).remainder(EXPERTS).bincount(minlength=EXPERTS).cumsum(0)
            products = [partial(torch._grouped_mm, *pair, ends.int()) for pair in ((x, mlp_in), (gated, mlp_out))]
            ours = run.sized(case.prepare(device.ops), products)  # the interpreter would take a minute over ours
            timers[case.size] = _timer(device, ours)[0], _timer(device, products)[0]
        turns.wait_until_alone()
        for size, (ours_takes, torch_takes) in timers.items():
            run.record(f"_grouped_mm, {size}", our_layer_us=ours_takes() * 1e6, its_products_us=2 * torch_takes() * 1e6)
