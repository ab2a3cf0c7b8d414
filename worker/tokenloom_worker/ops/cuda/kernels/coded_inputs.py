"""What happens to activations before they meet a quantized weight: remapping, and rounding to 8 bits.

A program rounds one row, and reads it twice if its largest value sets its step. The result is either bytes for the
8-bit tensor cores, padded and ordered like the weight's, or floats in the activations' type for the 16-bit ones.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops import codes
from tokenloom_worker.ops.codes import Remap, Rounding
from tokenloom_worker.ops.cuda.kernels.coded_layout import CHUNK
from tokenloom_worker.ops.cuda.kernels.eight_bits import magnitude, narrow, step_for, widen
from tokenloom_worker.ops.cuda.kernels.levels import interleave

_SPAN = tl.constexpr(codes.SPAN)
_COLUMNS = tl.constexpr(4096)


class Rounded(NamedTuple):
    values: Tensor
    steps: Tensor | None = None  # [rows] float32, if the values count in steps
    # [tiles of rows, 1 + depth] int32: how many columns have an outlier in that tile, and which
    outliers: Tensor | None = None


@triton.jit(do_not_specialize=["x", "stride", "width"])
def _remap(
    x: tl.tensor,
    order: tl.tensor,
    shift: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    value = tl.load(x + row * stride + tl.load(order + columns, inside, 0), inside).to(tl.float32)
    value = (value + tl.load(shift + columns, inside)) * tl.load(factor + columns, inside)
    tl.store(out + row * width + columns, value, inside)


def remap(x: Tensor, how: Remap) -> Tensor:
    width, columns = len(how.order), 512
    out = torch.empty((len(x), width), dtype=x.dtype, device=x.device)
    _remap[len(x), triton.cdiv(width, columns)](x, how.order, how.shift, how.factor, out, x.stride(0), width, columns)
    return out


@triton.jit(do_not_specialize=["step_stride"])
def _round_rows(
    x: tl.tensor,
    static_step: tl.tensor,  # or None
    out: tl.tensor,
    steps: tl.tensor,  # None, to multiply by them
    marks: tl.tensor,  # [tiles of rows, depth] or None
    step_stride: tl.tensor,  # 0 if all rows have one static step
    stride: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    threshold: tl.tensor,  # or None
    TILE_ROWS: tl.constexpr,
    BY_SPAN: tl.constexpr,
    E4M3: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    RUN: tl.constexpr = _SPAN if BY_SPAN else CHUNK
    columns = tl.arange(0, _COLUMNS // RUN)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    if static_step is not None:
        step = tl.load(static_step + row * step_stride)
    elif not BY_SPAN:
        peak = tl.zeros(columns.shape, tl.float32)
        for first in range(0, depth, _COLUMNS):
            value = tl.load(x + row * stride + first + columns, first + columns < depth, 0.0).to(tl.float32)
            if threshold is not None:
                value = tl.where(tl.abs(value) >= threshold, 0.0, value)
            peak = tl.maximum(peak, magnitude(value))
        step = step_for(tl.max(peak), E4M3)
    if steps is not None:
        tl.store(steps + row, step)
    for first in range(0, depth, _COLUMNS):
        inside = first + columns < depth
        value = tl.load(x + row * stride + first + columns, inside, 0.0).to(tl.float32)
        if BY_SPAN:
            step = step_for(tl.max(magnitude(value), 1, keep_dims=True), E4M3)
        result = narrow(value, step, E4M3)
        if out.dtype.element_ty != tl.int8:
            result = widen(result, E4M3)
        if steps is None:
            result *= step
        if threshold is not None:
            kept = tl.abs(value) >= threshold
            if marks is None:
                result = tl.where(kept, value, result)
            else:
                result = tl.where(kept, 0, result)
                tl.store(marks + row // TILE_ROWS * depth + first + columns, 1, kept)
        if out.dtype.element_ty == tl.int8:
            result = interleave(result)
        tl.store(out + row * width + first + columns, result, first + columns < width)


@triton.jit
def _list_marks(marks: tl.tensor, listed: tl.tensor, depth: tl.tensor) -> None:
    tile, count = tl.program_id(0), 0
    for first in range(0, depth, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)
        marked = tl.load(marks + tile * depth + columns, columns < depth, 0).to(tl.int32)
        tl.store(listed + tile * (1 + depth) + count + tl.cumsum(marked), columns, marked != 0)
        count += tl.sum(marked)
    tl.store(listed + tile * (1 + depth), count)


def round_rows(
    x: Tensor, rounding: Rounding, static_step: Tensor | None, to_bytes: bool, tile_rows: int, room: int = 0
) -> Rounded:
    """`static_step` has one value, or one for each row. The result has `room` for so many rows, of any content."""
    (rows, depth), place, has_outliers = x.shape, x.device, rounding.outliers is not None
    by_span, tiles = rounding.steps == "span", triton.cdiv(rows, tile_rows)
    width = codes.round_up(depth, CHUNK.value) if to_bytes else depth
    out = torch.empty((max(rows, room), width), dtype=torch.int8 if to_bytes else x.dtype, device=place)
    counted = to_bytes or not (by_span or has_outliers)
    steps = torch.empty(len(out), dtype=torch.float32, device=place) if counted else None
    marks = torch.empty((tiles, depth), dtype=torch.int8, device=place).zero_() if to_bytes and has_outliers else None
    _round_rows[(rows,)](
        *(x, static_step, out, steps, marks, int(static_step is not None and len(static_step) > 1)),
        *(x.stride(0), depth, width, rounding.outliers),
        *(0 if marks is None else tile_rows, by_span, rounding.dtype.is_floating_point),
        num_warps=8,
    )
    if marks is None:
        return Rounded(out, steps)
    listed = torch.empty((tiles, 1 + depth), dtype=torch.int32, device=place)
    _list_marks[(tiles,)](marks, listed, depth, num_warps=8)
    return Rounded(out, steps, listed)
