"""Multiplies by a quantized weight, which is decoded in registers or goes to the 8-bit tensor cores as it is.

Layout. The weight's is in coded_layout.py. The weight is the left operand: only that one can come from registers on
Hopper, and the right one may be as narrow as a decode batch. Sides of all tensors are multiples of 16, and whatever
differs between a model's matrices is an argument, so a coding and a tile make one binary.

Order. A sum runs over its inputs first to last, in float32 or int32. A group's scale goes into the weight; an output's
scale and a row's step multiply the sum. Outliers are added last. If a weight has too few outputs to fill the GPU, its
inputs are cut into parts, by its shape alone, and their float32 sums are added in order. A small batch gives each part
a program, and a second kernel adds them. In a large batch one program takes them in turn, which gives the same bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.codes import ALIGNED, SIDES, CodedMatrix, Rounding, round_up
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.kernels.activation import ACTIVATIONS, activated, gated_operand
from tokenloom_worker.ops.cuda.kernels.coded_inputs import Rounded, round_rows
from tokenloom_worker.ops.cuda.kernels.coded_layout import CHUNK, code_at
from tokenloom_worker.ops.cuda.kernels.coded_product import coded_product, decoding
from tokenloom_worker.ops.cuda.tiles import Tile
from tokenloom_worker.ops.interface import Activation

_OUTLIERS_AT_ONCE = tl.constexpr(32)
_SUMMED_AT_ONCE = tl.constexpr(512)  # outputs
_PARTS_AT_ONCE = tl.constexpr(8)
_SMALLEST_FAST_GROUP = 16  # the inputs of one tensor-core instruction
_MOST_DECODED = 64  # rows; more take the tiles of a prompt
_FEWEST_CHUNKS = 3  # in a part
_OUTPUTS_IN_FLIGHT = 3 * 64  # that keep a multiprocessor's loads busy in a small batch
# With fewer than 64 outputs, Triton does not use Hopper's matmul, which reads its weights while later code runs.
_CAREFUL = Tile(64, 32, 4, 2)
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
    IN_TURN: tl.constexpr,  # whether one program takes all parts
) -> None:
    # Programs that run together take the same outputs of different rows, and so find their weights in L2.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    real, chunks = (output < outputs)[:, None], tl.cdiv(depth, CHUNK)
    inputs, total = x + (row * stride)[None, :], tl.zeros((OUTPUTS, ROWS), tl.float32)
    for turn in range(splits if IN_TURN else 1):
        split = tl.program_id(2) + turn
        begin, end = split * chunks // splits, (split + 1) * chunks // splits
        y = coded_product(
            (inputs, (row < rows)[None, :], output, outputs, depth, groups, begin, end),
            codes, scales, zeros, mins, super_scales, super_mins,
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
                level = code_at(codes, outputs, depth, output[:, None], chosen[None, :], real, BITS).to(value.dtype)
                kept = tl.where(tl.abs(value.to(tl.float32)) >= threshold, value, 0.0)
                y = tl.dot(level, kept, y, input_precision="ieee")
        if GROUP is None:
            y *= tl.load(scales + output[:, None], real, 0.0).to(tl.float32)
        total = total + y if IN_TURN else y
    if tl.num_programs(2) > 1:
        part = parts + ((tl.program_id(2) * rows + row) * outputs)[None, :] + output[:, None]
        tl.store(part, total, real & (row < rows)[None, :])
    else:
        ending = (residual, out, residual_stride, activation, gated, biased, added)
        finish(tl.trans(total), row[:, None], tl.program_id(1), rows, outputs, bias, ending)


@triton.jit(do_not_specialize=_SWITCHES)
def _sum_parts(
    parts: tl.tensor,
    steps: tl.tensor,  # these two are None unless the parts lack them
    scales: tl.tensor,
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
            part = tl.load(parts + (split * rows + row) * outputs + output, (output < outputs) & (split < splits), 0)
            y += part.to(tl.float32)
    if steps is not None:
        y = y * tl.load(steps + row) * tl.load(scales + output, output < outputs, 0.0).to(tl.float32)
    ending = (residual, out, residual_stride, activation, gated, biased, added)
    finish(y, row, tl.program_id(1), rows, outputs, bias, ending)


def takes_bytes(rounding: Rounding | None, rows: int, dtype: torch.dtype, chip: Chip, invariant: bool) -> bool:
    """Whether the product goes to the 8-bit tensor cores. If not, the 16-bit ones get what rounding leaves."""
    if rounding is None or rounding.steps == "span":
        return False
    if rounding.dtype.is_floating_point and (not chip.has_fp8 or dtype == torch.float32):
        return False
    # Listing outliers pays only where arithmetic is the limit, and lets batch mates change the order of a sum.
    return rounding.outliers is None or (rows > _MOST_DECODED and not invariant)


def choose_tile(rows: int, dtype: torch.dtype, group: int | None, as_bytes: bool, chip: Chip, careful: bool) -> Tile:
    if dtype == torch.float32 or (group or 0) % _SMALLEST_FAST_GROUP:
        return Tile(16, 32 if careful else 64, 4, 2)
    if careful:
        return _CAREFUL
    if as_bytes and rows > _MOST_DECODED:
        return chip.table.tiles["8-bit matmul"]
    return chip.tile_for("quantized matmul", rows)


def aligned(x: Tensor) -> Tensor:
    width = x.shape[1]
    if width % ALIGNED or x.stride(0) % ALIGNED or x.storage_offset() % ALIGNED:
        return functional.pad(x, (0, round_up(width, ALIGNED) - width))
    return x


def coded_matmul(
    x: Tensor,
    matrix: CodedMatrix,
    activation: Activation,
    residual: Tensor | None,
    chip: Chip,
    invariant: bool,
    careful: bool,
) -> Tensor:
    """If `careful`, every batch runs one tile, and no sum is split."""
    coding, tensors, x = matrix.coding, matrix.tensors, aligned(x)
    (rows, depth), (groups, outputs) = x.shape, tensors["scales"].shape
    as_bytes = takes_bytes(coding.rounding, rows, x.dtype, chip, invariant or careful)
    tile = choose_tile(rows, x.dtype, coding.group, as_bytes, chip, careful)
    grid = (triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.columns))
    wanted = _OUTPUTS_IN_FLIGHT * chip.multiprocessors // outputs
    splits = max(min(wanted, triton.cdiv(depth, CHUNK.value) // _FEWEST_CHUNKS), 1)
    fills_the_gpu = rows > _MOST_DECODED and math.prod(grid) >= 0.75 * chip.multiprocessors
    if careful or (fills_the_gpu and not invariant):
        splits = 1
    apart = splits > 1 and not fills_the_gpu

    out = x.new_empty((1, ALIGNED) if apart else (rows, outputs // (1 + matrix.gated)))
    parts = torch.empty((splits, rows, outputs) if apart else (1,), dtype=torch.float32, device=x.device)
    added = out if residual is None or apart else aligned(residual)  # a pointer that is None would make another binary
    rounded = Rounded(x)
    if coding.rounding:
        rounded = round_rows(x, coding.rounding, tensors.get("input_step"), as_bytes, tile.rows)
    listed = rounded.outliers is not None
    _coded_matmul[(*grid, splits if apart else 1)](
        *(*rounded, x if listed else None, tensors["codes"], *map(tensors.get, SIDES)),
        *(parts, tensors.get("bias", out), added, out),
        *(rounded.values.stride(0), x.stride(0), added.stride(0), depth, outputs, groups, rows, splits),
        *(*_switches(matrix, activation, residual), coding.rounding.outliers if coding.rounding and listed else None),
        *(*decoding(coding, x.dtype), tile.rows, tile.columns, splits > 1 and not apart),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # or a part's last product and its sum would be one operation only when taken in turn
    )
    if apart:
        return finish_parts(parts, matrix, activation, residual, x.dtype)
    return out if out.shape[1] == matrix.width else out[:, : matrix.width]


def finish_parts(
    parts: Tensor,  # [splits, rows, outputs]
    matrix: CodedMatrix,
    activation: Activation,
    residual: Tensor | None,
    dtype: torch.dtype,
    steps: Tensor | None = None,  # if given, these and the weight's scales multiply the sum
) -> Tensor:
    (splits, rows, outputs), tensors = parts.shape, matrix.tensors
    out = parts.new_empty((rows, outputs // (1 + matrix.gated)), dtype=dtype)
    added = out if residual is None else aligned(residual)
    _sum_parts[rows, triton.cdiv(outputs, _SUMMED_AT_ONCE.value)](
        *(parts, steps, None if steps is None else tensors["scales"], tensors.get("bias", out), added, out),
        *(added.stride(0), outputs, rows, splits, *_switches(matrix, activation, residual)),
        enable_fp_fusion=False,
    )
    return out if out.shape[1] == matrix.width else out[:, : matrix.width]


def _switches(matrix: CodedMatrix, activation: Activation, residual: Tensor | None) -> tuple[int, ...]:
    return ACTIVATIONS.index(activation), int(matrix.gated), int("bias" in matrix.tensors), int(residual is not None)
