"""Cuts a step's attention into items, on the device, so that a captured step serves any lengths.

A sequence with several queries gives one item for each tile of them. One with a single query gives an item for each
split of its keys, and if those are several, an item that merges them. Splits lie at absolute positions: 16 of 256 keys,
then 8 for each doubling of the context. That bounds their number, and no batch mate can move them.

A list of items is [1 + capacity, FIELDS] int32, and starts with its count.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.batch import Sequences

FIELDS = tl.constexpr(8)
_UNIT = tl.constexpr(256)  # keys
_AT_ONCE = tl.constexpr(256)


class Work(NamedTuple):
    tiles: Tensor
    splits: Tensor
    merges: Tensor


def count_splits(keys: int) -> int:
    last = (keys - 1) // int(_UNIT.value)
    doublings = max(last.bit_length() - 4, 0)
    return (last >> doublings) + 8 * doublings + 1


@triton.jit
def _count_items(
    queries: tl.tensor, keys: tl.tensor, TOKENS: tl.constexpr, SPLIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles, and splits as `count_splits` has them."""
    last = (keys - 1) // _UNIT
    doublings = keys * 0
    for power in tl.static_range(4, 23):
        doublings += (last >= 1 << power).to(tl.int32)
    single = (queries == 1) & SPLIT
    return tl.where(single, 0, (queries + TOKENS - 1) // TOKENS), tl.where(
        single, (last >> doublings) + 8 * doublings + 1, 0
    )


@triton.jit
def _split_start(split: tl.tensor) -> tl.tensor:
    return tl.where(split < 8, split, (8 + split % 8) << tl.maximum(split // 8 - 1, 0)) * _UNIT


@triton.jit
def _write(
    item: tl.tensor,
    wanted: tl.tensor,
    row: tl.tensor,  # of the first query
    tokens: tl.tensor,
    position: tl.tensor,  # of the first query
    block_start: tl.tensor,
    begin: tl.tensor,  # keys
    end: tl.tensor,
    whole: tl.tensor,  # whether those are all the keys that the queries see
    bidirectional_count: tl.tensor,
) -> None:
    tl.store(item, row, wanted)
    tl.store(item + 1, tokens, wanted)
    tl.store(item + 2, position, wanted)
    tl.store(item + 3, block_start, wanted)
    tl.store(item + 4, begin, wanted)
    tl.store(item + 5, end, wanted)
    tl.store(item + 6, whole, wanted)
    tl.store(item + 7, bidirectional_count, wanted)


@triton.jit(do_not_specialize=["query_counts", "key_counts", "block_starts", "bidirectional_counts"])
def _list_work(
    query_counts: tl.tensor,
    key_counts: tl.tensor,
    block_starts: tl.tensor,
    bidirectional_counts: tl.tensor,  # or None
    tiles: tl.tensor,
    splits: tl.tensor,
    merges: tl.tensor,
    TOKENS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    sequence, lanes = tl.program_id(0), tl.arange(0, _AT_ONCE)
    row, first_tile, first_split, merge = 0, 0, 0, 0
    for first in range(0, sequence, _AT_ONCE):
        earlier = first + lanes < sequence
        their_queries = tl.load(query_counts + first + lanes, earlier, 0)
        their_keys = tl.load(key_counts + first + lanes, earlier, 1)
        their_tiles, their_splits = _count_items(their_queries, their_keys, TOKENS, SPLIT)
        row += tl.sum(their_queries)
        first_tile += tl.sum(their_tiles)
        first_split += tl.sum(their_splits)
        merge += tl.sum((their_splits > 1).to(tl.int32))

    queries, keys = tl.load(query_counts + sequence), tl.load(key_counts + sequence)
    block_start = tl.load(block_starts + sequence)
    bidirectional_count = 0 if bidirectional_counts is None else tl.load(bidirectional_counts + sequence)
    tile_count, split_count = _count_items(queries, keys, TOKENS, SPLIT)
    for first in range(0, tile_count, _AT_ONCE):
        tile = first + lanes
        skipped = (tile_count - 1 - tile) * TOKENS  # later queries see more keys, so they start first
        tokens, position = tl.minimum(queries - skipped, TOKENS), keys - queries + skipped
        item, seen = tiles + (1 + first_tile + tile) * FIELDS, tl.maximum(position + tokens, bidirectional_count)
        _write(item, tile < tile_count, row + skipped, tokens, position, block_start, 0, seen, 1, bidirectional_count)
    split = tl.maximum(split_count - 1 - lanes, 0)  # the longest start first
    begin, end = _split_start(split), tl.minimum(_split_start(split + 1), keys)
    item = splits + (1 + first_split + lanes) * FIELDS
    _write(item, lanes < split_count, row, 1, keys - 1, block_start, begin, end, (split_count == 1).to(tl.int32), 0)
    if split_count > 1:
        tl.store(merges + (1 + merge) * FIELDS, row)
        tl.store(merges + (1 + merge) * FIELDS + 1, first_split)
        tl.store(merges + (1 + merge) * FIELDS + 2, split_count)
    if sequence == tl.num_programs(0) - 1:
        tl.store(tiles, first_tile + tile_count)
        tl.store(splits, first_split + split_count)
        tl.store(merges, merge + (split_count > 1).to(tl.int32))


def list_work(sequences: Sequences, tokens: int, tile_tokens: int, split: bool, context: int, block_size: int) -> Work:
    """Capacities follow from shapes alone. A list that has none is known to be empty."""
    count, listed_keys = len(sequences.query_counts), len(sequences.block_ids) * block_size
    capacities = [count + (tokens - count) // tile_tokens, 0, 0]
    if split:
        most = min(count * count_splits(context), count + listed_keys // _UNIT.value)
        capacities = [capacities[0] if tokens > count else 0, most, count if count_splits(context) > 1 else 0]
    place = sequences.block_ids.device
    work = Work(*(torch.empty((1 + size, FIELDS.value), dtype=torch.int32, device=place) for size in capacities))
    _list_work[(count,)](*sequences[:3], sequences.bidirectional_counts, *work, tile_tokens, split)
    return work
