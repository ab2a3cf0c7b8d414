"""Multiplies each sorted pair's row by the weight of its expert, in one launch for all experts.

Layout. The pairs' is in routing.py, and the weights are those of the dense matmuls. A group's table has a row for each
expert, which says how far its tensors lie from the first expert's, in units of 16 bytes. A program takes some outputs
of one tile, so an expert without rows is never read.

Order. As in coded_matmul.py, but no sum is split. The result is rounded to the model's type before the activation, as
it is where adapters come between the two, so a row without one gets the same bits either way.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.codes import ALIGNED, SIDES, CodedMatrix, Coding, round_up
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.kernels import coded_matmul as coded
from tokenloom_worker.ops.cuda.kernels.activation import ACTIVATIONS, activate
from tokenloom_worker.ops.cuda.kernels.adapters import adapt
from tokenloom_worker.ops.cuda.kernels.coded_inputs import Rounded, round_rows
from tokenloom_worker.ops.cuda.kernels.coded_layout import CHUNK
from tokenloom_worker.ops.cuda.kernels.coded_matmul import finish
from tokenloom_worker.ops.cuda.kernels.coded_product import DECODING_CONSTANTS, coded_product, decoding
from tokenloom_worker.ops.cuda.kernels.routing import SortedPairs, combine, sort_pairs
from tokenloom_worker.ops.cuda.tiles import Tile
from tokenloom_worker.ops.interface import (
    Activation,
    ExpertAdapters,
    ExpertGroup,
    Experts,
    ExpertWeight,
    HeadMatrices,
    Routes,
)

# A table's columns. One more follows, whose first half is the bits of a static step.
_TENSORS = (*SIDES, "codes", "bias", "order", "shift", "factor")
_SCALES, _ZEROS, _MINS, _SUPER_SCALES, _SUPER_MINS = map(tl.constexpr, range(len(SIDES)))
_CODES, _BIAS, _ORDER, _SHIFT, _FACTOR = map(tl.constexpr, range(len(SIDES), len(_TENSORS)))
_FIELDS = tl.constexpr(len(_TENSORS) + 1)
_UNIT = tl.constexpr(16)  # bytes
_COLUMNS = tl.constexpr(512)
_SWITCHES = ["gathers", "activation", "gated", "biased"]


def with_table(group: ExpertGroup) -> ExpertGroup:
    tensors = [_tensors(weight) for weight in group.weights]
    first, unit = tensors[0], _UNIT.value
    distances = [
        [own[name].data_ptr() - first[name].data_ptr() if name in own else 0 for name in _TENSORS] for own in tensors
    ]
    if any(distance % unit for row in distances for distance in row):
        raise ValueError(f"the tensors of experts must be aligned to {unit} bytes")
    table = torch.tensor([[*(distance // unit for distance in row), 0] for row in distances]).to(first["codes"].device)
    if "input_step" in first:
        _static_scales(table).copy_(torch.cat([own["input_step"] for own in tensors]))
    return replace(group, table=table)


def _tensors(weight: ExpertWeight) -> dict[str, Tensor]:
    matrix, remap = weight
    if isinstance(matrix, CodedMatrix):
        own = dict(matrix.tensors)
    else:
        own = {"codes": matrix.data} | ({} if matrix.bias is None else {"bias": matrix.bias})
    return own | (vars(remap) if remap else {})


def _static_scales(table: Tensor) -> Tensor:
    return table.view(torch.float32)[:, -2]


@triton.jit
def _of_expert(first: tl.tensor, fields: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return first + tl.load(fields + FIELD) * (8 * _UNIT // first.dtype.element_ty.primitive_bitwidth)


@triton.jit(do_not_specialize=["x", "stride", "depth", "gathers"])
def _remap_pairs(
    x: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    table: tl.tensor,
    order: tl.tensor,
    shift: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    depth: tl.tensor,
    gathers: tl.tensor,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    fields, inside = table + tl.load(experts + row) * _FIELDS, columns < depth
    source = x + tl.where(gathers != 0, tl.load(tokens + row), row) * stride
    value = tl.load(source + tl.load(_of_expert(order, fields, _ORDER) + columns, inside, 0), inside, 0.0)
    value = value.to(tl.float32) + tl.load(_of_expert(shift, fields, _SHIFT) + columns, inside, 0.0)
    value *= tl.load(_of_expert(factor, fields, _FACTOR) + columns, inside, 0.0)
    tl.store(out + row * out_stride + columns, value, columns < out_stride)


@triton.jit
def _float_product(
    x: tl.tensor,  # [1, rows] pointers
    own: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    gated: tl.tensor,
) -> tl.tensor:
    """[outputs, rows]"""
    STEP: tl.constexpr = 1024 // x.dtype.element_ty.primitive_bitwidth
    rows = weight + (_stored_row(output, outputs, gated).to(tl.int64) * depth)[:, None]
    total = tl.zeros((output.shape[0], x.shape[1]), tl.float32)
    for first in range(0, depth, STEP):
        column = first + tl.arange(0, STEP)
        left = tl.load(rows + column[None, :], (output < outputs)[:, None] & (column < depth)[None, :], 0.0)
        right = tl.load(x + column[:, None], own & (column < depth)[:, None], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _stored_row(output: tl.tensor, outputs: tl.tensor, gated: tl.tensor) -> tl.tensor:
    """Floats have the gate's rows first, but outputs count as those of codes do: a gate, then what it multiplies."""
    return tl.where(gated != 0, output % 2 * (outputs // 2) + output // 2, output)


@triton.jit(do_not_specialize=["groups", *_SWITCHES])
def _grouped_matmul(
    x: tl.tensor,
    steps: tl.tensor,  # or None
    tiles: tl.tensor,
    tokens: tl.tensor,
    table: tl.tensor,
    codes: tl.tensor,  # these seven are the first expert's; floats stand in for codes
    scales: tl.tensor,  # None for floats
    zeros: tl.tensor,  # this side and the next three may be None
    mins: tl.tensor,
    super_scales: tl.tensor,
    super_mins: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    depth: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    gathers: tl.tensor,  # whether x has a row for each token, and not for each pair
    activation: tl.tensor,
    gated: tl.tensor,
    biased: tl.tensor,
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
    # Programs that run together take the same outputs of different tiles, and so find an expert's weights in L2.
    tile = tiles + tl.program_id(0) * 3
    first, end = tl.load(tile + 1), tl.load(tile + 2)
    if first < end:
        fields, row = table + tl.load(tile) * _FIELDS, (first + tl.arange(0, ROWS)).to(tl.int64)
        source = tl.where(gathers != 0, tl.load(tokens + row, row < end, 0), row)
        inputs, own = x + (source * stride)[None, :], (row < end)[None, :]
        output, weight = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), _of_expert(codes, fields, _CODES)
        if scales is None:
            y = _float_product(inputs, own, weight, output, outputs, depth, gated)
            bias_index = _stored_row(output, outputs, gated)
        else:
            own_scales = _of_expert(scales, fields, _SCALES)
            y = coded_product(
                (inputs, own, output, outputs, depth, groups, 0, tl.cdiv(depth, CHUNK)),
                weight,
                own_scales,
                None if zeros is None else _of_expert(zeros, fields, _ZEROS),
                None if mins is None else _of_expert(mins, fields, _MINS),
                None if super_scales is None else _of_expert(super_scales, fields, _SUPER_SCALES),
                None if super_mins is None else _of_expert(super_mins, fields, _SUPER_MINS),
                BITS,
                E4M3,
                READER,
                ZERO,
                GROUP,
                SHARED,
                WIDE_SCALES,
                SCALES,
                SUPER,
            )
            if steps is not None:
                y *= tl.load(steps + source, row < end, 0.0)[None, :]
            if GROUP is None:
                y *= tl.load(own_scales + output, output < outputs, 0.0).to(tl.float32)[:, None]
            bias_index = output
        if biased:
            y += tl.load(_of_expert(bias, fields, _BIAS) + bias_index, output < outputs, 0.0).to(tl.float32)[:, None]
        rounded = tl.trans(y).to(out.dtype.element_ty).to(tl.float32)
        finish(rounded, row[:, None], tl.program_id(1), end, outputs, out, (out, out, 0, activation, gated, 0, 0))


def mix_experts(
    x: Tensor, routes: Routes, experts: Experts, adapted: ExpertAdapters | None, chip: Chip, careful: bool
) -> Tensor:
    mlp_in, mlp_out, held = experts.mlp_in, experts.mlp_out, len(experts.mlp_in.weights)
    # Twice the mean, since experts are not chosen evenly.
    rows = min(len(x), 2 * routes.experts.numel() // held)
    rows = next((size for size in (16, 64) if rows <= size), rows)
    tiles = [_choose_tile(group, rows, x.dtype, chip, careful) for group in (mlp_in, mlp_out)]
    in_tile, out_tile = (replace(tile, rows=min(each.rows for each in tiles)) for tile in tiles)
    pairs = sort_pairs(routes.experts, range(experts.first, experts.first + held), in_tile.rows, adapted)

    fused = mlp_in.weights[0].matrix.gated or not (experts.gated or adapted)
    wide = _multiply(x, pairs, mlp_in, experts.activation if fused else "none", in_tile, chip, gathers=True)
    if adapted:
        adapt(wide, x.index_select(0, pairs.tokens), pairs.in_entries, adapted.mlp_in, chip)
    if not fused:
        wide = activate(wide, wide.shape[1] // (1 + experts.gated), experts.activation, experts.gated, None)
    results = _multiply(wide, pairs, mlp_out, "none", out_tile, chip, gathers=False)
    if adapted:
        adapt(results, wide, pairs.out_entries, adapted.mlp_out, chip)
    return combine(results, pairs.places, routes.weights)


def linear_heads(
    x: Tensor, matrices: HeadMatrices, slots: Tensor | None, site: Site | None, chip: Chip, careful: bool
) -> Tensor:
    """Each head of each token is a row, whose one expert is that head."""
    group, tokens, heads = matrices.group, len(x), len(matrices.group.weights)
    x = x.reshape(tokens * heads, -1)[:, : matrices.inputs]
    tile = _choose_tile(group, next((size for size in (16, 64) if tokens <= size), tokens), x.dtype, chip, careful)
    adapted = ExpertAdapters(slots.repeat_interleave(heads), site, site) if site and slots is not None else None
    chosen = torch.arange(heads, dtype=torch.int32, device=x.device).repeat(tokens)[:, None]
    pairs = sort_pairs(chosen, range(heads), tile.rows, adapted)
    y = _multiply(x, pairs, group, "none", tile, chip, gathers=True)
    if adapted:
        adapt(y, x.index_select(0, pairs.tokens), pairs.in_entries, adapted.mlp_in, chip)
    return y.index_select(0, pairs.places).view(tokens, -1)


def _coding(group: ExpertGroup) -> Coding | None:
    matrix = group.weights[0].matrix
    return matrix.coding if isinstance(matrix, CodedMatrix) else None


def _takes_bytes(coding: Coding | None, dtype: torch.dtype, chip: Chip) -> bool:
    """The same for any rows, so outliers are never listed."""
    return coding is not None and coded.takes_bytes(coding.rounding, 0, dtype, chip, invariant=True)


def _choose_tile(group: ExpertGroup, rows: int, dtype: torch.dtype, chip: Chip, careful: bool) -> Tile:
    coding = _coding(group)
    as_bytes = _takes_bytes(coding, dtype, chip)
    if as_bytes and coding and coding.levels == "e4m3":  # a taller tile would spill registers
        rows = min(rows, 64)
    return coded.choose_tile(rows, dtype, coding.group if coding else None, as_bytes, chip, careful)


def _multiply(
    x: Tensor,
    pairs: SortedPairs,
    group: ExpertGroup,
    activation: Activation,
    tile: Tile,
    chip: Chip,
    gathers: bool,
) -> Tensor:
    assert group.table is not None
    (matrix, remap), tensors, coding = group.weights[0], _tensors(group.weights[0]), _coding(group)
    rows, static_scales = len(pairs.tokens), None
    if remap:
        remapped = x.new_empty((rows, round_up(matrix.depth, ALIGNED)))
        _remap_pairs[rows, triton.cdiv(remapped.shape[1], _COLUMNS.value)](
            *(x, pairs.tokens, pairs.experts, group.table, remap.order, remap.shift, remap.factor, remapped),
            *(x.stride(0), remapped.stride(0), matrix.depth, int(gathers)),
        )
        x, gathers = remapped, False
    if "input_step" in tensors:  # each expert has its own, so a token is rounded for each
        static_scales = _static_scales(group.table).index_select(0, pairs.experts)
        x, gathers = x.index_select(0, pairs.tokens) if gathers else x, False
    x = coded.aligned(x)
    rounded = Rounded(x)
    if coding and coding.rounding:
        to_bytes = _takes_bytes(coding, x.dtype, chip)
        rounded = round_rows(x, coding.rounding, static_scales, to_bytes, tile.rows)

    depth, outputs = (x.shape[1], tensors["scales"].shape[1]) if coding else (matrix.depth, len(tensors["codes"]))
    out = x.new_empty((rows, outputs // (1 + matrix.gated)))
    _grouped_matmul[len(pairs.tiles), triton.cdiv(outputs, tile.columns)](
        *(rounded.values, rounded.steps, pairs.tiles, pairs.tokens, group.table),
        *(tensors["codes"], *map(tensors.get, SIDES), tensors.get("bias", out), out),
        *(rounded.values.stride(0), depth, outputs, len(tensors["scales"]) if coding else 0),
        *(int(gathers), ACTIVATIONS.index(activation), int(matrix.gated), int("bias" in tensors)),
        *(decoding(coding, x.dtype) if coding else [None] * DECODING_CONSTANTS),
        *(tile.rows, tile.columns),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    return out[:, : matrix.width]
