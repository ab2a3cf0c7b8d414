"""What the tests of the CPU kernels share."""

import torch

from tokenloom_worker.ops.codes import FINE, RUNS, Coding, Rounding
from tokenloom_worker.ops.reference.ops import ReferenceOps

REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)
SPANS = Rounding(steps="span")
CODINGS = {
    "nf4": Coding(4, "nf4", 64, torch.float16),
    "fp4 in small groups": Coding(4, "fp4", 4),
    "fp8": Coding(8, "e4m3"),
    "fp8 in groups": Coding(8, "e4m3", 128, torch.bfloat16),
    "4 bits with zeros": Coding(4, group=24, scale_dtype=torch.bfloat16, zeros=True),
    "4 bits": Coding(4),
    "8 bits with zeros": Coding(8, group=128, zeros=True),
    "4 bits on spans": Coding(4, group=32, scale_dtype=torch.float16, rounding=SPANS),
    "4 bits with zeros on spans": Coding(4, group=160, zeros=True, rounding=SPANS),
    "8 bits on spans": Coding(8, rounding=SPANS),
    "8 bits with zeros on spans": Coding(8, zeros=True, rounding=SPANS),
    "nf4 on fine spans": Coding(4, "nf4", 64, torch.float16, rounding=FINE),
    "4 bits with zeros on fine spans": Coding(4, group=160, scale_dtype=torch.bfloat16, zeros=True, rounding=FINE),
    "8 bits on fine spans": Coding(8, rounding=FINE),
    "8 bits on runs": Coding(8, rounding=RUNS),
    "8 bits on rows": Coding(8, rounding=Rounding()),
    "8 bits on a static step": Coding(8, rounding=Rounding(steps="static")),
    "8 bits with outliers": Coding(8, rounding=Rounding(outliers=6.0)),
}


def open_ops(name, threads, rounds=False):
    from tokenloom_worker.ops.cpu._native import Machine
    from tokenloom_worker.ops.cpu.ops import CpuOps

    return CpuOps(Machine(name, threads), rounds=rounds)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def close(got, expected, tolerance=2e-5):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
