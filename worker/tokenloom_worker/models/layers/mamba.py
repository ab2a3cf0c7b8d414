"""Mamba-2: a state-space layer, in which each token says how far a head's state fades and how much is added to it."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.models.layers.kind import MixerForward
from tokenloom_worker.models.layers.recurrent import ScanningMixer, convolution_parameters, loaded_convolution
from tokenloom_worker.models.parameters import LayerPaths, NormSource, Parameters, moved, scaled
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.spec import BlockSpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.interface import Norm
from tokenloom_worker.ops.recurrent import Scan, ScanShape
from tokenloom_worker.parallel.peers import Peers


@spelled(
    "MambaSpec(heads={heads}, head_size={head_size}, groups={groups}, state_size={state_size}, taps={taps}, "
    "convolution_bias={convolution_bias}, step_limit={step_limit})"
)
@dataclass(frozen=True)
class MambaSpec(BlockSpec):
    heads: int
    head_size: int
    groups: int  # of heads, which share B and C, and are normalized together
    state_size: int
    taps: int
    convolution_bias: bool = True
    step_limit: tuple[float, float] = (0.0, math.inf)


class Mamba(ScanningMixer[MambaSpec]):
    """`mamba_in` is stored as gates, x, B, C and steps. It is loaded as C, B, x, gates and steps, for the ops."""

    output = "mamba_out"

    @property
    def whole(self) -> ScanShape:
        spec = self.spec
        return ScanShape(spec.heads, spec.groups, spec.state_size, spec.head_size, delta=False)

    @property
    def taps(self) -> int:
        return self.spec.taps

    def parameters(self, paths: LayerPaths) -> Parameters:
        spec, whole, hidden = self.spec, self.whole, self.model.hidden_size
        first, last = (paths.names.matrices[name] for name in ("mamba_in", self.output))
        module, inputs, inner = paths.module(last.modules[0]).rpartition(".")[0], range(hidden), whole.value_width
        channels, keys = scaled(self.heads, spec.head_size), scaled(self.key_heads, spec.state_size)
        convolved = [moved(keys, inner + whole.key_width), moved(keys, inner), channels]
        own = [*(moved(each, inner) for each in convolved), channels, moved(self.heads, inner + whole.input_width)]
        width, group = inner + whole.input_width + spec.heads, len(channels) // len(self.key_heads)
        norm = NormSource([f"{module}.norm"], group, True, False, row_width=len(channels), spans=[(inner, channels)])
        parameters: Parameters = {
            "mamba_in": paths.matrix(first, "block_input", [width], hidden, own, inputs),
            self.output: paths.matrix(last, "block_output", [hidden], inner, [inputs], channels),
            "mamba_norm": norm,
            "log_rates": self.by_head(f"{module}.A_log"),
            "step_bias": self.by_head(f"{module}.dt_bias"),
            "skip": self.by_head(f"{module}.D"),
        }
        return parameters | convolution_parameters(
            f"{module}.conv1d", whole.input_width, spec.taps, spec.convolution_bias, convolved
        )

    def build(self, weights: Weights, runtime: Runtime) -> MixerForward:
        ops, convolution = runtime.ops, loaded_convolution(weights, self.convolved, silu=True)
        log_rates, step_bias, skip = (weights.tensors[name] for name in ("log_rates", "step_bias", "skip"))
        rule = Scan.of(self.scanned, log_rates, step_bias, skip, self.spec.step_limit)

        def forward(rows: Rows, x: Tensor, step: ForwardPass) -> Tensor:
            (windows, states), indices = step.states[self.index], step.batch.states
            assert indices is not None
            projected = rows.linear("mamba_in", x)
            mixed = ops.scan(ops.convolve(projected, convolution, windows, indices), projected, rule, states, indices)
            gated = ops.gate(mixed, projected, rule.shape.input_width, "silu")
            if runtime.peers is None or self.shard.count <= self.spec.groups:
                return rows.norm("mamba_norm", gated)
            normalize = partial(self._norm_across_ranks, weights.norms["mamba_norm"], runtime.peers)
            return rows.adapt("mamba_norm", ops.call(normalize, gated.shape[1], gated))

        return forward

    def _norm_across_ranks(self, norm: Norm, peers: Peers, x: Tensor) -> Tensor:
        """For a rank that holds part of a group. In float64, the order in which torch sums a batch does not show."""
        own, squares = self.key_heads.start, x.new_zeros((len(x), self.spec.groups), dtype=torch.float64)
        squares[:, own] = x.double().square().sum(1)
        means = peers.sum(squares)[:, own, None] / (self.whole.value_width // self.spec.groups)
        return (x * (means + norm.eps).rsqrt().float() * norm.weight).to(x.dtype)
