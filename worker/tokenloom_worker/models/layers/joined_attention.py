"""The first attention of an EAGLE-3 head, which reads a token's embedding and a hidden state side by side."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.layers.kind import MixerForward
from tokenloom_worker.models.parameters import LayerPaths, Parameters
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.spec import AttentionSpec
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.weights.linear import LinearSource


@dataclass(frozen=True)
class JoinedAttentionSpec(AttentionSpec):
    """Its input is `ForwardPass.layer_inputs`, which is twice as wide as the residual stream."""


class JoinedAttention(Attention):
    def parameters(self, paths: LayerPaths) -> Parameters:
        parameters, depth = super().parameters(paths), 2 * self.model.hidden_size
        qkv = parameters[self.input]
        assert isinstance(qkv, LinearSource)
        return parameters | {self.input: replace(qkv, depth=depth, inputs=range(depth))}

    def build(self, weights: Weights, runtime: Runtime) -> MixerForward:
        attend = super().build(weights, runtime)

        def forward(rows: Rows, x: Tensor, step: ForwardPass) -> Tensor:
            assert step.layer_inputs is not None
            return attend(rows, step.layer_inputs, step)

        return forward
