"""Error-compensating rounding, against a plain statement of it."""

import torch

from tokenloom_worker.calibration.observing import Inputs
from tokenloom_worker.calibration.rounding import damped, round_matrix
from tokenloom_worker.calibration.schemes import OutputScheme

FOUR_BITS = OutputScheme("pack-quantized", bits=4, group=32)


def seen(x):
    return Inputs(len(x), x.abs().amax(0), x.T @ x / len(x), x, x[:1])


def correlated(tokens, draws):
    mixing = torch.randn(40, 160, generator=torch.Generator().manual_seed(1))
    return torch.randn(tokens, 40, generator=draws) @ mixing + torch.randn(tokens, 160, generator=draws)


def test_each_input_is_rounded_from_the_least_squares_answer_to_the_errors_before_it():
    draws = torch.Generator().manual_seed(0)
    weight, inputs = torch.randn(8, 160, generator=draws), seen(correlated(1000, draws))
    levels, steps = round_matrix(weight, inputs, FOUR_BITS, torch.bfloat16)
    steps, moments = steps.double().repeat_interleave(32, 1), damped(inputs).double()
    errors, order = weight - levels * steps, inputs.moments.diagonal().argsort(descending=True)
    for count, index in enumerate(order):
        done, free = order[:count], order[count:]
        shift = torch.linalg.solve(moments[free][:, free], moments[free][:, done] @ errors[:, done].T)[0]
        wanted = ((weight[:, index] + shift) / steps[:, index]).clamp(-8, 7)
        assert (levels[:, index] - wanted).abs().max() < 0.501


def test_outputs_on_new_inputs_err_less_than_with_the_nearest_levels():
    draws = torch.Generator().manual_seed(0)
    weight, new = torch.randn(64, 160, generator=draws), correlated(1000, draws)
    levels, steps = round_matrix(weight, seen(correlated(1000, draws)), FOUR_BITS, torch.float32)
    steps = steps.repeat_interleave(32, 1)
    plain = (weight / steps).round().clamp(-8, 7)
    assert (new @ (levels * steps - weight).T).norm() < 0.7 * (new @ (plain * steps - weight).T).norm()


def test_dead_inputs_and_rows_of_zeros_round_to_finite_values():
    weight = torch.tensor([[0.0] * 32, [1.0] * 32])
    levels, steps = round_matrix(weight, seen(torch.zeros(4, 32)), FOUR_BITS, torch.float16)
    assert (steps > 0).all()
    torch.testing.assert_close(levels * steps, weight, rtol=0.01, atol=0)
