"""Attention within whole texts, in a model that embeds or reranks. It keeps no KV cache."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.layers.kind import MixerForward
from tokenloom_worker.models.parameters import LayerPaths, Parameters, TensorSource
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.pooling import PackedRule

_BIASES = "distance_biases"
_BUCKETS = 32  # half of them for each direction


class PackedAttention(Attention):
    def parameters(self, paths: LayerPaths) -> Parameters:
        parameters = super().parameters(paths)
        if self.spec.distance_biases:  # all layers share the tensor
            parameters[_BIASES] = TensorSource(paths.names.vectors[_BIASES], (_BUCKETS, self.spec.heads))
        return parameters

    def extend_probe(self, probe: Probe) -> Probe:
        return replace(super().extend_probe(probe), pools=True)

    def build(self, weights: Weights, runtime: Runtime) -> MixerForward:
        ops, spec, project = runtime.ops, self.spec, self._build_projection(weights, runtime)
        biases = weights.tensors.get(_BIASES)
        if biases is not None:
            biases = biases[_buckets(runtime.context).to(runtime.place)].t().contiguous()
        scale = self._rule(runtime.place).scale
        rule = PackedRule(spec.heads, spec.head_size, scale, not spec.bidirectional, self.window, spec.cap, biases)
        rotation = self.model.rotaries.index(self.rotary) if self.rotary else None

        def forward(rows: Rows, x: Tensor, step: ForwardPass) -> Tensor:
            assert step.batch.texts is not None
            positions, table = (None, None) if rotation is None else step.rotations[rotation]
            return ops.packed_attention(project(rows, x), positions, table, step.batch.texts, rule)

        return forward


def _buckets(context: int) -> Tensor:
    """For each distance from 1 - context on. Distances up to 7 have one each, and then two cover each doubling."""
    distances, exact = torch.arange(1 - context, context), _BUCKETS // 4
    sizes = distances.abs()
    doublings = sum(sizes**2 >= exact**2 << step for step in range(1, exact))
    return torch.where(sizes < exact, sizes, exact + doublings) + (distances < 0) * (_BUCKETS // 2)
