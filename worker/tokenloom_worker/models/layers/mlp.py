"""Two matrices with an activation between them, which may be gated. Ranks divide its width."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_worker.models.layers.kind import FeedForward, FeedForwardForward
from tokenloom_worker.models.parameters import LayerPaths, Parameters, SmoothingPair, moved
from tokenloom_worker.models.runtime import Runtime
from tokenloom_worker.models.spec import MlpSpec, Projection
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.weights.linear import LinearSource


class Mlp(FeedForward[MlpSpec]):
    @property
    def channels(self) -> range:
        return self.shard.part(self.spec.width)

    def parameters(self, paths: LayerPaths) -> Parameters:
        stored = (paths.names.mlp_in, paths.names.mlp_out)
        first, second = mlp_matrices(self.spec, self.model.hidden_size, self.channels, paths, *stored)
        return {"mlp_in": first, "mlp_out": second}

    def divides_among(self, ranks: int) -> bool:
        return ranks <= self.spec.width

    def describe_sizes(self) -> str:
        return f"an MLP of {self.spec.width} channels"

    def activation_width(self, fused: bool) -> int:
        return len(self.channels) * (1 if fused else 2 + self.spec.gated)

    def weights_per_token(self) -> int:
        return self.model.hidden_size * len(self.channels) * (2 + self.spec.gated)

    def extend_probe(self, probe: Probe) -> Probe:
        return replace(probe, sizes=replace(probe.sizes, mlp=len(self.channels)))

    def smoothing_pairs(self) -> Sequence[SmoothingPair]:
        return mlp_smoothing(self.spec, "mlp_in", "mlp_out")

    def build(self, weights: Weights, runtime: Runtime) -> FeedForwardForward:
        def forward(rows: Rows, x: Tensor, residual: Tensor | None) -> Tensor:
            wide = rows.linear("mlp_in", x, self.spec.activation, self.spec.gated)
            return rows.linear("mlp_out", wide, residual=residual)

        return forward


def mlp_matrices(
    spec: MlpSpec, hidden: int, channels: range, paths: LayerPaths, first: Projection, second: Projection
) -> tuple[LinearSource, LinearSource]:
    outputs, whole = [moved(channels, part * spec.width) for part in range(1 + spec.gated)], range(hidden)
    widening = paths.matrix(first, "block_input", [spec.width] * len(outputs), hidden, outputs, whole)
    narrowing = paths.matrix(second, "block_output", [hidden], spec.width, [whole], channels)
    return replace(widening, gated=spec.gated), narrowing


def mlp_smoothing(spec: MlpSpec, first: str, second: str) -> list[SmoothingPair]:
    if not spec.gated and spec.activation != "relu":  # no other activation lets a factor through
        return []
    return [SmoothingPair(first, slice(-spec.width, None), second, torch.arange(spec.width))]
