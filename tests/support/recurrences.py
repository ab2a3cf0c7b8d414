"""The ops of recurrent layers on random inputs, each with an oracle that takes a whole sequence at once."""

import math

import torch
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from tokenloom_worker.ops.batch import StateIndices
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.checks.recurrent import random_convolution, random_scan
from tokenloom_worker.ops.recurrent import ConvolutionShape, ScanShape
from tokenloom_worker.ops.state_slots import NO_SLOT

SHAPES = {
    "convolution": ConvolutionShape(531, 4),
    "gated convolution": ConvolutionShape(37, 3, gated=True),
    "delta net": ScanShape(4, 2, 21, 75, delta=True),
    "mamba": ScanShape(3, 1, 19, 69, delta=False),
}


class Recurrence:
    """One sequence of `tokens` inputs, and a few slots for states, which start as NaN."""

    def __init__(self, ops, shape, tokens, place="cpu", dtype=torch.float32):
        self.ops, self.shape = ops, shape
        self.given = Inputs(Probe(dtype, 1, 1, 16, 0, 512), torch.device(place), dtype)
        if isinstance(shape, ScanShape):
            self.rule, width = random_scan(self.given, shape), shape.input_width + shape.control_width
        else:
            self.rule, width = random_convolution(self.given, shape), 3 * shape.channels
        self.x, self.states = self.given.rows(tokens, width), torch.full((6, *shape.state), math.nan, device=place)

    def step(self, *runs):
        """A run is its tokens, the slot that it reads, and the slots that some tokens write. Gives each one's rows."""
        counts = [len(tokens) for tokens, _, _ in runs]
        firsts = [sum(counts[:index]) for index in range(len(runs))]
        writes = [slots.get(token, NO_SLOT) for tokens, _, slots in runs for token in tokens]
        columns = (firsts, counts, [read for _, read, _ in runs], writes)
        indices = StateIndices(*(self.given.indices(*each) for each in columns))
        x = self.x[[token for tokens, _, _ in runs for token in tokens]]
        if isinstance(self.shape, ScanShape):
            return self.ops.scan(x[:, : self.shape.input_width], x, self.rule, self.states, indices).split(counts)
        return self.ops.convolve(x, self.rule, self.states, indices).split(counts)

    def whole(self):
        return self.step((range(len(self.x)), NO_SLOT, {}))[0]

    def expected(self):
        return self._scanned() if isinstance(self.shape, ScanShape) else self._convolved()

    def _convolved(self):
        (channels, taps, gated), rule = self.shape, self.rule
        first, second, third = self.x.float().T.chunk(3)
        padded = functional.pad(first * third if gated else first, (taps - 1, 0))
        y = functional.conv1d(padded, rule.weight.T[:, None], rule.bias, groups=channels)
        return (y * second if gated else functional.silu(y)).T

    def _scanned(self):
        shape, rule, tokens = self.shape, self.rule, len(self.x)
        q, k, v, controls = self.x.float().split([*[shape.key_width] * 2, shape.value_width, shape.control_width], 1)
        group = shape.heads // shape.key_heads
        q, k = (each.view(tokens, -1, shape.key_size).repeat_interleave(group, 1) for each in (q, k))
        v, steps = v.view(tokens, shape.heads, -1), functional.softplus(controls[:, -shape.heads :] + rule.step_bias)
        if shape.delta:
            inputs = (each[None] for each in (q, k, v, -rule.rates * steps, controls[:, : shape.heads].sigmoid()))
            return torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0][0].flatten(1)
        # As attention, in which a key's weight has faded by all the steps since.
        steps = steps.clamp(*rule.step_limit).double().T
        elapsed = (steps * rule.rates[:, None]).cumsum(1)
        weights = (elapsed[:, None, :] - elapsed[:, :, None]).exp().tril() * steps[:, None, :]
        weights = weights * torch.einsum("thk,shk->hts", q, k)
        return (torch.einsum("hts,shv->thv", weights, v.double()) + rule.skip[:, None] * v).flatten(1).float()


def assert_same_bits_in_any_chunks(recurrence):
    """In place and from snapshots, with chunks shorter than a convolution, beside other runs and empty ones."""
    step, whole, last = recurrence.step, recurrence.whole(), len(recurrence.x)
    [first] = step((range(1), NO_SLOT, {0: 0}))
    second, _, again = step((range(1, 3), 0, {1: 0, 2: 0}), ((), 5, {}), (range(7), NO_SLOT, {1: 1, 4: 2}))
    third, left, right = step((range(3, last), 0, {3: 0, 5: 3}), (range(5, 9), 2, {8: 4}), (range(5, 6), 2, {}))
    assert torch.equal(torch.cat([first, second, third]), whole)
    assert all(map(torch.equal, (again, left, right), (whole[:7], whole[5:9], whole[5:6])))
    following = {0: 4, 1: 2, 2: 5, 3: 6, 4: 9}  # by slot, the token that comes next
    results = step(*(([token], slot, {token: slot}) for slot, token in following.items()))
    assert torch.equal(torch.cat(results), whole[list(following.values())])
    assert recurrence.states[5].isnan().all()
