"""Looks rows up in a quantized table, laid out as coded_layout.py says. A program takes some columns of one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.codes import SIDES, CodedMatrix
from tokenloom_worker.ops.cuda.kernels.coded_layout import code_at
from tokenloom_worker.ops.cuda.kernels.coded_sides import SCALE_KINDS, min_of, scale_of
from tokenloom_worker.ops.cuda.kernels.eight_bits import widen
from tokenloom_worker.ops.cuda.kernels.levels import BOOKS, nibble_level

_COLUMNS = tl.constexpr(512)


@triton.jit(do_not_specialize=["ids", "residual", "outputs", "depth", "group", "super_group", "residual_stride"])
def _look_up(
    ids: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # this side and the next three may be None
    mins: tl.tensor,
    super_scales: tl.tensor,
    super_mins: tl.tensor,
    residual: tl.tensor,  # or None
    out: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    group: tl.tensor,
    super_group: tl.tensor,
    residual_stride: tl.tensor,
    BITS: tl.constexpr,
    E4M3: tl.constexpr,
    BOOK: tl.constexpr,
    SCALES: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    output, inside = tl.load(ids + row).to(tl.int64), columns < depth
    code = code_at(codes, outputs, depth, output, columns, inside, BITS)
    beside = columns // group * outputs + output
    MIDDLE: tl.constexpr = 1 << BITS - 1
    level = widen(code, E4M3) if BITS == 8 else nibble_level(code, BOOK) - (MIDDLE if BOOK is None else 0)
    if zeros is not None:
        level -= tl.load(zeros + beside, inside, 0).to(tl.float32) - MIDDLE
    scale, above = scale_of(tl.load(scales + beside, inside, 0), SCALES), columns // super_group * outputs + output
    if super_scales is not None:
        scale *= tl.load(super_scales + above, inside, 0.0).to(tl.float32)
    if mins is not None or SCALES == "nibbles":
        least = min_of(tl.load((scales if mins is None else mins) + beside, inside, 0), SCALES)
        if super_mins is not None:
            least *= tl.load(super_mins + above, inside, 0.0).to(tl.float32)
        weight = (level + MIDDLE) * scale - least
    else:
        weight = level * scale
    if residual is not None:
        weight += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * depth + columns, weight, inside)


def look_up(ids: Tensor, table: CodedMatrix, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    coding, tensors, depth = table.coding, table.tensors, table.depth
    out = torch.empty((len(ids), depth), dtype=dtype, device=ids.device)
    _look_up[len(ids), triton.cdiv(depth, _COLUMNS.value)](
        *(ids, tensors["codes"], *map(tensors.get, SIDES), residual, out),
        *(tensors["scales"].shape[1], depth, coding.group or depth, coding.super_group or depth),
        0 if residual is None else residual.stride(0),
        *(coding.bits, coding.levels == "e4m3", BOOKS.get(coding.levels), SCALE_KINDS.get(coding.scale_dtype)),
    )
    return out
