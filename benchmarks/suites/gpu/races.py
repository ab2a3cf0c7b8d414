"""Looks for races in the quantized matmuls: the same product many times, beside other work, must give the same bits.

On Hopper a matmul instruction reads its decoded weights from registers while the next ones are written. The start-up
check repeats each product too, but only 20 times.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.suites.gpu.isolation import run_parallel
from benchmarks.suites.gpu.kernels import CODINGS, coding_of, llama_shape, open_checking
from benchmarks.suites.gpu.run import Run
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.cuda.device import TOLERANCES
from tokenloom_worker.ops.device import Device
from tokenloom_worker.ops.interface import Activation
from tokenloom_worker.ops.registry import reference_of

_DISTINCT = 509  # rows of a weight or of the inputs, which then repeat; drawing them all would be slow


def repeat_matmuls(run: Run) -> None:
    """A coding that fails runs again without Hopper's matmul instruction, to tell whether that is the cause."""
    if failed := run_parallel({name: partial(_repeat, run, name) for name in run.sized(CODINGS, CODINGS[1:2])}):
        os.environ["DISABLE_MMA_V3"] = "1"
        again = run_parallel({name: partial(_repeat, run, name, ", DISABLE_MMA_V3=1") for name in failed})
        run.record("in all", failed=failed, failed_without_wgmma=again)
        raise SystemExit(f"these failed: {', '.join(failed)}")


def count_unequal(device: Device, product: Callable[[], Tensor], repeats: int, traffic: Tensor) -> int:
    """How many results differ from the first. Copies of `traffic` on a second stream vary the timing of its loads."""
    first = product().clone()
    unequal = torch.zeros((), dtype=torch.int32, device=device.place)
    for repeat in range(1, repeats):
        if repeat % 3:
            device.queue.aside(lambda: traffic[0].copy_(traffic[1]))  # type: ignore[arg-type]
        unequal += (product() != first).any()
    return int(unequal)


def _repeat(run: Run, name: str, note: str = "") -> None:
    shape, coding = llama_shape(run), coding_of(run, name)
    probe = replace(shape.probe(torch.bfloat16), codings=(coding,))
    device, hidden = open_checking(run, probe), shape.heads * shape.head_size
    if name in ("fp8", "w8a8") and not run.rehearsal:
        device.ops.retreat("coded_linear")  # type: ignore[attr-defined]  # from torch's matmul to ours
    given, reference = Inputs(probe, device.place, device.activation_dtype), reference_of(device)
    traffic = torch.zeros((2, run.sized(32 << 20, 16)), dtype=torch.uint8, device=device.place)
    counts, repeats = run.sized((1, 32, 64, 256, 4096), (1, 5)), run.sized(200, 3)
    matrices: dict[str, tuple[int, int, Activation]] = {
        "gate and up": (2 * shape.mlp, hidden, "silu"),
        "down": (hidden, shape.mlp, "none"),
        "qkv": (hidden + 2 * shape.kv_heads * shape.head_size, hidden, "none"),
        "attention out": (hidden, hidden, "none"),
    }
    passed = True
    for matrix, (width, depth, activation) in matrices.items():
        few, outputs = given.codes(coding, min(width, _DISTINCT), depth), torch.arange(width) % _DISTINCT
        codes = replace(few, codes=few.codes[outputs], scales=few.scales[outputs])
        tuned, plain = (ops.pack_codes(codes, gated=activation != "none") for ops in (device.ops, reference))
        inputs, unequal, errors = given.rows_for(codes, min(max(counts), _DISTINCT)), {}, []
        for rows in counts:
            x = inputs[torch.arange(rows, device=device.place) % _DISTINCT]
            product = partial(device.ops.coded_linear, x, tuned, activation)
            wanted = reference.coded_linear(x, plain, activation).float()
            errors.append((product().float() - wanted).abs().max() / wanted.abs().max())
            unequal[rows] = count_unequal(device, product, repeats, traffic)
        error = float(torch.stack(errors).max())
        run.record(f"{name}, {matrix}{note}", repeats=repeats, unequal_by_rows=unequal, error=error)
        passed &= not any(unequal.values()) and error <= TOLERANCES[probe.dtype]
    if not passed:
        raise SystemExit(f"{name} is wrong, or differs from run to run")
