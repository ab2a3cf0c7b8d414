"""Chooses each token's experts, sorts the pairs of a token and an expert, and sums a token's results.

Layout. Pairs are sorted by expert, and then by token. Those whose expert another rank holds come last, and are in no
tile. A tile is some consecutive rows of one expert. Only the GPU knows how many there are, so their table has room for
the most that there can be, and the rest of its entries are empty.

Order. A token's result is one float32 sum over its experts, the highest logit first.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops import adapters
from tokenloom_worker.ops.interface import ExpertAdapters, Routes, RoutingRule

_PAIRS = tl.constexpr(1024)  # that a program sorts at once
_TILES = tl.constexpr(128)  # that it lists at once
_COLUMNS = tl.constexpr(512)
_NO_ADAPTER = tl.constexpr(adapters.NO_ADAPTER)


class SortedPairs(NamedTuple):
    """All int32."""

    tiles: Tensor  # [most tiles, 3] an expert, its first row in the tile, and the end of all its rows
    tokens: Tensor  # [rows]
    experts: Tensor  # [rows] counted from the first that is held; 0 for those that are not
    places: Tensor  # [tokens * top_k] each pair's row, or -1 if its expert is not held
    in_entries: Tensor  # [rows] these two are for `adapt`, as slots that count through all experts' entries
    out_entries: Tensor


@triton.jit
def _first_highest(key: tl.tensor, free: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the experts that are `free`: the highest key, and the first that has it."""
    best = tl.max(tl.where(free, key, -float("inf")))
    return best, tl.min(tl.where(free & (key == best), tl.arange(0, EXPERTS), EXPERTS))


