"""Draws a token from each row of logits, as reference/sampling.py defines it, without sorting.

A program walks one row several times, a chunk at a time and in float32. Top-k and top-p each become the lowest logit
that they keep, which is found by bisection. The draw picks a chunk by the chunks' masses, then a token within it.
"""

import triton
import triton.language as tl
from torch import Tensor

CHUNK = 8192
WARPS = 16
_EDITS_AT_ONCE = tl.constexpr(256)


@triton.jit(do_not_specialize=["starts", "ids", "offsets", "repeated"])
def _edit(
    logits: tl.tensor,
    settings: tl.tensor,
    starts: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    repeated: tl.tensor,
    stride: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    penalty, end = tl.load(settings + row * 6 + 4), tl.load(starts + row + 1)
    for first in range(tl.load(starts + row), end, _EDITS_AT_ONCE):
        edit = first + tl.arange(0, _EDITS_AT_ONCE)
        logit = logits + row * stride + tl.load(ids + edit, edit < end, 0)
        old = tl.load(logit, edit < end, 0.0)
        new = tl.where(
            tl.load(repeated + edit, edit < end, 0) != 0, tl.where(old > 0, old / penalty, old * penalty), old
        )
        tl.store(logit, new + tl.load(offsets + edit, edit < end, 0.0), edit < end)


@triton.jit
def load_chunk(row: tl.tensor, first: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    ids = first + tl.arange(0, CHUNK)
    return tl.load(row + ids, ids < VOCABULARY, -float("inf")).to(tl.float32)


@triton.jit
def best_after(
    row: tl.tensor, value: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logit and token that follow these, by falling logit and then rising token. NaN counts as infinity."""
    best, where = tl.full((CHUNK,), -float("inf"), tl.float32), tl.full((CHUNK,), VOCABULARY, tl.int32)
    for first in range(0, VOCABULARY, CHUNK):
        ids, x = first + tl.arange(0, CHUNK), load_chunk(row, first, VOCABULARY, CHUNK)
        x = tl.where(x == x, x, float("inf"))
        better = ((x < value) | ((x == value) & (ids > token))) & ((x > best) | (where >= VOCABULARY))
        best, where = tl.where(better, x, best), tl.where(better, ids, where)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, where, VOCABULARY))


@triton.jit
def _lowest_kept(
    row: tl.tensor,
    floor: tl.tensor,  # lower logits are already out
    peak: tl.tensor,
    sharpness: tl.tensor,
    wanted: tl.tensor,  # a count, or with BY_MASS a share of the mass
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The highest logit at which the tokens from the best down to it make up what is wanted.

    Both bounds move on to logits that occur, so each pass rules out at least one, and most rule out half.
    """
    low, high, middle, opening = -float("inf"), peak, tl.maximum(floor, -3.0e38), True
    while low < high:
        amount = tl.zeros((CHUNK,), tl.float32)
        above, below = tl.full((CHUNK,), float("inf"), tl.float32), tl.full((CHUNK,), -float("inf"), tl.float32)
        for first in range(0, VOCABULARY, CHUNK):
            x = load_chunk(row, first, VOCABULARY, CHUNK)
            amount += tl.where(x >= middle, tl.exp((x - peak) * sharpness) if BY_MASS else 1.0, 0.0)
            above = tl.minimum(above, tl.where(x >= middle, x, float("inf")))
            below = tl.maximum(below, tl.where(x >= middle, -float("inf"), x))
        reached = tl.sum(amount)
        if BY_MASS:
            wanted = tl.where(opening, wanted * reached, wanted)
        enough = opening | (reached >= wanted)
        low, high = tl.where(enough, tl.min(above), low), tl.where(enough, high, tl.max(below))
        middle = low * 0.5 + high * 0.5
        middle, opening = tl.where(middle > low, middle, high), False
    return low


@triton.jit
def _weigh(x: tl.tensor, floor: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    weights = tl.exp((x - peak) * sharpness)
    return tl.where((x >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Where the running sum passes the target. If rounding keeps it short, the last index that has weight."""
    index = tl.arange(0, COUNT)
    last = tl.max(tl.where(weights > 0, index, 0))
    return tl.min(tl.where((tl.cumsum(weights, 0) > target) & (weights > 0), index, last))


@triton.jit
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, own = logits + index * stride, settings + index * 6
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    peak, token = best_after(row, float("inf"), -1, VOCABULARY, CHUNK)
    if tl.abs(peak) == float("inf"):
        token = -1
    elif temperature > 0:
        sharpness, floor = 1 / temperature, -float("inf")
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = _lowest_kept(row, floor, peak, sharpness, top_k, False, VOCABULARY, CHUNK)
        if top_p < 1:
            floor = _lowest_kept(row, floor, peak, sharpness, top_p, True, VOCABULARY, CHUNK)
        chunks, masses = tl.arange(0, CHUNKS), tl.zeros((CHUNKS,), tl.float32)
        for first in range(0, VOCABULARY, CHUNK):
            weights = _weigh(load_chunk(row, first, VOCABULARY, CHUNK), floor, peak, sharpness, min_p)
            masses = tl.where(chunks == first // CHUNK, tl.sum(weights), masses)
        target = tl.load(own + 5) * tl.sum(masses)
        chunk = _first_past(masses, target, CHUNKS)
        weights = _weigh(load_chunk(row, chunk * CHUNK, VOCABULARY, CHUNK), floor, peak, sharpness, min_p)
        token = chunk * CHUNK + _first_past(weights, target - tl.sum(tl.where(chunks < chunk, masses, 0.0)), CHUNK)
    tl.store(tokens + index, token)


def edit(logits: Tensor, settings: Tensor, starts: Tensor, ids: Tensor, offsets: Tensor, repeated: Tensor) -> None:
    """In place, on float32 logits. The columns are those of `SamplingBatch`, in 32 bits."""
    _edit[(len(logits),)](logits, settings, starts, ids, offsets, repeated, logits.stride(0))


def sample(logits: Tensor, settings: Tensor, tokens: Tensor) -> None:
    rows, vocabulary = logits.shape
    chunks = max(triton.next_power_of_2(triton.cdiv(vocabulary, CHUNK)), 2)
    _sample[(rows,)](logits, settings, tokens, logits.stride(0), vocabulary, CHUNK, chunks, num_warps=WARPS)
