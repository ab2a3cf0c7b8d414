"""Checks of packed attention and pooling that every device's ops must pass."""

import itertools

import torch
from torch.nn import functional

from tokenloom_worker.ops.pooling import PackedRule, PackedTexts, PooledRows

RULES = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": 21},
    "causal window": {"causal": True, "window": 40},
    "cap": {"cap": 1.5},
    "biases": {"biases": True},
}


def indices(values, place):
    return torch.tensor(list(values), dtype=torch.int32, device=place)


def check_attention(ops, name, lengths, heads, kv_heads, size, place="cpu", dtype=torch.float32, tolerance=2e-5):
    """Against torch's attention with complex rotations, a text at a time. Each text gets the same bits alone."""
    longest, settings = max(lengths), RULES[name]
    biases = torch.randn(heads, 2 * longest - 1) if "biases" in settings else None
    rule = PackedRule(heads, size, 0.3, **settings | {"biases": None if biases is None else biases.to(place)})
    angles = torch.outer(torch.arange(longest), torch.rand(size // 2))
    table = None if name == "plain" else torch.cat([angles.cos(), angles.sin()], 1).to(place)
    texts = [torch.randn(length, (heads + 2 * kv_heads) * size).to(dtype) for length in lengths]

    def attend(some):
        counts = [len(each) for each in some]
        packed = PackedTexts(indices(itertools.accumulate(counts[:-1], initial=0), place), indices(counts, place))
        positions = indices(itertools.chain(*map(range, counts)), place)
        return ops.packed_attention(torch.cat(some).to(place), positions, table, packed, rule).cpu().split(counts)

    def rotated(x):
        turns = torch.polar(torch.ones(()), angles[: x.shape[1]])
        return x if table is None else torch.cat([(z := torch.complex(*x.chunk(2, 2)) * turns).real, z.imag], 2)

    for text, got in zip(texts, attend(texts), strict=True):
        queries, keys, values = (
            text.float().view(len(text), -1, size).transpose(0, 1).split([heads, kv_heads, kv_heads])
        )
        queries, keys = rotated(queries), rotated(keys).repeat_interleave(heads // kv_heads, 0)
        ahead = torch.arange(len(text))[:, None] - torch.arange(len(text))
        offsets = torch.zeros(heads, *ahead.shape) if biases is None else biases[:, longest - 1 + ahead]
        if rule.cap:
            scores = queries @ keys.mT * 0.3
            offsets += (scores / rule.cap).tanh() * rule.cap - scores
        offsets[:, (ahead.abs() >= (rule.window or longest)) | (ahead < 0) & rule.causal] = -torch.inf
        values = values.repeat_interleave(heads // kv_heads, 0)
        wanted = functional.scaled_dot_product_attention(queries, keys, values, offsets, scale=0.3)
        torch.testing.assert_close(got.float(), wanted.transpose(0, 1).flatten(1), atol=tolerance, rtol=tolerance)
        assert torch.equal(got, attend([text])[0])


def check_pooling(ops, place="cpu"):
    x = torch.tensor([[9.0, 9], [1, -4], [2, -6], [6, -2], [3, -8]], device=place)
    rows = PooledRows(indices([0, 1], place), indices([1, 4], place), indices([0, 1], place))
    wanted = {
        "cls": [1, -4],
        "max": [6, -2],
        "mean": [3, -5],
        "mean_sqrt_len_tokens": [6, -10],
        "weightedmean": [47 / 14, -74 / 14],  # by 2, 3, 4 and 5
        "lasttoken": [3, -8],
    }
    expected = torch.tensor([[9.0] * 12, [*itertools.chain(*wanted.values())]])
    torch.testing.assert_close(ops.pool(x, rows, list(wanted)).cpu(), expected)
