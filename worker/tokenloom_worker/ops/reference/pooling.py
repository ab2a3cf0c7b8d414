"""Attention within packed texts, and pooling."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_worker.ops.interface import LayerCache, Ops
from tokenloom_worker.ops.pooling import PackedRule, PackedTexts, PooledRows, PoolingMode

_QUERIES_AT_ONCE = 256  # so that a long text's scores never exist whole


def split_heads(
    ops: Ops, qkv: Tensor, positions: Tensor | None, table: Tensor | None, rule: PackedRule
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotated queries, rotated keys, and values."""
    width = rule.heads * rule.head_size
    rotating, values = qkv.tensor_split([(qkv.shape[1] + width) // 2], dim=1)
    if table is not None:
        nothing = qkv.new_empty(0, 1, 16, rule.head_size)  # `rotary` reads only its shape
        rotating = ops.rotary(rotating, positions, None, table, LayerCache(nothing, nothing))
    return rotating[:, :width], rotating[:, width:], values


def packed_attention(queries: Tensor, keys: Tensor, values: Tensor, texts: PackedTexts, rule: PackedRule) -> Tensor:
    def by_head(x: Tensor) -> Tensor:  # [heads, tokens, head size]
        heads = torch.unflatten(x.float(), 1, (-1, rule.head_size)).transpose(0, 1)
        return heads.repeat_interleave(rule.heads // len(heads), 0)

    results = []
    for text in zip(*(each.split(texts.lengths.tolist()) for each in (queries, keys, values)), strict=True):
        own_queries, own_keys, own_values = map(by_head, text)
        positions = torch.arange(len(text[0]), device=queries.device)
        for rows in positions.split(_QUERIES_AT_ONCE):
            distances = rows[:, None] - positions
            scores = own_queries[:, rows] @ own_keys.mT * rule.scale
            if rule.cap:
                scores = (scores / rule.cap).tanh() * rule.cap
            if rule.biases is not None:
                scores = scores + rule.biases[:, rule.biases.shape[1] // 2 + distances]
            hidden = (distances.abs() >= (rule.window or len(positions))) | ((distances < 0) & rule.causal)
            results.append((scores.masked_fill(hidden, -math.inf).softmax(-1) @ own_values).transpose(0, 1).flatten(1))
    return torch.cat(results).to(queries.dtype)


def pool(x: Tensor, rows: PooledRows, modes: Sequence[PoolingMode]) -> Tensor:
    """It never waits for the device, and `segment_reduce` sums in the order of the rows, so a GPU uses it as it is."""
    counts, starts = rows.counts.long(), rows.starts.long()

    def reduce(values: Tensor, how: str = "sum") -> Tensor:
        return torch.segment_reduce(values.float(), how, lengths=counts, unsafe=True)

    def pooled(mode: PoolingMode) -> Tensor:
        if mode in ("cls", "lasttoken"):
            return x[(starts if mode == "cls" else starts + counts - 1).clamp(0, len(x) - 1)].float()
        if mode == "max":
            return reduce(x, "max")
        if mode == "weightedmean":
            offsets = (rows.positions + 1 - starts).repeat_interleave(counts, output_size=len(x))
            weights = (torch.arange(len(x), device=x.device) + offsets)[:, None].float()
            return reduce(x * weights) / (counts * (2 * rows.positions + counts + 1) / 2)[:, None]
        return reduce(x) / (counts if mode == "mean" else counts.sqrt())[:, None]

    return torch.cat([pooled(mode) for mode in modes], dim=1).to(x.dtype)