@triton.jit
def _in_best_groups(
    key: tl.tensor, count: tl.tensor, groups: tl.tensor, chosen: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    expert = tl.arange(0, EXPERTS)
    group, score, closed = expert // (count // groups), tl.zeros((EXPERTS,), tl.float32), expert < count
    for each in range(groups):
        best, first = _first_highest(key, group == each, EXPERTS)
        second = tl.max(tl.where((group == each) & (expert != first), key, -float("inf")))
        score = tl.where(group == each, best + second, score)
    for _ in range(chosen):
        closed &= group != _first_highest(score, closed, EXPERTS)[1] // (count // groups)
    return (expert < count) & ~closed


@triton.jit(do_not_specialize=["stride", "count", "top_k", "renormalize", "groups", "chosen_groups"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,  # None for a softmax
    experts: tl.tensor,
    weights: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    renormalize: tl.tensor,
    scale: tl.tensor,
    groups: tl.tensor,
    chosen_groups: tl.tensor,
    EXPERTS: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    logit = tl.load(logits + row * stride + expert, expert < count, -float("inf")).to(tl.float32)
    key, allowed = logit, expert < count
    if bias is not None:
        key = tl.sigmoid(logit) + tl.load(bias + expert, allowed, 0.0)
    key, place = tl.where(key != key, float("inf"), key), tl.full((EXPERTS,), -1, tl.int32)
    if bias is not None:
        allowed = _in_best_groups(key, count, groups, chosen_groups, EXPERTS)
    for choice in range(top_k):
        place = tl.where(expert == _first_highest(key, (place < 0) & allowed, EXPERTS)[1], choice, place)
    if bias is None:
        scores = tl.where((place >= 0) | (renormalize == 0), tl.exp(logit - tl.max(key)), 0.0)
        total = tl.sum(scores)
    else:
        scores = tl.where(place >= 0, tl.sigmoid(logit), 0.0)
        total = tl.where(renormalize == 0, 1.0, tl.sum(scores) + 1e-20)
    tl.store(experts + row * top_k + place, expert, place >= 0)
    tl.store(weights + row * top_k + place, scores / total * scale, place >= 0)


def route(logits: Tensor, rule: RoutingRule) -> Routes:
    (rows, count), place = logits.shape, logits.device
    routes = Routes(*(torch.empty((rows, rule.top_k), dtype=t, device=place) for t in (torch.int32, torch.float32)))
    grouped = rule.grouped
    bias, *groups = (grouped.bias, grouped.groups, grouped.chosen_groups) if grouped else (None, 1, 1)
    _route[(rows,)](
        *(
            logits,
            bias,
            *routes,
            logits.stride(0),
            count,
            rule.top_k,
            int(rule.renormalize),
            float(rule.scale),
            *groups,
        ),
        triton.next_power_of_2(count),
        num_warps=1,
    )
    return routes


@triton.jit
def _held_expert(chosen: tl.tensor, pair: tl.tensor, pairs: tl.tensor, first: tl.tensor, held: tl.tensor) -> tl.tensor:
    """`held` stands for any other rank's, and one more for a pair past the end."""
    expert = tl.load(chosen + pair, pair < pairs, 0) - first
    return tl.where(pair < pairs, tl.where((expert >= 0) & (expert < held), expert, held), held + 1)


@triton.jit
def _first_tile(rows_before: tl.tensor, expert: tl.tensor, tile_rows: tl.tensor) -> tl.tensor:
    """Two bounds on the tiles of all earlier experts. From one expert to the next, each grows by enough for its own."""
    return tl.minimum(rows_before // tile_rows + expert, rows_before)


@triton.jit(do_not_specialize=["slots", "pairs", "top_k", "first", "tile_rows", "most_tiles", "in_step", "out_step"])
def _sort_pairs(
    chosen: tl.tensor,
    slots: tl.tensor,  # or None
    tiles: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    places: tl.tensor,
    in_entries: tl.tensor,
    out_entries: tl.tensor,
    pairs: tl.tensor,
    top_k: tl.tensor,
    first: tl.tensor,
    tile_rows: tl.tensor,
    most_tiles: tl.tensor,
    in_step: tl.tensor,  # entries from one expert to the next
    out_step: tl.tensor,
) -> None:
    """A program for each expert that is held, and a last one for all others."""
    expert, held, start = tl.program_id(0), tl.num_programs(0) - 1, 0
    for done in range(0, pairs, _PAIRS):
        start += tl.sum((_held_expert(chosen, done + tl.arange(0, _PAIRS), pairs, first, held) < expert).to(tl.int32))
    end, here = start, expert < held
    for done in range(0, pairs, _PAIRS):
        pair = done + tl.arange(0, _PAIRS)
        own = _held_expert(chosen, pair, pairs, first, held) == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(tokens + row, pair // top_k, own)
        tl.store(experts + row, tl.where(here, expert, 0), own)
        tl.store(places + pair, tl.where(here, row, -1), own)
        if slots is not None:
            slot = tl.load(slots + pair // top_k, own & here, _NO_ADAPTER)
            tl.store(in_entries + row, tl.where(slot < 0, _NO_ADAPTER, expert * in_step + slot), own)
            tl.store(out_entries + row, tl.where(slot < 0, _NO_ADAPTER, expert * out_step + slot), own)
        end = end + tl.sum(own.to(tl.int32))

    first_tile = _first_tile(start, expert, tile_rows)
    count = tl.where(here, _first_tile(end, expert + 1, tile_rows), most_tiles) - first_tile
    for done in range(0, count, _TILES):
        index = done + tl.arange(0, _TILES)
        entry = tiles + (first_tile + index) * 3
        tl.store(entry, expert, index < count)
        tl.store(entry + 1, start + index * tile_rows, index < count)
        tl.store(entry + 2, tl.where(here, end, 0), index < count)


def sort_pairs(chosen: Tensor, held: range, tile_rows: int, adapted: ExpertAdapters | None) -> SortedPairs:
    pairs = chosen.numel()
    most_tiles = min(pairs // tile_rows + len(held), pairs)
    found = SortedPairs(chosen.new_empty((most_tiles, 3)), *(chosen.new_empty(pairs) for _ in range(5)))
    steps = [site.entries.stride(0) // adapters.FIELDS for site in adapted[1:]] if adapted else [0, 0]
    _sort_pairs[(len(held) + 1,)](
        *(chosen.contiguous(), adapted.slots if adapted else None, *found),
        *(pairs, chosen.shape[1], held.start, tile_rows, most_tiles, *steps),
    )
    return found


@triton.jit(do_not_specialize=["top_k"])
def _combine(
    results: tl.tensor, places: tl.tensor, weights: tl.tensor, out: tl.tensor, width: tl.tensor, top_k: tl.tensor
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros((_COLUMNS,), tl.float32)
    for choice in range(top_k):
        place = tl.load(places + token * top_k + choice).to(tl.int64)
        result = tl.load(results + place * width + columns, (columns < width) & (place >= 0), 0.0).to(tl.float32)
        total += result * tl.load(weights + token * top_k + choice, place >= 0, 0.0)
    tl.store(out + token * width + columns, total, columns < width)


def combine(results: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """`results` has a row for each pair. It is contiguous, or a view that leaves out the padding of such rows."""
    (tokens, top_k), padded = weights.shape, results.stride(0)
    out = results.new_empty((tokens, padded))
    _combine[tokens, triton.cdiv(padded, _COLUMNS.value)](results, places, weights.contiguous(), out, padded, top_k)
    return out[:, : results.shape[1]]
