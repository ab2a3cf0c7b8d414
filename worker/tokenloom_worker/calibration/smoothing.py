"""Chooses a fold's factors: SmoothQuant's idea for 8-bit activations, and AWQ's for 4-bit weights.

Both shrink loud inputs and enlarge the weights that read them. How far is found by trying: the error of a
product is estimated as that of rounding the weights plus that of rounding the inputs, each taken as noise.

A sequence's first token often has one input so large that all its others round to zero. Such tokens are too rare to
show in a mean, but where they make a huge result, their error becomes a wholly wrong prediction. So it is computed in
full and counted apart, and their spikes may be shrunk further than any strength would.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_worker.calibration.folding import Fold
from tokenloom_worker.calibration.observing import Inputs
from tokenloom_worker.calibration.rounding import nearest, runs, weight_scales
from tokenloom_worker.calibration.schemes import OutputScheme

_STRENGTHS = (0.2, 0.35, 0.5, 0.65, 0.8, 1.0)
_SPIKE_CUTS = (1, 2, 4, 8, 16)
_SPIKY_WEIGHT = 1 / 8  # beside the mean of all tokens
_ROWS = 256  # of each matrix, which stand for all
_LEAST, _MOST = 2.0**-4, 2.0**10  # times the median factor; float16 must hold what is divided


def choose_factors(fold: Fold, weights: Sequence[Tensor], inputs: Inputs, scheme: OutputScheme) -> Tensor:
    stride = -(-sum(map(len, weights)) // _ROWS) | 1  # odd, so that it does not fall in step with the heads
    rows, power = torch.cat([weight[::stride] for weight in weights]), inputs.moments.diagonal()
    reach = sum(weight.square().sum(0) for weight in weights) * len(rows) / sum(map(len, weights))
    assert isinstance(reach, Tensor)

    def error(factors: Tensor) -> Tensor:
        each = factors[fold.channels]
        scaled = runs(rows * each, scheme.group)
        noise = (_rounded(scaled, weight_scales(scaled, scheme), scheme) - scaled).flatten(1).square().sum(0)
        total = (noise * power / each**2).sum()
        if scheme.activations:
            x = inputs.sample / each
            peaks = (inputs.peaks / each).max() if scheme.activations == "static" else x.abs().amax(1, keepdim=True)
            total += ((_rounded(x, peaks / scheme.largest, scheme) - x).square().mean(0) * reach * each**2).sum()
        if scheme.activations == "token":
            x = inputs.spiky / each
            lost = _rounded(x, x.abs().amax(1, keepdim=True) / scheme.largest, scheme) - x
            total += _SPIKY_WEIGHT * ((lost * each) @ rows.T).square().sum(1).mean()
        return total

    def shared(by_input: Tensor) -> Tensor:
        most = by_input.new_zeros(int(fold.channels.max()) + 1).scatter_reduce(0, fold.channels, by_input, "amax")
        return most.clamp(min=1e-20)

    loudness = [shared(power.sqrt()), *([shared(inputs.peaks)] if scheme.activations else [])]
    weight = shared(reach.sqrt())
    tried = [bounded(each**strength / weight ** (1 - strength)) for each in loudness for strength in _STRENGTHS]
    tried.insert(0, torch.ones_like(weight))
    if scheme.activations == "token":
        spikes = shared(inputs.spiky.abs().amax(0))
        best = sorted(tried, key=lambda factors: float(error(factors)))[:3]
        ceilings = [(factors, (spikes / factors).max() / cut) for factors in best for cut in _SPIKE_CUTS]
        tried = [bounded(torch.maximum(factors, spikes / ceiling)) for factors, ceiling in ceilings]
    return tried[int(torch.stack([error(factors) for factors in tried]).argmin())]


def bounded(factors: Tensor) -> Tensor:
    """Near 1 along the last dimension."""
    return (factors / factors.median(-1, keepdim=True).values.clamp(min=1e-30)).clamp(_LEAST, _MOST)


def _rounded(values: Tensor, steps: Tensor, scheme: OutputScheme) -> Tensor:
    steps = steps.clamp(min=1e-30)
    return nearest(values / steps, scheme) * steps
