"""Looks rows up in a quantized table, laid out as coded_layout.py says. A program takes some columns of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.codes import CODEBOOKS, CodedMatrix
from tokenloom_worker.ops.cuda.kernels.coded_layout import code_at
from tokenloom_worker.ops.cuda.kernels.eight_bits import widen
from tokenloom_worker.ops.cuda.kernels.levels import nibble_level

_COLUMNS = tl.constexpr(512)


@triton.jit(do_not_specialize=["ids", "residual", "outputs", "depth", "group", "residual_stride"])
def _look_up(
    ids: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # or None
    residual: tl.tensor,  # or None
    out: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    group: tl.tensor,
    residual_stride: tl.tensor,
    BITS: tl.constexpr,
    E4M3: tl.constexpr,
    BOOK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    output, inside = tl.load(ids + row).to(tl.int64), columns < depth
    code, beside = code_at(codes, outputs, output, columns, inside, BITS), columns // group * outputs + output
    level = widen(code, E4M3) if BITS == 8 else nibble_level(code, BOOK) - (8 if BOOK is None else 0)
    if zeros is not None:
        level -= tl.load(zeros + beside, inside, 0).to(tl.float32) - (1 << BITS - 1)
    weight = level * tl.load(scales + beside, inside, 0.0).to(tl.float32)
    if residual is not None:
        weight += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * depth + columns, weight, inside)


def look_up(ids: Tensor, table: CodedMatrix, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    coding, tensors, depth = table.coding, table.tensors, table.depth
    out = torch.empty((len(ids), depth), dtype=dtype, device=ids.device)
    _look_up[len(ids), triton.cdiv(depth, _COLUMNS.value)](
        *(ids, tensors["codes"], tensors["scales"], tensors.get("zeros"), residual, out),
        *(tensors["codes"].shape[1], depth, coding.group or depth, 0 if residual is None else residual.stride(0)),
        *(coding.bits, coding.levels == "e4m3", CODEBOOKS.get(coding.levels)),
    )
    return out
