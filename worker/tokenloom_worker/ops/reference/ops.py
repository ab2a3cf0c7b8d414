"""Every op, written as plainly as torch allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.batch import SamplingBatch, Scores, Sequences, StateIndices
from tokenloom_worker.ops.codes import LARGEST, CodedMatrix, Codes, Remap
from tokenloom_worker.ops.interface import (
    SWIGLU_LIMIT,
    SWIGLU_SLOPE,
    Activation,
    AttentionRule,
    ExpertAdapters,
    ExpertGroup,
    Experts,
    ExpertWeight,
    GateFunction,
    HeadMatrices,
    Inputs,
    LayerCache,
    Matrix,
    Norm,
    Routes,
    RoutingRule,
)
from tokenloom_worker.ops.pooling import PackedRule, PackedTexts, PooledRows, PoolingMode
from tokenloom_worker.ops.recurrent import Convolution, Scan
from tokenloom_worker.ops.reference import pooling, recurrent
from tokenloom_worker.ops.reference.adapters import adapt
from tokenloom_worker.ops.reference.codes import narrow, narrow_words, pack_rows, round_inputs, widen_rows
from tokenloom_worker.ops.reference.experts import group_experts, mix_experts, route
from tokenloom_worker.ops.reference.latent import latent_rotary, linear_heads
from tokenloom_worker.ops.reference.sampling import sample_row

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "clamped_swiglu": lambda x: functional.silu(x.clamp(max=SWIGLU_LIMIT) * SWIGLU_SLOPE) / SWIGLU_SLOPE,
}
_WIDENED_AT_ONCE = 1 << 20  # weights

_MOST_SCORES = 1 << 27  # that attention holds at once; with a mask and grouped heads, torch writes them all out


class ReferenceOps:
    def __init__(self, place: torch.device, activation_dtype: torch.dtype) -> None:
        self._place = place
        self._dtype = activation_dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        data = weight.to(self._place, copy=True, memory_format=torch.contiguous_format)
        bias = None if bias is None else bias.to(self._place, self._dtype, copy=True)
        return Matrix(data, bias, len(weight) // (2 if gated else 1), weight.shape[1], gated)

    def pack_codes(self, codes: Codes, bias: Tensor | None = None, gated: bool = False) -> CodedMatrix:
        tensors = pack_rows(codes) | ({} if bias is None else {"bias": bias.to(self._dtype)})
        return self._place_codes(codes, tensors, gated)

    def _place_codes(self, codes: Codes, tensors: dict[str, Tensor], gated: bool) -> CodedMatrix:
        placed = {
            name: tensor.to(self._place, copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        outputs, depth = codes.codes.shape
        return CodedMatrix(codes.coding, placed, outputs // (2 if gated else 1), depth, gated)

    def group_experts(self, weights: Sequence[ExpertWeight]) -> ExpertGroup:
        return group_experts(weights)

    def allocate_cache(
        self,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        static_scales: Tensor | None = None,
        latent: int | None = None,
    ) -> LayerCache:
        keys = torch.empty(shape, dtype=dtype, device=self._place)
        values = keys[..., :latent] if latent else torch.empty_like(keys)
        if static_scales is not None:
            return LayerCache(keys, values, static_scales=static_scales.to(self._place).contiguous(), latent=latent)
        steps = torch.empty((*shape[:2], 2, shape[2]), device=self._place) if dtype in LARGEST else None
        return LayerCache(keys, values, steps, latent=latent)

    def allocate_words(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.int32, device=self._place)

    def embed(self, ids: Tensor, table: Matrix, residual: Tensor | None = None) -> Tensor:
        rows = functional.embedding(ids, table.data).to(self._dtype)
        return rows if residual is None else rows + residual

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return x + update

    def scale(self, x: Tensor, factor: float, cap: float | None = None) -> Tensor:
        return (x.float() * (factor / cap)).tanh_().mul_(cap).to(x.dtype) if cap else x * factor

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.head_size:
            unit = replace(norm, weight=norm.weight.new_ones(norm.head_size), bias=None, head_size=None)
            heads = torch.unflatten(x[:, : len(norm.weight)].float(), 1, (-1, norm.head_size))
            y = ReferenceOps.norm(self, heads, unit).flatten(1) * norm.weight
            return torch.cat([(y if norm.bias is None else y + norm.bias).to(x.dtype), x[:, y.shape[1] :]], dim=1)
        if norm.center:
            return functional.layer_norm(x.float(), norm.weight.shape, norm.weight, norm.bias, norm.eps).to(x.dtype)
        y = functional.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)
        return (y if norm.bias is None else y + norm.bias).to(x.dtype)

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x + update
        return total, self.norm(total, norm)

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        if matrix.data.dtype == x.dtype:
            y = functional.linear(x, matrix.data, matrix.bias)
        else:  # a piece at a time, so that a 16-bit weight never exists whole in float32
            pieces = matrix.data.split(max(1, _WIDENED_AT_ONCE // matrix.depth))
            y = torch.cat([functional.linear(x, piece.to(x.dtype)) for piece in pieces], dim=1)
            y = y if matrix.bias is None else y + matrix.bias
        return _finish(y, matrix, activation, residual)

    def coded_embed(self, ids: Tensor, table: CodedMatrix, residual: Tensor | None = None) -> Tensor:
        rows = widen_rows(table, ids).to(self._dtype)
        return rows if residual is None else rows + residual

    def coded_linear(
        self, x: Tensor, matrix: CodedMatrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        tensors, rounding, step = matrix.tensors, matrix.coding.rounding, max(1, _WIDENED_AT_ONCE // matrix.depth)
        left = round_inputs(x.float(), rounding, tensors.get("input_step")) if rounding else x.float()
        pieces = (slice(first, first + step) for first in range(0, len(tensors["codes"]), step))
        y = torch.cat([functional.linear(left, widen_rows(matrix, rows)) for rows in pieces], dim=1)
        return _finish((y + tensors["bias"] if "bias" in tensors else y).to(x.dtype), matrix, activation, residual)

    def remap(self, x: Tensor, remap: Remap) -> Tensor:
        return ((x.index_select(1, remap.order) + remap.shift) * remap.factor).to(x.dtype)

    def adapt(self, y: Tensor, x: Tensor | None, slots: Tensor, site: Site) -> Tensor:
        return adapt(y, x, slots, site)

    def activate(self, y: Tensor, activation: Activation, gated: bool) -> Tensor:
        width = y.shape[1] // (2 if gated else 1)
        out = _ACTIVATIONS[activation](y[:, :width])
        return out * _gated_operand(y[:, width:], activation) if gated else out

    def route(self, logits: Tensor, rule: RoutingRule) -> Routes:
        return route(logits, rule)

    def scale_routes(self, routes: Routes, scales: Tensor) -> Routes:
        return Routes(routes.experts, routes.weights * scales[routes.experts])

    def mix_experts(
        self, x: Tensor, routes: Routes, experts: Experts, adapters: ExpertAdapters | None = None
    ) -> Tensor:
        return mix_experts(self, x, routes, experts, adapters)

    def rotary(
        self, qkv: Tensor, positions: Tensor | None, slots: Tensor | None, table: Tensor | None, cache: LayerCache
    ) -> Tensor:
        _, kv_heads, block_size, head_size = cache.keys.shape
        heads = torch.unflatten(qkv, 1, (-1, head_size))
        rotated, values = heads if slots is None else heads[:, :-kv_heads], heads[:, -kv_heads:]
        if table is not None:
            cos, sin = (table if positions is None else table[positions])[:, None].chunk(2, dim=2)
            first, second = rotated[..., : table.shape[1]].float().chunk(2, dim=2)
            pairs = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)
            rotated = torch.cat([pairs.to(qkv.dtype), rotated[..., table.shape[1] :]], dim=2)
        if slots is None:
            return rotated.flatten(1)
        blocks, offsets = slots // block_size, slots % block_size
        for part, (stored, new) in enumerate([(cache.keys, rotated[:, -kv_heads:]), (cache.values, values)]):
            if stored.dtype not in LARGEST:
                stored[blocks, :, offsets] = new.to(stored.dtype)
                continue
            static = None if cache.static_scales is None else cache.static_scales[part]
            words = stored.dtype == torch.int16
            new, steps = narrow_words(new.float(), bool(part)) if words else narrow(new.float(), stored.dtype, static)
            _indexable(stored)[blocks, :, offsets] = _indexable(new)
            if cache.token_scales is not None:
                cache.token_scales[:, :, part][blocks, :, offsets] = steps[..., 0]
        return rotated[:, :-kv_heads].flatten(1)

    def linear_heads(
        self, x: Tensor, matrices: HeadMatrices, slots: Tensor | None = None, site: Site | None = None
    ) -> Tensor:
        return linear_heads(self, x, matrices, slots, site)

    def latent_rotary(
        self,
        absorbed: Tensor,
        queries: Tensor,
        keys: Tensor,
        positions: Tensor | None,
        slots: Tensor,
        table: Tensor,
        cache: LayerCache,
    ) -> Tensor:
        return latent_rotary(absorbed, queries, keys, positions, slots, table, cache)

    def schedule(self, sequences: Sequences, tokens: int) -> Sequences:
        return sequences

    def attention(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor:
        _, _, block_size, head_size = cache.keys.shape
        counts, key_counts, block_starts = torch.stack(sequences[:3]).tolist()
        outputs = []
        for index, (rows, key_count, first) in enumerate(
            zip(queries.split(counts), key_counts, block_starts, strict=True)
        ):
            if not len(rows):
                continue
            blocks = sequences.block_ids[first : first + -(-key_count // block_size)]
            # Cut before use: the slots past the end may hold NaN, which no mask would hide.
            keys, values = (
                _read(cache, part, blocks).transpose(0, 1).flatten(1, 2)[None, :, :key_count].to(queries.dtype)
                for part in range(2)
            )
            positions = torch.arange(key_count, dtype=torch.int32, device=self._place)
            if rule.window:  # blocks before every row's window may have been freed, and hold anything
                expired = positions[:, None] <= key_count - len(rows) - rule.window
                keys, values = keys.masked_fill(expired, 0), values.masked_fill(expired, 0)
            all_heads = rows.unflatten(1, (-1, head_size)).transpose(0, 1)[None]
            at_once = max(_MOST_SCORES // (all_heads.shape[1] * key_count), 1)
            for heads, own in zip(
                all_heads.split(at_once, 2), positions[key_count - len(rows) :].split(at_once), strict=True
            ):
                ages = own[:, None] - positions
                mask = ages >= 0
                if sequences.bidirectional_counts is not None and not rule.causal:
                    mask = mask | (positions < sequences.bidirectional_counts[index])
                mask = mask & (ages < (rule.window or key_count))
                if rule.slopes is not None:
                    mask = torch.where(mask, -rule.slopes[:, None, None] * ages, -math.inf).to(queries.dtype)[None]
                outputs.append(_mix(heads, keys, values, mask, rule)[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def packed_attention(
        self, qkv: Tensor, positions: Tensor | None, table: Tensor | None, texts: PackedTexts, rule: PackedRule
    ) -> Tensor:
        return pooling.packed_attention(*pooling.split_heads(self, qkv, positions, table, rule), texts, rule)

    def pool(self, x: Tensor, rows: PooledRows, modes: Sequence[PoolingMode]) -> Tensor:
        return pooling.pool(x, rows, modes)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, indices: StateIndices) -> Tensor:
        return recurrent.convolve(x, convolution, states, indices)

    def scan(self, x: Tensor, controls: Tensor, rule: Scan, states: Tensor, indices: StateIndices) -> Tensor:
        return recurrent.scan(x, controls, rule, states, indices)

    def gate(self, x: Tensor, gates: Tensor, first: int, function: GateFunction) -> Tensor:
        own = gates[:, first : first + x.shape[1]].double()  # so that it does not show which routine took a row
        return (x * (own.sigmoid() if function == "sigmoid" else _ACTIVATIONS[function](own)).float()).to(x.dtype)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(tuple(parts), dim=1)

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def call(self, function: Callable[..., Tensor], width: int, *inputs: Tensor) -> Tensor:
        return function(*inputs)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return torch.stack([sample_row(row, batch, index) for index, row in enumerate(logits)]).int()

    def score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
        logprobs = logits.float().log_softmax(dim=1)
        top = logprobs.topk(alternatives)
        return Scores(logprobs.gather(1, tokens[:, None].long())[:, 0], top.indices.int(), top.values)

    def record(self, function: Callable[[Inputs], Tensor], largest: Inputs) -> Callable[[Inputs], Tensor]:
        return function


def _finish(y: Tensor, matrix: Matrix | CodedMatrix, activation: Activation, residual: Tensor | None) -> Tensor:
    out = _ACTIVATIONS[activation](y[:, : matrix.width])
    if matrix.gated:  # a GPU pads each half
        out = out * _gated_operand(y[:, y.shape[1] // 2 :][:, : matrix.width], activation)
    return out if residual is None else out + residual


def _gated_operand(up: Tensor, activation: Activation) -> Tensor:
    return up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1 if activation == "clamped_swiglu" else up


def _indexable(levels: Tensor) -> Tensor:
    return levels.view(torch.uint8) if levels.dtype == torch.float8_e4m3fn else levels


def _read(cache: LayerCache, part: int, blocks: Tensor) -> Tensor:
    """The keys of these blocks, or for part 1 the values."""
    stored = cache.values if part else cache.keys
    if stored.dtype not in LARGEST:
        return stored[blocks]
    levels = _indexable(stored)[blocks].view(stored.dtype).float()
    if cache.static_scales is not None:
        return levels * cache.static_scales[part, :, None]
    assert cache.token_scales is not None
    if cache.latent and not part:
        turned = levels[..., cache.latent :] * cache.token_scales[blocks][:, :, 0, :, None]
        return torch.cat([_read(cache, 1, blocks), turned], dim=3)
    return levels * cache.token_scales[blocks][:, :, part, :, None]


def _mix(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, rule: AttentionRule) -> Tensor:
    """[1, heads, tokens, head size] each. The mask says what is visible, or is added to the scores."""
    if not rule.cap and rule.sinks is None:
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=rule.scale, enable_gqa=True)
    keys, values = (each.repeat_interleave(queries.shape[1] // keys.shape[1], 1).float() for each in (keys, values))
    scores = queries.float() @ keys.mT
    scores = (scores * (rule.scale / rule.cap)).tanh() * rule.cap if rule.cap else scores * rule.scale
    scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    if rule.sinks is not None:
        scores = torch.cat([scores, rule.sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    return (scores.softmax(-1)[..., : keys.shape[2]] @ values).to(queries.dtype)
