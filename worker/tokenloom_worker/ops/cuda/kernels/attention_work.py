"""Cuts a step's attention into items, on the device, so that a captured step serves any lengths.

A prompt's rows give one item for each tile of them. A decoded row gives an item for each split of its keys, and if
those are several, an item that merges them. Splits lie at absolute positions: 16 of 256 keys, then 8 for each doubling
of the context. That bounds their number, and no batch mate can move them. Where a sequence has several decoded rows,
each has as many splits as the last, and those past its own keys are empty.

A list of items is [1 + capacity, FIELDS] int32, and starts with its count.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.decoded_rows import EXTRA_DECODED_ROWS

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
def _count_splits(keys: tl.tensor) -> tl.tensor:
    """As `count_splits`."""
    last = tl.maximum(keys - 1, 0) // _UNIT
    doublings = (last[:, None] >= 16 << tl.arange(0, 16)[None, :]).to(tl.int32).sum(1)
    return (last >> doublings) + 8 * doublings + 1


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


@triton.jit(do_not_specialize=["query_counts", "key_counts", "block_starts", "bidirectional_counts", "decoded_counts"])
def _list_work(
    query_counts: tl.tensor,
    key_counts: tl.tensor,
    block_starts: tl.tensor,
    bidirectional_counts: tl.tensor,
    decoded_counts: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    merges: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    sequence, lanes = tl.program_id(0), tl.arange(0, _AT_ONCE)
    row, first_tile, first_split, merge, split_count = 0, 0, 0, 0, 0
    for first in range(0, sequence + 1, _AT_ONCE):
        earlier = first + lanes < sequence
        their_queries = tl.load(query_counts + first + lanes, earlier, 0)
        their_decoded = tl.load(decoded_counts + first + lanes, earlier, 0)
        their_splits = _count_splits(tl.load(key_counts + first + lanes, first + lanes <= sequence, 0))
        row += tl.sum(their_queries)
        first_tile += tl.sum((their_queries - their_decoded + TOKENS - 1) // TOKENS)
        first_split += tl.sum(their_decoded * their_splits)
        merge += tl.sum(tl.where(their_splits > 1, their_decoded, 0))
        split_count += tl.sum(tl.where(first + lanes == sequence, their_splits, 0))

    decoded, block_start = tl.load(decoded_counts + sequence), tl.load(block_starts + sequence)
    queries, keys = tl.load(query_counts + sequence) - decoded, tl.load(key_counts + sequence) - decoded  # the prompt's
    bidirectional_count, tile_count = tl.load(bidirectional_counts + sequence), (queries + TOKENS - 1) // TOKENS
    for first in range(0, tile_count, _AT_ONCE):
        tile = first + lanes
        skipped = (tile_count - 1 - tile) * TOKENS  # later queries see more keys, so they start first
        tokens, position = tl.minimum(queries - skipped, TOKENS), keys - queries + skipped
        item, seen = tiles + (1 + first_tile + tile) * FIELDS, tl.maximum(position + tokens, bidirectional_count)
        _write(item, tile < tile_count, row + skipped, tokens, position, block_start, 0, seen, 1, bidirectional_count)
    split, whole = tl.minimum(lanes, split_count - 1), tl.where(split_count == 1, 1, 0)
    for own in range(decoded):
        end = tl.minimum(_split_start(split + 1), keys + own + 1)
        item, own_row = splits + (1 + first_split + lanes) * FIELDS, row + queries + own
        _write(item, lanes < split_count, own_row, 1, keys + own, block_start, _split_start(split), end, whole, 0)
        if split_count > 1:
            tl.store(merges + (1 + merge) * FIELDS, own_row)
            tl.store(merges + (1 + merge) * FIELDS + 1, first_split)
            tl.store(merges + (1 + merge) * FIELDS + 2, split_count)
            merge += 1
        first_split += split_count
    if sequence == tl.num_programs(0) - 1:
        tl.store(tiles, first_tile + tile_count)
        tl.store(splits, first_split)
        tl.store(merges, merge)


def list_work(sequences: Sequences, tokens: int, tile_tokens: int, context: int, block_size: int) -> Work:
    """Capacities follow from shapes alone. A list that has none is known to be empty."""
    counts, decoded, bidirectional = sequences.query_counts, sequences.decoded_counts, sequences.bidirectional_counts
    count, listed_keys = len(counts), len(sequences.block_ids) * block_size
    if decoded is None:
        decoded = (counts == 1).int()
    if len(decoded):
        rows, tiles = min(tokens, count + EXTRA_DECODED_ROWS), count + tokens // tile_tokens
        splits = rows * count_splits(min(context, listed_keys))
    else:
        decoded, rows, tiles = counts, count, 0
        splits = min(count * count_splits(context), count + listed_keys // _UNIT.value)
    capacities = tiles, splits, rows if count_splits(context) > 1 else 0
    work = Work(*(counts.new_empty((1 + size, FIELDS.value)) for size in capacities))
    bidirectional = torch.zeros_like(counts) if bidirectional is None else bidirectional
    _list_work[(count,)](*sequences[:3], bidirectional, decoded, *work, tile_tokens)
    return work
