"""Multiplies by a quantized weight, which is decoded in registers or goes to the 8-bit tensor cores as it is.

Layout. The weight's is in coded_layout.py. The weight is the left operand: only that one can come from registers on
Hopper, and the right one may be as narrow as a decode batch. Sides of all tensors are multiples of 16, and whatever
differs between a model's matrices is an argument, so a coding and a tile make one binary.

Order. A sum runs over its inputs first to last, in float32 or int32. A group's scale goes into the weight; an output's
scale and a row's step multiply the sum. Outliers are added last. If there are too few tiles to fill the GPU, the inputs
are split among programs, and a second kernel adds their float32 parts in order.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.codes import ALIGNED, SIDES, SPAN, CodedMatrix, Rounding, round_up
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.kernels.activation import ACTIVATIONS, activated, gated_operand
from tokenloom_worker.ops.cuda.kernels.coded_inputs import Rounded, round_rows
from tokenloom_worker.ops.cuda.kernels.coded_layout import CHUNK, code_at
from tokenloom_worker.ops.cuda.kernels.coded_product import coded_product, decoding
from tokenloom_worker.ops.interface import Activation

_OUTLIERS_AT_ONCE = tl.constexpr(32)
_SUMMED_AT_ONCE = tl.constexpr(512)  # outputs
_PARTS_AT_ONCE = tl.constexpr(8)
_MOST_DECODED = 64  # rows; more take the tiles of a prompt
_FEWEST_CHUNKS = 2  # in a split
_SWITCHES = ["rows", "splits", "activation", "gated", "biased", "added"]


@triton.jit
def _store(y: tl.tensor, row: tl.tensor, first: tl.tensor, rows: tl.tensor, width: tl.tensor, ending: tl.tuple) -> None:
    residual, out, residual_stride, _, _, _, added = ending
    column = first + tl.arange(0, y.shape[1])[None, :]
    inside = (row < rows) & (column < width)
    if added:
        y += tl.load(residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + column, y, inside)


@triton.jit
def finish(
    y: tl.tensor,  # [rows, outputs] float32
    row: tl.tensor,
    tile: tl.tensor,  # of outputs
    rows: tl.tensor,
    outputs: tl.tensor,
    bias: tl.tensor,
    ending: tl.tuple,
) -> None:
    _, _, _, activation, gated, biased, _ = ending
    output = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    if biased:
        y += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)
    if gated:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        product = activated(gate, activation) * gated_operand(up, activation)
        _store(product, row, tile * gate.shape[1], rows, outputs // 32 * 16, ending)
    else:
        _store(activated(y, activation), row, tile * y.shape[1], rows, outputs, ending)


@triton.jit(do_not_specialize=["groups", *_SWITCHES])
def _coded_matmul(
    x: tl.tensor,
    steps: tl.tensor,  # these three are a `Rounded`
    outliers: tl.tensor,
    unrounded: tl.tensor,  # None without outliers
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # this side and the next three may be None
    mins: tl.tensor,
    super_scales: tl.tensor,
    super_mins: tl.tensor,
    parts: tl.tensor,  # [splits, rows, outputs] float32
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    unrounded_stride: tl.tensor,
    residual_stride: tl.tensor,
    depth: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    activation: tl.tensor,
    gated: tl.tensor,
    biased: tl.tensor,
    added: tl.tensor,
    threshold: tl.tensor,  # or None
    BITS: tl.constexpr,
    E4M3: tl.constexpr,
    READER: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED: tl.constexpr,
    WIDE_SCALES: tl.constexpr,
    SCALES: tl.constexpr,
    SUPER: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    # Programs that run together take the same outputs of different rows, and so find their weights in L2.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    real, split, chunks = (output < outputs)[:, None], tl.program_id(2), tl.cdiv(depth, CHUNK)
    begin, end = split * chunks // splits, (split + 1) * chunks // splits
    extent = (x + (row * stride)[None, :], (row < rows)[None, :], output, outputs, depth, groups, begin, end)
    y = coded_product(
        extent, codes, scales, zeros, mins, super_scales, super_mins,
        BITS, E4M3, READER, ZERO, GROUP, SHARED, WIDE_SCALES, SCALES, SUPER,
    )  # fmt: skip
    if steps is not None:
        y *= tl.load(steps + row, row < rows, 0.0)[None, :]
    if outliers is not None:
        listed = outliers + tl.program_id(0) * (1 + depth)
        count = tl.where(split == 0, tl.load(listed), 0)
        for done in tl.range(0, count, _OUTLIERS_AT_ONCE, num_stages=1):
            index = done + tl.arange(0, _OUTLIERS_AT_ONCE)
            chosen = tl.load(listed + 1 + index, index < count, 0)
            wanted = (index < count)[:, None] & (row < rows)[None, :]
            value = tl.load(unrounded + (row * unrounded_stride)[None, :] + chosen[:, None], wanted, 0.0)
            level = code_at(codes, outputs, output[:, None], chosen[None, :], real, BITS).to(value.dtype)
            kept = tl.where(tl.abs(value.to(tl.float32)) >= threshold, value, 0.0)
            y = tl.dot(level, kept, y, input_precision="ieee")
    if GROUP is None:
        y *= tl.load(scales + output[:, None], real, 0.0).to(tl.float32)
    if splits > 1:
        part = parts + ((split * rows + row) * outputs)[None, :] + output[:, None]
        tl.store(part, y, real & (row < rows)[None, :])
    else:
        ending = (residual, out, residual_stride, activation, gated, biased, added)
        finish(tl.trans(y), row[:, None], tl.program_id(1), rows, outputs, bias, ending)


@triton.jit(do_not_specialize=_SWITCHES)
def _sum_parts(
    parts: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    residual_stride: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    activation: tl.tensor,
    gated: tl.tensor,
    biased: tl.tensor,
    added: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * _SUMMED_AT_ONCE + tl.arange(0, _SUMMED_AT_ONCE)[None, :]
    y = tl.zeros((1, _SUMMED_AT_ONCE), tl.float32)
    for first in range(0, splits, _PARTS_AT_ONCE):
        for offset in tl.static_range(_PARTS_AT_ONCE):  # so that their loads are under way together
            split = first + offset
            y += tl.load(parts + (split * rows + row) * outputs + output, (output < outputs) & (split < splits), 0.0)
    ending = (residual, out, residual_stride, activation, gated, biased, added)
    finish(y, row, tl.program_id(1), rows, outputs, bias, ending)


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    warps: int
    stages: int
    resident: int  # programs that a multiprocessor should have


def takes_bytes(rounding: Rounding | None, rows: int, dtype: torch.dtype, chip: Chip, invariant: bool) -> bool:
    """Whether the product goes to the 8-bit tensor cores. If not, the 16-bit ones get what rounding leaves."""
    if rounding is None or rounding.steps == "span":
        return False
    if rounding.dtype.is_floating_point and (not chip.has_fp8 or dtype == torch.float32):
        return False
    # Listing outliers pays only where arithmetic is the limit, and lets batch mates change the order of a sum.
    return rounding.outliers is None or (rows > _MOST_DECODED and not invariant)


def choose_tile(rows: int, dtype: torch.dtype, group: int | None, as_bytes: bool, chip: Chip, invariant: bool) -> Tile:
    """They fit the 99 KiB of shared memory that the smaller Ampere and Ada chips have."""
    if dtype == torch.float32 or (group or 0) % SPAN:
        return Tile(16, 64, 4, 2, 4)
    if invariant or 32 < rows <= _MOST_DECODED:
        return Tile(64, 64, 4, 3, 2)
    if rows <= 32:
        return Tile(max(triton.next_power_of_2(rows), 16), 64, 4, 4, 4)
    # Before Hopper, both operands of a chunk are in registers.
    return Tile(128 if chip.is_large or as_bytes else 64, 128, 8, 3, 1)


def aligned(x: Tensor) -> Tensor:
    width = x.shape[1]
    if width % ALIGNED or x.stride(0) % ALIGNED or x.storage_offset() % ALIGNED:
        return functional.pad(x, (0, round_up(width, ALIGNED) - width))
    return x


def coded_matmul(
    x: Tensor, matrix: CodedMatrix, activation: Activation, residual: Tensor | None, chip: Chip, invariant: bool
) -> Tensor:
    """If `invariant`, every batch runs one tile, and no sum is split."""
    coding, tensors, x = matrix.coding, matrix.tensors, aligned(x)
    (rows, depth), (chunks, outputs, _) = x.shape, tensors["codes"].shape
    as_bytes = takes_bytes(coding.rounding, rows, x.dtype, chip, invariant)
    tile = choose_tile(rows, x.dtype, coding.group, as_bytes, chip, invariant)
    grid = (triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs))
    room = tile.resident * chip.multiprocessors // max(math.prod(grid), 1)
    splits = 1 if invariant else max(min(room, chunks // _FEWEST_CHUNKS), 1)

    out = torch.empty((rows, outputs // (1 + matrix.gated)), dtype=x.dtype, device=x.device)
    parts = torch.empty((splits, rows, outputs) if splits > 1 else (1,), dtype=torch.float32, device=x.device)
    added = out if residual is None else aligned(residual)  # a pointer that is None would make another binary
    ending = (parts, tensors.get("bias", out), added, out)
    switches = (ACTIVATIONS.index(activation), int(matrix.gated), int("bias" in tensors), int(residual is not None))
    rounded = Rounded(x)
    if coding.rounding:
        rounded = round_rows(x, coding.rounding, tensors.get("input_step"), as_bytes, tile.rows)
    listed = rounded.outliers is not None
    _coded_matmul[(*grid, splits)](
        *(*rounded, x if listed else None, tensors["codes"], *map(tensors.get, SIDES), *ending),
        *(rounded.values.stride(0), x.stride(0), added.stride(0), depth, outputs, len(tensors["scales"])),
        *(rows, splits, *switches, coding.rounding.outliers if coding.rounding and listed else None),
        *(*decoding(coding, x.dtype), tile.rows, tile.outputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        _sum_parts[rows, triton.cdiv(outputs, _SUMMED_AT_ONCE.value)](
            *ending, added.stride(0), outputs, rows, splits, *switches
        )
    return out if out.shape[1] == matrix.width else out[:, : matrix.width]
