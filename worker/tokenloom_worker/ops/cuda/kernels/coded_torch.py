"""Multiplies by an 8-bit weight with torch's `_scaled_mm` or `_int_mm`, where the chip's table lists them.

They read the codes where the Triton kernel does. Its order within a chunk is that of the rounded inputs too, so it
changes no product. Bias, activation, gate and residual follow in a kernel of ours.
"""

import torch
from torch import Tensor

from tokenloom_worker.ops.codes import CodedMatrix, Coding
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.kernels.coded_inputs import round_rows
from tokenloom_worker.ops.cuda.kernels.coded_matmul import aligned, finish_parts, takes_bytes
from tokenloom_worker.ops.interface import Activation

_FEWEST_INTEGER_ROWS = 32  # `_int_mm` refuses up to 16


def suits_torch(coding: Coding, dtype: torch.dtype, chip: Chip) -> bool:
    if coding.group or coding.zeros or not takes_bytes(coding.rounding, 0, dtype, chip, invariant=True):
        return False
    if coding.levels == "e4m3":  # with a scale for each row, its result is bfloat16
        return dtype == torch.bfloat16 and "_scaled_mm" in chip.table.torch_matmuls
    return "_int_mm" in chip.table.torch_matmuls


def torch_matmul(x: Tensor, matrix: CodedMatrix, activation: Activation, residual: Tensor | None, rows: int) -> Tensor:
    """torch is given at least so many `rows`."""
    tensors, count, e4m3 = matrix.tensors, len(x), matrix.coding.levels == "e4m3"
    assert matrix.coding.rounding
    x, rows = aligned(x), max(rows, 1 if e4m3 else _FEWEST_INTEGER_ROWS)
    values, steps, _ = round_rows(x, matrix.coding.rounding, tensors.get("input_step"), True, 1, room=rows)
    assert steps is not None
    kind, scales = torch.float8_e4m3fn if e4m3 else torch.int8, tensors["scales"]
    operands = values.view(kind), tensors["codes"].flatten(1).view(kind).T
    if not e4m3:
        return finish_parts(torch._int_mm(*operands)[None, :count], matrix, activation, residual, x.dtype, steps)
    y = torch._scaled_mm(*operands, steps[:, None], scales.float(), out_dtype=x.dtype)[:count]
    if matrix.gated or activation != "none" or residual is not None or "bias" in tensors:
        return finish_parts(y[None], matrix, activation, residual, x.dtype)
    return y[:, : matrix.width]
