"""Causal attention over the paged cache, for prefill and decode in one batch.

Layout. The cache is [blocks, KV heads, block size, head size], contiguous. A program takes one item of
attention_work.py and one KV head. Its rows are that head's query heads for each of the item's tokens, so they all
share each load of keys and values. Head sizes are padded to a power of two in registers only.

Order. Keys are taken in spans at absolute positions, with an online softmax in base 2 and float32. A span that a row
cannot see leaves its sums as they are. Slots outside the item's keys may hold NaN, and are never loaded. The splits
of one row are merged in the order of their items. A head's sink starts the softmax of the item that has a row's key 0.

A latent cache has no values. Its keys are read in two parts, the latent, which is the value too, and the rotary key.

8-bit keys and values become the queries' type in registers, exactly, with the even channels before the odd ones. A
token's steps multiply its score and its weight; static steps multiply the query and the result. What goes into a 16-bit
operand is scaled first, so that float16 neither overflows nor underflows.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.kernels.attention_work import FIELDS, Work, list_work
from tokenloom_worker.ops.cuda.kernels.eight_bits import largest
from tokenloom_worker.ops.cuda.kernels.levels import byte_levels, deinterleave, interleave, reader
from tokenloom_worker.ops.interface import AttentionRule, LayerCache

_LOG2_E = tl.constexpr(math.log2(math.e))
_MERGED_AT_ONCE = tl.constexpr(16)
_RESIDENT = 4  # programs for each multiprocessor, where the number of items is not known


@triton.jit
def _read(at: tl.tensor, wanted: tl.tensor, dtype: tl.constexpr, READER: tl.constexpr, E4M3: tl.constexpr) -> tl.tensor:
    stored = tl.load(at, wanted, 0)
    return stored if READER is None else byte_levels(stored, dtype, READER, E4M3)


@triton.jit(do_not_specialize=["block_ids", "window"])
def _attend(
    items: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    token_scales: tl.tensor,  # or None
    static_scales: tl.tensor,  # or None
    block_ids: tl.tensor,
    slopes: tl.tensor,  # or None
    sinks: tl.tensor,  # or None
    out: tl.tensor,
    parts: tl.tensor,  # [items, heads, head size] float32 results of splits; None if every item is whole
    masses: tl.tensor,  # [items, heads] the logarithm of each part's weight
    scale: tl.tensor,
    window: tl.tensor,  # or None
    cap: tl.tensor,  # or None
    stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    READER: tl.constexpr,  # of an 8-bit cache, which then comes as words
    E4M3: tl.constexpr,
    ROTARY: tl.constexpr,  # in a latent cache, the elements of a key that follow the first SIZE; else 0
    PADDED_ROTARY: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    kv_head, rows = tl.program_id(1), tl.arange(0, ROWS)
    token, member = rows // TILE_HEADS, tl.program_id(2) * TILE_HEADS + rows % TILE_HEADS
    head, columns = kv_head * GROUP + member, tl.arange(0, PADDED)[None, :]
    PER_WORD: tl.constexpr = 1 if READER is None else 2
    words = tl.arange(0, PADDED // PER_WORD)[None, :]
    if static_scales is not None:
        key_steps = tl.load(static_scales + kv_head * SIZE + columns, columns < SIZE, 0.0)
        widest = tl.maximum(tl.max(key_steps), 1e-30)
        scale *= widest

    for index in range(tl.program_id(0), tl.load(items), tl.num_programs(0)):
        item = items + (1 + index) * FIELDS
        row, position = (tl.load(item) + token).to(tl.int64), tl.load(item + 2)
        used = (token < tl.load(item + 1)) & (member < GROUP)
        blocks, begin, end = block_ids + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        own = (position + token)[:, None]
        last = own if CAUSAL else tl.maximum(own, tl.load(item + 7) - 1)  # of the keys that each row sees
        if window is not None:
            begin = tl.maximum(begin, position + 1 - window)
        inside = used[:, None] & (columns < SIZE)
        own_query = queries + (row * stride + head * (SIZE + ROTARY))[:, None]
        query = tl.load(own_query + columns, inside, 0.0)
        if ROTARY:
            turning = tl.arange(0, PADDED_ROTARY)[None, :]
            rotary_query = tl.load(own_query + SIZE + turning, used[:, None] & (turning < ROTARY), 0.0)
            if READER is not None:
                rotary_query = deinterleave(rotary_query)
        if static_scales is not None:
            query = (query * (key_steps / widest)).to(query.dtype)
        if READER is not None:
            query = deinterleave(query)
        if slopes is not None:
            slope = tl.load(slopes + head, used, 0.0)[:, None] * _LOG2_E

        peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
        if sinks is not None:
            first = used & (tl.load(item + 4) == 0)
            peak, total = tl.load(sinks + head, first, -float("inf")) * _LOG2_E, first.to(tl.float32)
        mixed = tl.zeros((ROWS, PADDED), tl.float32)
        for span in range(begin // SPAN, (end + SPAN - 1) // SPAN):
            key = span * SPAN + tl.arange(0, SPAN)
            present = (key >= begin) & (key < end)
            page = tl.load(blocks + key // BLOCK_SIZE, present, 0).to(tl.int64) * KV_HEADS + kv_head
            start = ((page * BLOCK_SIZE + key % BLOCK_SIZE) * ((SIZE + ROTARY) // PER_WORD))[:, None]
            stored = start + words
            loaded = present[:, None] & (words < SIZE // PER_WORD)
            seen = _read(keys + stored, loaded, query.dtype, READER, E4M3)
            scores = tl.dot(query, tl.trans(seen), input_precision="ieee") * scale
            if token_scales is not None:
                steps = token_scales + page * (2 * BLOCK_SIZE) + key % BLOCK_SIZE
                scores *= tl.load(steps + BLOCK_SIZE if ROTARY else steps, present, 0.0)[None, :]
            if ROTARY:
                rest = tl.arange(0, PADDED_ROTARY // PER_WORD)[None, :]
                wanted = present[:, None] & (rest < ROTARY // PER_WORD)
                rotary_key = _read(keys + start + SIZE // PER_WORD + rest, wanted, query.dtype, READER, E4M3)
                more = tl.dot(rotary_query, tl.trans(rotary_key), input_precision="ieee") * scale
                scores += more if token_scales is None else more * tl.load(steps, present, 0.0)[None, :]
            if cap is not None:
                scores = cap * (2 / (1 + tl.exp(scores * (-2 / cap))) - 1)
            age = own - key[None, :]
            visible = key[None, :] <= last
            if window is not None:
                visible &= age < window
            if slopes is not None:
                scores -= slope * age.to(tl.float32)
            scores = tl.where(visible, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            weights, rescale = tl.exp2(scores - base[:, None]), tl.exp2(peak - base)
            peak, total = new_peak, total * rescale + tl.sum(weights, 1)
            value = seen if ROTARY else _read(values + stored, loaded, query.dtype, READER, E4M3)
            if token_scales is not None:
                weights *= (tl.load(steps + BLOCK_SIZE, present, 0.0) * largest(E4M3))[None, :]
            mixed = tl.dot(weights.to(value.dtype), value, mixed * rescale[:, None], input_precision="ieee")

        total = tl.where(total == 0, 1.0, total)  # a split before the window; its peak gives it no weight
        mixed *= (1 / (total if token_scales is None else total * largest(E4M3)))[:, None]
        if READER is not None:
            mixed = interleave(mixed)
        if static_scales is not None:
            mixed *= tl.load(static_scales + (KV_HEADS + kv_head) * SIZE + columns, columns < SIZE, 0.0)
        if parts is not None:
            whole, part = tl.load(item + 6) != 0, (head + index * (KV_HEADS * GROUP)).to(tl.int64)
            tl.store(parts + (part * SIZE)[:, None] + columns, mixed, inside & ~whole)
            tl.store(masses + part, peak + tl.log2(total), used & ~whole)
            inside &= whole
        tl.store(out + ((row * (KV_HEADS * GROUP) + head) * SIZE)[:, None] + columns, mixed, inside)


@triton.jit
def _merge(
    items: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    head, columns = tl.program_id(1), tl.arange(0, PADDED)
    for index in range(tl.program_id(0), tl.load(items), tl.num_programs(0)):
        item = items + (1 + index) * FIELDS
        row, first_split, count = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
        peak, total, mixed = -float("inf"), 0.0, tl.zeros((PADDED,), tl.float32)
        for first in range(0, count, _MERGED_AT_ONCE):
            split = first + tl.arange(0, _MERGED_AT_ONCE)
            part = (first_split + split).to(tl.int64) * HEADS + head
            mass = tl.load(masses + part, split < count, -float("inf"))
            inside = (split < count)[:, None] & (columns < SIZE)[None, :]
            results = tl.load(parts + part[:, None] * SIZE + columns[None, :], inside, 0.0)
            new_peak = tl.maximum(peak, tl.max(mass))
            base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            weights, rescale = tl.exp2(mass - base), tl.exp2(peak - base)
            peak, total = new_peak, total * rescale + tl.sum(weights)
            mixed = mixed * rescale + tl.sum(weights[:, None] * results, 0)
        tl.store(out + (row * HEADS + head) * SIZE + columns, mixed / total, columns < SIZE)


@dataclass(frozen=True)
class _Tile:
    rows: int
    span: int
    warps: int
    stages: int


def _choose_tiles(probe: Probe, padded: int, group: int, chip: Chip, invariant: bool) -> tuple[_Tile, _Tile]:
    """For prefill and for decode. They fit the 99 KiB of shared memory that the smaller Ampere and Ada chips have."""
    if padded > 256:  # few rows, since their sums must stay in registers
        narrow = _Tile(16, 16, 4, 1 if probe.dtype == torch.float32 else 3)
        return _Tile(32, 16, 8, 3) if probe.dtype != torch.float32 else narrow, narrow
    span = 32 if padded > 128 else 64
    if probe.dtype == torch.float32:
        return _Tile(16, span // 2, 4, 2), _Tile(16, span // 2, 4, 2)
    # Behind the load of block ids, two buffers of keys take five stages; with Hopper's matmul, three.
    decode = _Tile(min(max(triton.next_power_of_2(group), 16), 32), span, 4, 5)
    rows = 64 if invariant or padded > 128 else 128
    if chip.is_large:
        return _Tile(rows, span, 8 if padded > 128 else rows // 16, 3), decode
    # Widening 8-bit keys takes registers.
    return _Tile(rows, span if rows == 128 and not probe.narrow_cache else span // 2, rows // 16, 5), decode


class _ShapedAttention:
    """For one head shape. If `invariant`, all rows run through one compiled kernel, and no keys are split."""

    def __init__(self, probe: Probe, chip: Chip, invariant: bool) -> None:
        self._probe, self._chip, self._split = probe, chip, not invariant
        self._group = probe.heads // probe.kv_heads
        self._size = probe.cached_latent or probe.head_size  # of a value
        self._padded = padded = max(triton.next_power_of_2(self._size), 16)
        self._prefill, self._decode = _choose_tiles(probe, padded, self._group, chip, invariant)

    def schedule(self, sequences: Sequences, tokens: int) -> Work:
        tile_tokens = max(self._prefill.rows // self._group, 1)
        return list_work(sequences, tokens, tile_tokens, self._split, self._probe.context, self._probe.block_size)

    def __call__(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor:
        probe, work, count = self._probe, Work(*sequences.work), len(sequences.query_counts)
        size, rotary = self._size, probe.head_size - self._size
        out = torch.empty((len(queries), probe.heads * size), dtype=queries.dtype, device=queries.device)
        narrow, e4m3 = cache.keys.itemsize == 1, cache.keys.dtype == torch.float8_e4m3fn
        keys, values = (each.view(torch.int16) if narrow else each for each in (cache.keys, cache.values))

        def attend(items: Tensor, programs: int, tile: _Tile, parts: Tensor | None, masses: Tensor | None) -> None:
            tile_heads = min(self._group, tile.rows)
            _attend[programs, probe.kv_heads, triton.cdiv(self._group, tile_heads)](
                *(items, queries, keys, values, cache.token_scales, cache.static_scales),
                *(sequences.block_ids, rule.slopes, rule.sinks, out, parts, masses),
                *(rule.scale * _LOG2_E.value, rule.window, rule.cap and rule.cap * _LOG2_E.value),
                *(queries.stride(0), probe.kv_heads, self._group),
                *(size, self._padded, probe.block_size, tile.rows, tile_heads, tile.span),
                *(reader(8, "e4m3" if e4m3 else "integer", queries.dtype) if narrow else None, e4m3),
                *(rotary, max(triton.next_power_of_2(rotary), 16), rule.causal),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )

        tiles, splits, merges = (len(items) - 1 for items in work)
        resident = _RESIDENT * self._chip.multiprocessors
        if tiles:
            attend(work.tiles, tiles, self._prefill, None, None)
        if splits:
            parts = torch.empty((splits, probe.heads, size), dtype=torch.float32, device=out.device)
            masses = torch.empty((splits, probe.heads), dtype=torch.float32, device=out.device)
            attend(work.splits, min(splits, max(count, resident // probe.kv_heads)), self._decode, parts, masses)
            if merges:
                programs = min(merges, triton.cdiv(4 * resident, probe.heads))
                _merge[programs, probe.heads](work.merges, parts, masses, out, probe.heads, size, self._padded)
        return out


class Attention:
    """For every head shape of a model. A step lists its work for each of them."""

    def __init__(self, probe: Probe, chip: Chip, invariant: bool) -> None:
        probes = probe.by_head_shape()
        self._shapes = [
            (each.heads * each.head_size, each.kv_heads, each.block_size, each.head_size) for each in probes
        ]
        self._kernels = [_ShapedAttention(each, chip, invariant) for each in probes]

    def schedule(self, sequences: Sequences, tokens: int) -> Sequences:
        work = tuple(items for kernel in self._kernels for items in kernel.schedule(sequences, tokens))
        return sequences._replace(work=work)

    def __call__(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor:
        if (shape := (queries.shape[1], *cache.keys.shape[1:])) not in self._shapes:
            raise ValueError(f"a cache of {list(cache.keys.shape)} is not what these kernels were set up for")
        index, lists = self._shapes.index(shape), len(Work._fields)
        own = sequences._replace(work=sequences.work[index * lists : (index + 1) * lists])
        return self._kernels[index](queries, cache, own, rule)
