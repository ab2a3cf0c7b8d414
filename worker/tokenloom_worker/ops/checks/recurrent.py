"""The trials of the ops of recurrent layers. A state's layout is the device's own, so later tokens show it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom_worker.ops.batch import StateIndices
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.interface import Ops
from tokenloom_worker.ops.recurrent import Convolution, ConvolutionShape, Scan, ScanShape
from tokenloom_worker.ops.state_slots import NO_SLOT


def random_convolution(given: Inputs, shape: ConvolutionShape, bias: bool = True) -> Convolution:
    weight = given.floats(shape.taps, shape.channels)
    return Convolution(shape, weight, given.floats(shape.channels) if bias else None, silu=not shape.gated)


def random_scan(given: Inputs, shape: ScanShape) -> Scan:
    rates, step_bias = (given.floats(shape.heads) - 1).exp(), given.floats(shape.heads) - 1
    if shape.delta:
        return Scan(shape, rates, step_bias)
    return Scan(shape, rates, step_bias, given.floats(shape.heads), step_limit=(0.1, 1.5))


def convolve(ops: Ops, given: Inputs) -> list[Tensor]:
    if not (shape := given.probe.convolution):
        return []

    def trial(convolution: Convolution) -> list[Tensor]:
        width = shape.channels * (3 if shape.gated else 1)

        def step(rows: int, states: Tensor, indices: StateIndices) -> Tensor:  # whose rows come from a matmul
            return ops.convolve(given.as_logits(given.normal(rows, width)), convolution, states, indices)

        return _two_steps(given, shape.state, step)

    return [result for bias in (False, True) for result in trial(random_convolution(given, shape, bias))]


def scan(ops: Ops, given: Inputs) -> list[Tensor]:
    if not (shape := given.probe.scan):
        return []
    rule = random_scan(given, shape)

    def step(rows: int, states: Tensor, indices: StateIndices) -> Tensor:
        x, controls = given.rows(rows, shape.input_width), given.rows(rows, shape.control_width + 3)
        return ops.scan(x, controls, rule, states, indices)

    return _two_steps(given, shape.state, step)


def gate(ops: Ops, given: Inputs) -> list[Tensor]:
    if not given.probe.gates:
        return []
    x, gates = given.rows(5, 70), given.rows(5, 83) * 3
    by_column = [ops.gate(x, gates, 13, "sigmoid"), ops.gate(x, gates, 0, "silu"), ops.gate(x, gates, 5, "none")]
    return [*by_column, ops.gate(x, gates[:, :1], 0, "sigmoid")]


def _two_steps(
    given: Inputs, shape: tuple[int, ...], op: Callable[[int, Tensor, StateIndices], Tensor]
) -> list[Tensor]:
    """The second goes on from a state that was written in mid-run, and from one that it overwrites."""
    states, none = torch.full((4, *shape), math.nan, device=given.place), NO_SLOT
    first = {
        "first_rows": (0, 5, 5),
        "row_counts": (5, 0, 1),
        "reads": (none,) * 3,
        "writes": (none, 3, none, none, 0, 2),
    }
    second = {
        "first_rows": (0, 1, 4),
        "row_counts": (1, 3, 2),
        "reads": (0, 2, 3),
        "writes": (0, 2, none, 2, none, none),
    }
    steps = (
        StateIndices(**{name: given.indices(*values) for name, values in each.items()}) for each in (first, second)
    )
    return [op(6, states, indices) for indices in steps]
