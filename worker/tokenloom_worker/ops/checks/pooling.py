"""The trials of the ops that only models which embed or rerank have."""

import itertools
from collections.abc import Sequence
from typing import get_args

from torch import Tensor

from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.interface import Ops
from tokenloom_worker.ops.pooling import PackedRule, PackedTexts, PooledRows, PoolingMode

_LENGTHS = (1, 9, 141, 20)


def packed_texts(given: Inputs, lengths: Sequence[int]) -> PackedTexts:
    return PackedTexts(given.indices(*itertools.accumulate(lengths[:-1], initial=0)), given.indices(*lengths))


def packed_attention(ops: Ops, given: Inputs) -> list[Tensor]:
    if not given.probe.pools:
        return []
    texts, longest, results = packed_texts(given, _LENGTHS), max(_LENGTHS), []
    positions = given.indices(*itertools.chain(*map(range, _LENGTHS)))
    for probe in given.probe.by_head_shape():
        qkv = given.rows(sum(_LENGTHS), (probe.heads + 2 * probe.kv_heads) * probe.head_size)
        table = given.floats(longest, probe.rotary_size).clamp(-1, 1) if probe.rotary_size else None
        shape, biases = (
            (probe.heads, probe.head_size, probe.head_size**-0.5),
            given.floats(probe.heads, 2 * longest - 1),
        )
        rules = [PackedRule(*shape), PackedRule(*shape, window=30, biases=biases)]
        rules += [PackedRule(*shape, True, cap=cap) for cap in (None, 5.0)]
        results += [ops.packed_attention(qkv, positions, table, texts, rule) for rule in rules]
    return results


def pool(ops: Ops, given: Inputs) -> list[Tensor]:
    if not given.probe.pools:
        return []
    rows = PooledRows(given.indices(0, 1, 3), given.indices(1, 2, 20), given.indices(0, 4, 3))
    return [ops.pool(given.rows(23, given.probe.sizes.hidden), rows, get_args(PoolingMode))]
