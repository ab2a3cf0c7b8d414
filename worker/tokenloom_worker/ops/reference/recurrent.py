"""The reference ops of recurrent layers. They take one token at a time, so its bits do not depend on the others."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.batch import StateIndices
from tokenloom_worker.ops.recurrent import Convolution, Scan
from tokenloom_worker.ops.state_slots import NO_SLOT

_Step = Callable[[int, Tensor], tuple[Tensor, Tensor]]  # from a row and the state before it to its result and state


def convolve(x: Tensor, convolution: Convolution, states: Tensor, indices: StateIndices) -> Tensor:
    channels, _, gated = convolution.shape

    def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
        parts = x[row].float().split(channels)
        window = torch.cat([state, (parts[0] * parts[2] if gated else parts[0])[None]])
        total = (window * convolution.weight).sum(0)
        total = total if convolution.bias is None else total + convolution.bias
        total = functional.silu(total) if convolution.silu else total
        return total * parts[1] if gated else total, window[1:]

    return _in_order(step, x.new_zeros(len(x), channels), states, indices)


def scan(x: Tensor, controls: Tensor, rule: Scan, states: Tensor, indices: StateIndices) -> Tensor:
    shape = rule.shape

    def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
        *shared, v = x[row].float().tensor_split([shape.key_width, 2 * shape.key_width])
        q, k = (
            each.view(-1, shape.key_size, 1).repeat_interleave(shape.heads // shape.key_heads, 0) for each in shared
        )
        v, own = v.view(shape.heads, 1, -1), controls[row, -shape.control_width :].float().view(-1, shape.heads, 1, 1)
        steps = functional.softplus(own[-1] + rule.step_bias[:, None, None]).clamp(*rule.step_limit)
        state = state * (-rule.rates[:, None, None] * steps).exp()
        if rule.skip is not None:
            state = state + k * (v * steps)
            return (q * state).sum(1) + rule.skip[:, None] * v[:, 0], state
        q, k = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
        state = state + k * ((v - (k * state).sum(1, keepdim=True)) * own[0].sigmoid())
        return (q * state).sum(1) * shape.key_size**-0.5, state

    return _in_order(step, x.new_zeros(len(x), shape.value_width), states, indices)


def _in_order(step: _Step, out: Tensor, states: Tensor, indices: StateIndices) -> Tensor:
    writes = indices.writes.tolist()
    runs = zip(indices.first_rows.tolist(), indices.row_counts.tolist(), indices.reads.tolist(), strict=True)
    for first, count, read in runs:
        state = states.new_zeros(states.shape[1:]) if read == NO_SLOT else states[read]
        for row in range(first, first + count):
            result, state = step(row, state)
            out[row] = result.flatten()
            if writes[row] != NO_SLOT:
                states[writes[row]] = state
    return out
