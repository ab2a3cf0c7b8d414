"""Causal attention over the paged cache, for prefill and decode in one batch.

Layout. The cache is [blocks, KV heads, block size, head size], contiguous. A program takes one item of
attention_work.py and one KV head. Its rows are that head's query heads for each of the item's tokens, so they all
share each load of keys and values. Head sizes are padded to a power of two in registers only.

Order. Keys are taken in spans at absolute positions, with an online softmax in base 2 and float32. A span that a row
cannot see leaves its sums as they are, and one that all rows see needs no mask. The compiler may fuse no operations, so
neither changes a bit. Slots outside the item's keys may hold NaN, and are never loaded. A row's splits are merged in
the order of their keys. A head's sink starts the softmax of the item that has a row's key 0.

On Hopper, the copy engine (TMA) brings a prompt's keys and values if a span lies within one block.

A latent cache has no values. Its keys are read in two parts, the latent, which is the value too, and the rotary key.

8-bit keys and values become the queries' type in registers, exactly, with the even channels before the odd ones. A
token's steps multiply its score and its weight; static steps multiply the query and the result. What goes into a 16-bit
operand is scaled first, so that float16 neither overflows nor underflows.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.kernels.attention_work import FIELDS, Work, list_work
from tokenloom_worker.ops.cuda.kernels.eight_bits import largest
from tokenloom_worker.ops.cuda.kernels.levels import byte_levels, deinterleave, interleave, reader
from tokenloom_worker.ops.cuda.tiles import Tile
from tokenloom_worker.ops.interface import AttentionRule, LayerCache

_LOG2_E = tl.constexpr(math.log2(math.e))
_MERGED_AT_ONCE = tl.constexpr(16)
_NO_WINDOW = 1 << 30
_RESIDENT = 4  # programs for each multiprocessor, where the number of items is not known


@triton.jit
def _read(at: tl.tensor, wanted: tl.tensor, dtype: tl.constexpr, READER: tl.constexpr, E4M3: tl.constexpr) -> tl.tensor:
    stored = tl.load(at, wanted, 0)
    return stored if READER is None else byte_levels(stored, dtype, READER, E4M3)


@triton.jit(do_not_specialize=["block_ids", "window", "causal"])
def _attend(
    items: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,  # these two are descriptors if TMA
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
    window: tl.tensor,
    causal: tl.tensor,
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
    TMA: tl.constexpr,
    MASKS_ALL: tl.constexpr,  # before Hopper, a branch would send the weights through shared memory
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
    SCALED_LATE: tl.constexpr = cap is None and slopes is None  # in one operation with taking the peak off
    late = scale if SCALED_LATE else 1.0

    for index in range(tl.program_id(0), tl.load(items), tl.num_programs(0)):
        item = items + (1 + index) * FIELDS
        row, position = (tl.load(item) + token).to(tl.int64), tl.load(item + 2)
        used = (token < tl.load(item + 1)) & (member < GROUP)
        blocks, begin, end = block_ids + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        own, ahead = (position + token)[:, None], tl.where(causal != 0, 0, tl.load(item + 7))
        begin = tl.maximum(begin, position + 1 - window)
        all_see_from, all_see_to = position + tl.load(item + 1) - window, tl.maximum(position + 1, ahead)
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
            if TMA:
                block = tl.load(blocks + span * SPAN // BLOCK_SIZE)
                first_key = (block * KV_HEADS + kv_head) * BLOCK_SIZE + span * SPAN % BLOCK_SIZE
                seen = load_ragged(keys, first_key, tl.minimum(end - span * SPAN, SPAN), [0, 0])
            else:
                present = (key >= begin) & (key < end)
                page = tl.load(blocks + key // BLOCK_SIZE, present, 0).to(tl.int64) * KV_HEADS + kv_head
                start = ((page * BLOCK_SIZE + key % BLOCK_SIZE) * ((SIZE + ROTARY) // PER_WORD))[:, None]
                stored = start + words
                loaded = present[:, None] & (words < SIZE // PER_WORD)
                seen = _read(keys + stored, loaded, query.dtype, READER, E4M3)
            scores = tl.dot(query, tl.trans(seen), input_precision="ieee")
            if token_scales is not None:
                steps = token_scales + page * (2 * BLOCK_SIZE) + key % BLOCK_SIZE
                scores *= tl.load(steps + BLOCK_SIZE if ROTARY else steps, present, 0.0)[None, :]
            if ROTARY:
                rest = tl.arange(0, PADDED_ROTARY // PER_WORD)[None, :]
                wanted = present[:, None] & (rest < ROTARY // PER_WORD)
                rotary_key = _read(keys + start + SIZE // PER_WORD + rest, wanted, query.dtype, READER, E4M3)
                more = tl.dot(rotary_query, tl.trans(rotary_key), input_precision="ieee")
                scores += more if token_scales is None else more * tl.load(steps, present, 0.0)[None, :]
            if not SCALED_LATE:
                scores *= scale
            if cap is not None:
                scores = cap * (2 / (1 + tl.exp(scores * (-2 / cap))) - 1)
            if slopes is not None:
                scores -= slope * (own - key[None, :]).to(tl.float32)
            if MASKS_ALL or (span * SPAN < all_see_from) | ((span + 1) * SPAN > all_see_to):
                visible = (key[None, :] < tl.maximum(own + 1, ahead)) & (key[None, :] > own - window)
                scores = tl.where(visible, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * late)
            base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            weights, rescale = tl.exp2(tl.fma(scores, late, -base[:, None])), tl.exp2(peak - base)
            peak, total = new_peak, total * rescale + tl.sum(weights, 1)
            if TMA:
                value = load_ragged(values, first_key, tl.minimum(end - span * SPAN, SPAN), [0, 0])
            else:
                value = seen if ROTARY else _read(values + stored, loaded, query.dtype, READER, E4M3)
            if token_scales is not None:
                weights *= (tl.load(steps + BLOCK_SIZE, present, 0.0) * largest(E4M3))[None, :]
            mixed = tl.dot(weights.to(value.dtype), value, mixed * rescale[:, None], input_precision="ieee")

        total = tl.where(total == 0, 1.0, total)  # a split with no key to see; its peak gives it no weight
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


def _choose_tiles(probe: Probe, padded: int, group: int, chip: Chip) -> tuple[Tile, Tile]:
    """For prompts and for decoded rows: the table's, or smaller ones where those would not fit the registers.

    Those fit the 99 KiB of shared memory that the smaller Ampere and Ada chips have.
    """
    if padded > 256:
        narrow = Tile(16, 16, 4, 1 if probe.dtype == torch.float32 else 3)
        return Tile(32, 16, 8, 3) if probe.dtype != torch.float32 else narrow, narrow
    if probe.dtype == torch.float32:
        return (small := Tile(16, 16 if padded > 128 else 32, 4, 2)), small
    prompt, decode = chip.table.tiles["prompt attention"], chip.table.tiles["decode attention"]
    decode = replace(decode, rows=max(min(triton.next_power_of_2(group), 32), decode.rows))
    if padded > 128:
        return Tile(64, 32, 8, 3) if chip.is_large else Tile(64, 16, 4, 5), Tile(decode.rows, 32, 4, 5)
    # Widening 8-bit keys takes registers.
    return replace(prompt, columns=32) if probe.narrow_cache and not chip.is_large else prompt, decode


class _ShapedAttention:
    """For one head shape."""

    def __init__(self, probe: Probe, chip: Chip) -> None:
        self._probe, self._chip = probe, chip
        self._group = probe.heads // probe.kv_heads
        self._size = probe.cached_latent or probe.head_size  # of a value
        self._padded = padded = max(triton.next_power_of_2(self._size), 16)
        self._prefill, self._decode = _choose_tiles(probe, padded, self._group, chip)
        plain = probe.head_size == padded <= 256 and probe.cache.dtype.itemsize == 2
        self.tma = chip.is_large and plain and probe.block_size >= self._prefill.columns

    def schedule(self, sequences: Sequences, tokens: int) -> Work:
        tile_tokens = max(self._prefill.rows // self._group, 1)
        return list_work(sequences, tokens, tile_tokens, self._probe.context, self._probe.block_size)

    def __call__(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor:
        probe, work, count = self._probe, Work(*sequences.work), len(sequences.query_counts)
        size, rotary = self._size, probe.head_size - self._size
        out = torch.empty((len(queries), probe.heads * size), dtype=queries.dtype, device=queries.device)
        narrow, e4m3 = cache.keys.itemsize == 1, cache.keys.dtype == torch.float8_e4m3fn
        keys, values = (each.view(torch.int16) if narrow else each for each in (cache.keys, cache.values))

        def attend(items: Tensor, programs: int, tile: Tile, parts: Tensor | None, masses: Tensor | None) -> None:
            tile_heads, tma = min(self._group, tile.rows), self.tma and parts is None
            stored = [
                create_ragged_descriptor(each.view(-1, size), [tile.columns, size]) if tma else each
                for each in (keys, values)
            ]
            _attend[programs, probe.kv_heads, triton.cdiv(self._group, tile_heads)](
                *(items, queries, *stored, cache.token_scales, cache.static_scales),
                *(sequences.block_ids, rule.slopes, rule.sinks, out, parts, masses),
                *(max(rule.scale * _LOG2_E.value, 1e-20), rule.window or _NO_WINDOW, int(rule.causal)),
                rule.cap and rule.cap * _LOG2_E.value,
                *(queries.stride(0), probe.kv_heads, self._group),
                *(size, self._padded, probe.block_size, tile.rows, tile_heads, tile.columns),
                *(reader(8, "e4m3" if e4m3 else "integer", queries.dtype) if narrow else None, e4m3),
                *(rotary, max(triton.next_power_of_2(rotary), 16), tma, not self._chip.is_large),
                num_warps=tile.warps,
                num_stages=tile.stages,
                enable_fp_fusion=False,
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

    def __init__(self, probe: Probe, chip: Chip) -> None:
        probes = probe.by_head_shape()
        self._shapes = [
            (each.heads * each.head_size, each.kv_heads, each.block_size, each.head_size) for each in probes
        ]
        self._kernels = [_ShapedAttention(each, chip) for each in probes]

    def retreat(self) -> bool:
        """From now on it does without the copy engine. False if it did already."""
        used = any(kernel.tma for kernel in self._kernels)
        for kernel in self._kernels:
            kernel.tma = False
        return used

    def schedule(self, sequences: Sequences, tokens: int) -> Sequences:
        work = tuple(items for kernel in self._kernels for items in kernel.schedule(sequences, tokens))
        return sequences._replace(work=work)

    def __call__(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor:
        if (shape := (queries.shape[1], *cache.keys.shape[1:])) not in self._shapes:
            raise ValueError(f"a cache of {list(cache.keys.shape)} is not what these kernels were set up for")
        index, lists = self._shapes.index(shape), len(Work._fields)
        own = sequences._replace(work=sequences.work[index * lists : (index + 1) * lists])
        return self._kernels[index](queries, cache, own, rule)
