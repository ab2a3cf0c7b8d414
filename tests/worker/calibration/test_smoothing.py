"""The choice of a fold's factors."""

from types import SimpleNamespace

import torch

from tokenloom_worker.calibration.folding import Fold
from tokenloom_worker.calibration.observing import _Watched
from tokenloom_worker.calibration.schemes import OutputScheme
from tokenloom_worker.calibration.smoothing import choose_factors


def by_row(values):
    steps = values.abs().amax(1, keepdim=True) / 127
    return (values / steps).round() * steps


def test_a_rare_token_with_a_spike_and_a_huge_result_keeps_its_other_inputs():
    draws = torch.Generator().manual_seed(0)
    weight, x = torch.randn(64, 512, generator=draws), torch.randn(4096, 512, generator=draws)
    x[0] *= 0.02
    x[0, 7] = 22  # as long as the others, of which rounding by token would leave nothing
    gains = torch.ones(len(x), 1).index_fill(0, torch.tensor(0), 30)

    def lost(gains):
        watched = _Watched(SimpleNamespace(nbytes=0, lookup=None, apply=lambda x, *_: x @ weight.T * gains), len(x))
        watched.apply(x)
        fold = Fold(["mlp_in"], torch.arange(512), lambda factors: factors)
        factors = choose_factors(fold, [weight], watched.inputs(), OutputScheme("int-quantized", activations="token"))
        errors = by_row(x / factors) @ by_row(weight * factors).T - x @ weight.T
        return errors[0].norm() / (x[0] @ weight.T).norm(), errors[1:].norm() / (x[1:] @ weight.T).norm()

    (rare, usual), (unnoticed, least) = lost(gains), lost(1)
    assert rare < 0.7 * unnoticed
    assert usual < 2 * least
