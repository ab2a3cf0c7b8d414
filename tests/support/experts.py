"""Random mixtures of experts, and what they must give, for the tests of every device's kernels."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from tokenloom_worker.ops.adapters import Change
from tokenloom_worker.ops.checks.lone_site import Effect, expert_site
from tokenloom_worker.ops.interface import ExpertAdapters, Experts, ExpertWeight, Routes


def random_routes(rows, experts, top_k):
    """Early experts are chosen most, so their numbers of rows differ widely."""
    odds = 0.6 ** torch.arange(experts).expand(rows, experts)
    return Routes(torch.multinomial(odds, top_k).int(), torch.rand(rows, top_k))


@dataclass
class Mixture:
    """Gated SiLU MLPs with biases. Each of two adapters has a LoRA for every expert but one."""

    count: int
    hidden: int
    inner: int
    dtype: torch.dtype = torch.float32

    def __post_init__(self):
        hidden, inner, experts = self.hidden, self.inner, range(self.count)
        self.ins = [(self._weight(2 * inner, hidden), self._weight(1, 2 * inner)[0]) for _ in experts]
        self.outs = [(self._weight(hidden, inner), self._weight(1, hidden)[0]) for _ in experts]
        self.loras = [[self._loras(rank) if expert != rank else None for rank in (3, 20)] for expert in experts]

    def _weight(self, width, depth):
        return (torch.randn(width, depth) / depth**0.5).to(self.dtype)

    def _loras(self, rank):
        sides = [(self.inner, self.hidden)] * 2 + [(self.hidden, self.inner)]
        return [Change(self._weight(width, rank), self._weight(rank, depth)) for width, depth in sides]

    def packed(self, ops, held=None, adapted=False):
        held = held or range(self.count)
        mlp_in = ops.group_experts([ExpertWeight(ops.pack(*self.ins[each], gated=not adapted)) for each in held])
        mlp_out = ops.group_experts([ExpertWeight(ops.pack(*self.outs[each])) for each in held])
        return Experts(mlp_in, mlp_out, "silu", True, held.start)

    def adapters(self, slots, held=None):
        def site(parts, widths):
            loras = [self.loras[expert] for expert in held or range(self.count)]
            effects = [[Effect(each[parts] if each else ()) for each in by_slot] for by_slot in loras]
            return expert_site(effects, widths, self.dtype, slots.device)

        return ExpertAdapters(slots, site(slice(2), (self.inner,) * 2), site(slice(2, 3), (self.hidden,)))

    def expected(self, x, routes, slots=None):
        """In float64, a pair at a time, with each LoRA merged into its weight."""
        x, out = x.cpu().double(), torch.zeros(len(x), self.hidden, dtype=torch.float64)
        for row, (experts, weights) in enumerate(zip(*(each.tolist() for each in routes), strict=True)):
            for expert, weight in zip(experts, weights, strict=True):
                first, first_bias, second, second_bias = (t.double() for t in self.ins[expert] + self.outs[expert])
                if slots is not None and slots[row] >= 0 and (loras := self.loras[expert][slots[row]]):
                    changes = [lora.up.double() @ lora.down.double() for lora in loras]
                    first, second = first + torch.cat(changes[:2]), second + changes[2]
                gate, up = (first @ x[row] + first_bias).chunk(2)
                out[row] += weight * (second @ (functional.silu(gate) * up) + second_bias)
        return out.float().to(routes.weights.device)


def coded_experts(ops, given, coding, hidden, inner, count=4, remapped=False):
    """Each has a static step of its own, if the coding has one. With `remapped`, all but one have remaps too."""

    def group(width, depth, gated):
        weights = []
        for index in range(count):
            codes = given.codes(coding, width, depth)
            if codes.input_step is not None:
                codes = replace(codes, input_step=codes.input_step * (1 + index / 4))
            remap = given.remap(depth) if remapped and index != 1 else None
            weights.append(ExpertWeight(ops.pack_codes(codes, given.normal(width), gated), remap))
        return ops.group_experts(weights)

    return Experts(group(2 * inner, hidden, True), group(hidden, inner, False), "silu", True)


def one_by_one(ops, x, chosen, experts):
    """Each row through its one expert, on the dense ops."""

    def multiply(row, weight, activation="none"):
        return ops.coded_linear(ops.remap(row, weight.remap) if weight.remap else row, weight.matrix, activation)

    out = torch.empty_like(x)
    for expert, (first, second) in enumerate(zip(experts.mlp_in.weights, experts.mlp_out.weights, strict=True)):
        if (own := chosen == expert).any():
            out[own] = multiply(multiply(x[own], first, "silu"), second)
    return out
