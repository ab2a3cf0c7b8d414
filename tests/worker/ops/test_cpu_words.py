"""Each instruction set on bfloat16 and float16 weights that it holds as 16-bit integers."""

import math

import pytest
import torch

from tests.support.cpu_ops import REFERENCE, close, ints, open_ops
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe, Sizes
from tokenloom_worker.ops.checks.trials import TRIALS, failing_ops


@pytest.fixture
def ops(path):
    return open_ops(path, 3, rounds=True)


def product(ops, x, weight):
    matrix = ops.pack(weight.bfloat16())
    assert matrix.data.dtype == torch.int16
    return ops.linear(x, matrix).double()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_start_up_check_passes(ops, monkeypatch, dtype):
    for name in TRIALS.keys() - {"embed", "linear"}:
        monkeypatch.delitem(TRIALS, name)
    probe = Probe(dtype, 6, 2, 80, 20, 512, Sizes(depth=832))
    assert failing_ops(ops, REFERENCE, Inputs(probe, torch.device("cpu"), torch.float32), 1e-3) == []


@pytest.mark.parametrize(
    ("width", "depth", "gated"), [(1, 32, False), (7, 288, True), (300, 832, False), (40, 3360, True)]
)
def test_a_matmul_matches_floats_and_gives_a_row_the_same_bits_in_any_batch(ops, path, width, depth, gated):
    x, residual, outputs = torch.randn(110, depth), torch.randn(110, width), width * (1 + gated)
    weight, bias = (torch.randn(outputs, depth) / depth**0.5).bfloat16(), torch.randn(outputs)
    matrix, activation, alone = ops.pack(weight, bias, gated), ("none", "silu")[gated], open_ops(path, 1)
    whole = ops.linear(x, matrix, activation, residual)
    close(whole, REFERENCE.linear(x, REFERENCE.pack(weight, bias, gated), activation, residual), 2e-3)
    for rows in (0, 1, 2, 3, 4, 5, 12, 13, 16, 17, 18, 19):
        part = slice(90, 90 + rows)
        for runner in (ops, alone):
            assert torch.equal(runner.linear(x[part], matrix, activation, residual[part]), whole[part])


@pytest.mark.parametrize("spread", [0, 1, 1.5])
def test_it_loses_far_less_than_bfloat16_activations_would_also_among_outliers(ops, spread):
    x = torch.randn(9, 1024) * (spread * torch.randn(1024)).exp()
    weight = (torch.randn(64, 1024) * (spread / 2 * torch.randn(1024)).exp()).bfloat16().double()
    exact, coarse = x.double() @ weight.T, x.bfloat16().double() @ weight.T
    assert (product(ops, x, weight) - exact).norm() < (coarse - exact).norm() / 4


def test_float16_weights_lose_about_what_float16_activations_would(ops):
    x, weight = torch.randn(20, 1024), torch.randn(64, 1024).half()
    matrix, exact, coarse = ops.pack(weight), x.double() @ weight.double().T, x.half().double() @ weight.double().T
    assert matrix.data.dtype == torch.int16
    assert (ops.linear(x, matrix) - exact).norm() < 1.5 * (coarse - exact).norm()


def test_a_lookup_gives_all_but_the_smallest_weights_exactly(ops):
    table = (torch.randn(70, 576) * 10 ** torch.linspace(-20, 20, 70)[:, None]).bfloat16()
    got, table = ops.embed(ints(*range(70)), ops.pack(table)), table.float()
    largest = table.abs().amax(1, keepdim=True)
    assert ((got == table) | (table.abs() < largest / 32)).all()
    assert ((got - table).abs() <= largest * 2**-13).all()


@pytest.mark.parametrize("count", [1, 2, 4, 5, 255, 256, 1024])
@pytest.mark.parametrize("copies", [1, 6])  # few rows and many take different kernels
def test_inputs_in_line_with_the_weights_overflow_no_sum(ops, count, copies):
    """Every mantissa, since a scale is a power of two."""
    weight = torch.zeros(256, 1024)
    weight[:, :count] = torch.cat([torch.arange(128.0, 256), -torch.arange(128.0, 256)])[:, None]
    x = weight[[0, 127, 255] * copies]
    close(product(ops, x, weight), x.double() @ weight.double().T, 3e-4)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_values_whose_squares_leave_float32_are_multiplied(ops, size):
    x, weight = torch.randn(3, 64) * size, (torch.randn(5, 64) / size).bfloat16()
    close(product(ops, x, weight), x.double() @ weight.double().T, 5e-3)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_shows_in_its_own_row_or_column_alone(ops, value):
    x, weight = torch.randn(3, 320), torch.randn(4, 320)
    x[0], weight[0], x[1, 300], weight[2, 7] = 0, 0, value, value
    finite = torch.tensor([True, False, True])[:, None] & torch.tensor([True, True, False, True])
    assert torch.equal(product(ops, x, weight).isfinite(), finite)


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 64), (torch.float16, 70), (torch.bfloat16, 70)])
def test_other_types_and_ragged_depths_stay_floats(ops, dtype, depth):
    assert ops.pack(torch.ones(3, depth, dtype=dtype)).data.dtype == dtype
