"""Holds tuned ops to their reference twins at start-up, on the real device and in the model's head shape."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.ops.interface import (
    Activation,
    AttentionRule,
    LayerCache,
    Norm,
    Ops,
    Probe,
    SamplingBatch,
    Sequences,
)

log = logging.getLogger(__name__)

LONGEST = 300  # keys in a trial: enough that a GPU splits them
_BLOCKS = 24


@dataclass(frozen=True)
class Inputs:
    """Seeded numbers on a device. Sizes are ragged on purpose."""

    probe: Probe
    place: torch.device
    activation_dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0), init=False)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def floats(self, *shape: int) -> Tensor:
        return self.normal(*shape).to(self.place)

    def rows(self, *shape: int) -> Tensor:
        return self.normal(*shape).to(self.place, self.activation_dtype)

    def indices(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.place)

    def weight(self, width: int, depth: int) -> Tensor:
        return self.normal(width, depth).div(depth**0.5).to(self.probe.dtype)

    def cache(self, ops: Ops) -> LayerCache:
        cache = ops.allocate_cache((_BLOCKS, self.probe.kv_heads, 16, self.probe.head_size), self.probe.dtype)
        cache.keys.copy_(self.floats(*cache.keys.shape))
        cache.values.copy_(self.floats(*cache.values.shape))
        return cache

    def sequences(self, ops: Ops, *lengths: tuple[int, int]) -> Sequences:
        """Each is a number of queries and of keys. They all read the same blocks, which are out of order."""
        queries, keys = zip(*lengths, strict=True)
        blocks = self.indices(*(7 * block % _BLOCKS for block in range(_BLOCKS)))
        listed = blocks.repeat(len(keys))
        starts = self.indices(*range(0, len(listed), _BLOCKS))
        return ops.schedule(Sequences(self.indices(*queries), self.indices(*keys), starts, listed), sum(queries))


def failing_ops(tuned: Ops, twins: Ops, inputs: Inputs, tolerance: float) -> list[str]:
    """`tolerance` is a share of a result's largest value."""
    failing = []
    for name, trial in TRIALS.items():
        try:
            expected = trial(twins, replace(inputs))
            for got, wanted in zip(trial(tuned, replace(inputs)), expected, strict=True):
                # A value stored in 16 bits may round the other way.
                allowed = max(tolerance, torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0
                if got.shape != wanted.shape:
                    raise ValueError(f"its shape is {list(got.shape)}, not {list(wanted.shape)}")
                off = float((got.float() - wanted.float()).abs().max())
                if not off <= allowed * float(wanted.abs().max()):
                    raise ValueError(f"it is off by {off:.3g}")
        except Exception as error:
            log.error("the tuned %s op failed its check, so its slow reference twin runs instead: %s", name, error)
            failing.append(name)
    return failing


def ignores_batch(ops: Ops, given: Inputs) -> bool:
    """Whether a row gets the same bits alone as among others, from the two ops that sum across tiles."""
    probe, cache, matrix = given.probe, given.cache(ops), ops.pack(given.weight(80, 816))
    x, queries = given.rows(131, 816), given.rows(41, probe.heads * probe.head_size)
    rule = AttentionRule(probe.head_size**-0.5)
    prefill = ops.attention(queries, cache, given.sequences(ops, (41, LONGEST)), rule)
    decode = ops.attention(queries[[3, 40]], cache, given.sequences(ops, (1, LONGEST - 37), (1, LONGEST)), rule)
    alone = ops.linear(x[77:78], matrix)
    return torch.equal(decode, prefill[[3, 40]]) and torch.equal(alone, ops.linear(x, matrix)[77:78])


def _embed(ops: Ops, given: Inputs) -> list[Tensor]:
    return [ops.embed(given.indices(0, 36, 17), ops.pack(given.weight(37, 50)), given.rows(3, 50))]


def _add(ops: Ops, given: Inputs) -> list[Tensor]:
    return [ops.add(given.rows(19, 70), given.rows(19, 70))]


def _norm(ops: Ops, given: Inputs) -> list[Tensor]:
    rms, layer = Norm(given.floats(70), None, 1e-5, False), Norm(given.floats(70), given.floats(70), 1e-5, True)
    x, update = given.rows(11, 70) + 1, given.rows(11, 70)
    return [result for norm in (rms, layer) for result in (ops.norm(x, norm), *ops.add_norm(x, update, norm))]


def _linear(ops: Ops, given: Inputs) -> list[Tensor]:
    plain, gated = ops.pack(given.weight(70, 810), given.normal(70)), ops.pack(given.weight(140, 810), gated=True)
    return [
        ops.linear(given.rows(rows, 810), matrix, activation, given.rows(rows, 70))
        for rows, activation in zip((1, 2, 5, 23, 101), get_args(Activation), strict=True)
        for matrix in (plain, gated)
    ]


def _rotary(ops: Ops, given: Inputs) -> list[Tensor]:
    probe, cache = given.probe, given.cache(ops)
    table = given.floats(9, probe.rotary_size) if probe.rotary_size else None
    qkv = given.rows(3, (probe.heads + 2 * probe.kv_heads) * probe.head_size)
    return [ops.rotary(qkv, given.indices(8, 0, 3), given.indices(17, 191, 0), table, cache), cache.keys, cache.values]


def _attention(ops: Ops, given: Inputs) -> list[Tensor]:
    probe, cache = given.probe, given.cache(ops)
    sequences = given.sequences(ops, (1, 83), (41, 70), (1, LONGEST))
    queries, scale = given.rows(43, probe.heads * probe.head_size) * 2, probe.head_size**-0.5
    rules = (AttentionRule(scale), AttentionRule(scale, 50, given.floats(probe.heads).abs() / 16))
    return [part for rule in rules for part in ops.attention(queries, cache, sequences, rule).split([1, 41, 1])]


def _gather(ops: Ops, given: Inputs) -> list[Tensor]:
    return [ops.gather(given.rows(9, 21), given.indices(8, 0, 3))]


def _sample(ops: Ops, given: Inputs) -> list[Tensor]:
    settings = [(0, 0, 1, 0, 1.5, 0), (0.7, 9, 1, 0, 1, 0.8), (1, 0, 0.6, 0, 1, 0.4), (1.2, 0, 1, 0.05, 1, 0.6)]
    logits = given.normal(4, 9003) * 3
    edited = logits[0].topk(2).indices.int().numpy()
    edits = (np.array([0, 2, 2, 2, 2], np.int32), edited, np.array([0, -4], np.float32), np.array([True, False]))
    batch, logits = SamplingBatch(np.array(settings), *edits), logits.to(given.place, given.activation_dtype)
    return [ops.sample(logits, batch), ops.sample(logits[:3], batch.rows(1, 3))]


def _score(ops: Ops, given: Inputs) -> list[Tensor]:
    logits = given.normal(3, 9003)
    logits[:, 2::2250] = torch.tensor([7.0, 9, 6, 8, 10])  # far apart, since twins may break a tie either way
    return list(ops.score(logits.to(given.place, given.activation_dtype), given.indices(0, 9002, 77), 5))


TRIALS: dict[str, Callable[[Ops, Inputs], list[Tensor]]] = {
    trial.__name__.lstrip("_"): trial
    for trial in (_embed, _add, _norm, _linear, _rotary, _attention, _gather, _sample, _score)
}
