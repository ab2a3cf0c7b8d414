"""Gathers what calibration needs to know of one layer's activations."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_worker.calibration.walk import Walk
from tokenloom_worker.loading.weights import Fetched
from tokenloom_worker.models.decoder import Decoder
from tokenloom_worker.ops.interface import Activation, LayerCache
from tokenloom_worker.weights.linear import LinearWeight

_SAMPLE_ROWS = 512
_SPIKY_ROWS = 8
_SPIKIEST = 16.0  # times the median token's result
_LOUDEST = 4.0  # times the median token's length


@dataclass(frozen=True)
class Inputs:
    """What a matrix was given."""

    tokens: int
    peaks: Tensor  # [inputs] the largest magnitudes
    moments: Tensor  # [inputs, inputs] the mean product of each pair
    sample: Tensor  # [some tokens, inputs]
    spiky: Tensor  # [a few tokens, inputs] those with the largest results, each as long as its result is unusual

    def divided(self, factors: Tensor) -> "Inputs":
        moments = (self.moments / factors).div_(factors[:, None])
        return Inputs(self.tokens, self.peaks / factors, moments, self.sample / factors, self.spiky / factors)


@dataclass(frozen=True)
class Observed:
    inputs: dict[str, Inputs]  # by matrix
    cache_peaks: Tensor  # [2, KV heads, head size] of keys at any position, and of values


class _Watched:
    """A `LinearWeight` that takes notes."""

    packed = None  # so that every expert is given every token, also one that the text seldom routes to

    def __init__(self, weight: LinearWeight, tokens: int) -> None:
        self._weight, self._tokens = weight, tokens
        self._peaks: list[Tensor] = []
        self._sample: list[Tensor] = []
        self._spiky: list[Tensor] = []
        self._moments: Tensor | None = None
        self._draws = torch.Generator().manual_seed(0)
        self.nbytes, self.lookup = weight.nbytes, weight.lookup

    def apply(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        rows, result = x.float(), self._weight.apply(x, activation, residual)
        self._peaks.append(rows.abs().amax(0))
        # A few tokens, the first above all, are thousands of times larger than the rest, and would decide alone.
        lengths = rows.norm(dim=1, keepdim=True).clamp(min=1e-30)
        sizes = result.float().norm(dim=1, keepdim=True)
        top = sizes[:, 0].topk(min(_SPIKY_ROWS, len(x))).indices
        gains = (sizes[top] / sizes.median().clamp(min=1e-30)).clamp(max=_SPIKIEST)
        self._spiky.append(rows[top] / lengths[top] * lengths.median() * gains)
        rows = rows * (_LOUDEST * lengths.median() / lengths).clamp(max=1)
        self._moments = rows.T @ rows if self._moments is None else self._moments.addmm_(rows.T, rows)
        drawn = torch.randperm(len(x), generator=self._draws)[: -(-len(x) * _SAMPLE_ROWS // self._tokens)]
        self._sample.append(rows[drawn.to(x.device)])
        return result

    def inputs(self) -> Inputs:
        assert self._moments is not None
        peaks, spiky = torch.stack(self._peaks).amax(0), torch.cat(self._spiky)
        spiky = spiky[spiky.norm(dim=1).topk(min(_SPIKY_ROWS, len(spiky))).indices]
        return Inputs(self._tokens, peaks, self._moments.div_(self._tokens), torch.cat(self._sample), spiky)


def observe(walk: Walk, fetched: Fetched, matrices: Iterable[str], tokens: int) -> Observed:
    """Advances the walk, of so many tokens, through the one layer that `fetched` holds."""
    decoder = fetched.network
    assert isinstance(decoder, Decoder)
    [(index, layer)] = decoder.layers.items()
    watched = {name: _Watched(layer.weights.matrices[name], tokens) for name in matrices}
    rotary = decoder.spec.layer(index).rotary
    turning, peaks = rotary.size if rotary else 0, []

    def watch(cache: LayerCache, slots: Tensor) -> None:
        size = cache.keys.shape[2]
        keys, values = (each[slots // size, :, slots % size].float().abs() for each in (cache.keys, cache.values))
        # A pair's length is what either of its elements reaches at some position, within the windows or past them.
        keys[..., :turning] = torch.hypot(*keys[..., :turning].tensor_split(2, dim=2)).repeat(1, 1, 2)
        peaks.append(torch.stack([keys.amax(0), values.amax(0)]))

    weights = replace(layer.weights, matrices={**layer.weights.matrices, **watched})
    watching = replace(decoder, layers={index: layer.with_weights(weights)})
    walk.advance(replace(fetched, network=watching), watch)
    return Observed({name: each.inputs() for name, each in watched.items()}, torch.stack(peaks).amax(0))
