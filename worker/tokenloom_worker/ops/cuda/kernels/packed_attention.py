"""Attention within whole texts that lie one after another in a batch. It needs no KV cache.

Layout. A program takes ROWS consecutive queries of one text and head. Text t has the programs from
`starts[t] // ROWS + t` on, which is always enough for it. So the grid follows from the batch's shape, and a program
finds its text by bisection. Head sizes are padded to a power of two in registers only.

Order. Keys are taken in spans from the text's start, with an online softmax in base 2 and float32. Tiles depend on the
head size alone, so a text gets the same bits in any batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.pooling import PackedRule, PackedTexts

_LOG2_E = tl.constexpr(math.log2(math.e))
_SPAN_BYTES = 16 << 10  # of keys, so that two spans of keys and values fit every GPU's shared memory


@triton.jit(do_not_specialize=["starts", "lengths", "texts", "window", "longest"])
def _attend_packed(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,  # or None
    texts: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,  # or None
    longest: tl.tensor,
    stride: tl.tensor,  # of queries and keys
    value_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    program, head = tl.program_id(0), tl.program_id(1)
    text, after = program * 0, program * 0 + texts
    while after - text > 1:
        middle = (text + after) // 2
        reached = tl.load(starts + middle) // ROWS + middle <= program
        text, after = tl.where(reached, middle, text), tl.where(reached, after, middle)
    start, length = tl.load(starts + text), tl.load(lengths + text)
    first = (program - start // ROWS - text) * ROWS
    if first >= length:
        return

    token, columns = first + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    row, inside = (start + token).to(tl.int64)[:, None], (token < length)[:, None] & (columns < SIZE)
    query = tl.load(queries + row * stride + head * SIZE + columns, inside, 0.0)
    peak, total = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, PADDED), tl.float32)
    end = tl.minimum(length, first + ROWS if CAUSAL else first + ROWS - 1 + window)
    for span in range(tl.maximum(first + 1 - window, 0) // ROWS, (end + ROWS - 1) // ROWS):
        key = span * ROWS + tl.arange(0, ROWS)
        key_row, present = (start + key).to(tl.int64)[:, None], (key < length)[:, None] & (columns < SIZE)
        seen = tl.load(keys + key_row * stride + head // GROUP * SIZE + columns, present, 0.0)
        scores = tl.dot(query, tl.trans(seen), input_precision="ieee") * scale
        if cap is not None:
            scores = (2 * tl.sigmoid(scores * (2 / cap)) - 1) * cap
        distance = token[:, None] - key[None, :]
        visible = (key < length)[None, :] & (token < length)[:, None] & (tl.abs(distance) < window)
        if CAUSAL:
            visible &= distance >= 0
        if biases is not None:
            scores += tl.load(biases + head * (2 * longest - 1) + longest - 1 + distance, visible, 0.0)
        scores = tl.where(visible, scores * _LOG2_E, -float("inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        kept, weights = tl.exp2(peak - highest), tl.exp2(scores - highest[:, None])
        peak, total = highest, total * kept + tl.sum(weights, 1)
        held = tl.load(values + key_row * value_stride + head // GROUP * SIZE + columns, present, 0.0)
        mixed = tl.dot(weights.to(held.dtype), held, mixed * kept[:, None], input_precision="ieee")
    tl.store(out + (row * HEADS + head) * SIZE + columns, mixed / total[:, None], inside)


def packed_attention(queries: Tensor, keys: Tensor, values: Tensor, texts: PackedTexts, rule: PackedRule) -> Tensor:
    out, count = torch.empty(queries.shape, dtype=queries.dtype, device=queries.device), len(texts.starts)
    padded = max(triton.next_power_of_2(rule.head_size), 16)
    rows = min(max(_SPAN_BYTES // (padded * queries.itemsize), 16), 64)
    longest = 0 if rule.biases is None else (rule.biases.shape[1] + 1) // 2
    _attend_packed[len(queries) // rows + count, rule.heads](
        *(queries, keys, values, out, texts.starts, texts.lengths, rule.biases, count, rule.scale),
        *(rule.window or 1 << 30, rule.cap, longest, queries.stride(0), values.stride(0)),
        *(rule.heads, queries.shape[1] // keys.shape[1], rule.head_size, padded, rows, rule.causal),
        num_stages=2,
    )
    return out
