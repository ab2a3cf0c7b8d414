"""Holds tuned ops to their reference twins at start-up, on the real device and in the model's head shape."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.ops.interface import Activation, LayerCache, Norm, Ops, SamplingBatch, Sequences

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probe:
    """What of a model decides which code its ops run."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int


def failing_ops(tuned: Ops, twins: Ops, probe: Probe, tolerance: float) -> list[str]:
    failing = []
    for name, trial in _TRIALS.items():
        expected = trial(twins, _Inputs(probe))
        try:
            for got, wanted in zip(trial(tuned, _Inputs(probe)), expected, strict=True):
                # A value stored in 16 bits may round the other way.
                allowed = max(tolerance, torch.finfo(wanted.dtype).eps) if wanted.is_floating_point() else 0
                if got.shape != wanted.shape or not torch.allclose(got, wanted, rtol=allowed, atol=allowed):
                    raise ValueError(f"it is off by {(got - wanted).abs().max():.3g}")
        except Exception as error:
            log.error("the tuned %s op failed its check, so its slow reference twin runs instead: %s", name, error)
            failing.append(name)
    return failing


@dataclass(frozen=True)
class _Inputs:
    """The same numbers for both sides. Sizes are ragged on purpose."""

    probe: Probe
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def weight(self, width: int, depth: int) -> Tensor:
        return self.normal(width, depth).div(depth**0.5).to(self.probe.dtype)

    def cache(self, ops: Ops) -> LayerCache:
        cache = ops.allocate_cache((12, self.probe.kv_heads, 16, self.probe.head_size), self.probe.dtype)
        cache.keys.copy_(self.normal(*cache.keys.shape))
        cache.values.copy_(self.normal(*cache.values.shape))
        return cache


def _indices(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _embed(ops: Ops, given: _Inputs) -> list[Tensor]:
    return [ops.embed(_indices(0, 36, 17), ops.pack(given.weight(37, 50)), given.normal(3, 50))]


def _norm(ops: Ops, given: _Inputs) -> list[Tensor]:
    rms, layer = Norm(given.normal(70), None, 1e-5, False), Norm(given.normal(70), given.normal(70), 1e-5, True)
    return [ops.norm(given.normal(19, 70) + 1, norm) for norm in (rms, layer)]


def _linear(ops: Ops, given: _Inputs) -> list[Tensor]:
    plain, gated = ops.pack(given.weight(70, 810), given.normal(70)), ops.pack(given.weight(140, 810), gated=True)
    return [
        ops.linear(given.normal(rows, 810), matrix, activation, given.normal(rows, 70))
        for rows, activation in zip((1, 2, 5, 23, 101), get_args(Activation), strict=True)
        for matrix in (plain, gated)
    ]


def _rotary(ops: Ops, given: _Inputs) -> list[Tensor]:
    probe, cache = given.probe, given.cache(ops)
    table = given.normal(9, probe.rotary_size) if probe.rotary_size else None
    qkv = given.normal(3, (probe.heads + 2 * probe.kv_heads) * probe.head_size)
    return [ops.rotary(qkv, _indices(8, 0, 3), _indices(17, 191, 0), table, cache), cache.keys, cache.values]


def _attention(ops: Ops, given: _Inputs) -> list[Tensor]:
    probe = given.probe
    blocks = _indices(3, 9, 1, 0, 7, 11, 2, 5, 4, 10, 6)
    sequences = Sequences(_indices(1, 41), _indices(83, 70), _indices(0, 6), blocks)
    queries = given.normal(42, probe.heads * probe.head_size)
    return [ops.attention(queries, given.cache(ops), sequences, probe.head_size**-0.5)]


def _gather(ops: Ops, given: _Inputs) -> list[Tensor]:
    return [ops.gather(given.normal(9, 21), _indices(8, 0, 3))]


def _sample(ops: Ops, given: _Inputs) -> list[Tensor]:
    settings = [(0, 0, 1, 0, 1.5, 0), (0.7, 9, 1, 0, 1, 0.8), (1, 0, 0.6, 0, 1, 0.4), (1.2, 0, 1, 0.05, 1, 0.6)]
    logits = given.normal(4, 1003) * 3
    edited = logits[0].topk(2).indices.int().numpy()
    edits = (np.array([0, 2, 2, 2, 2], np.int32), edited, np.array([0, -4], np.float32), np.array([True, False]))
    return [ops.sample(logits, SamplingBatch(np.array(settings), *edits))]


def _score(ops: Ops, given: _Inputs) -> list[Tensor]:
    return list(ops.score(given.normal(3, 1003) * 3, _indices(0, 1002, 77), 5))


_TRIALS: dict[str, Callable[[Ops, _Inputs], list[Tensor]]] = {
    trial.__name__.lstrip("_"): trial
    for trial in (_embed, _norm, _linear, _rotary, _attention, _gather, _sample, _score)
}
