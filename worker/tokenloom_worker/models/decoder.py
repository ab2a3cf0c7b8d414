"""The one decoder. Every family runs on it, and so gets every kernel and weight format."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.ops.interface import ForwardBatch, LayerCache, Norm, Ops
from tokenloom_worker.weights.linear import LinearWeight


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: LinearWeight
    attention_out: LinearWeight
    mlp_norm: Norm
    mlp_in: LinearWeight
    mlp_out: LinearWeight


@dataclass(frozen=True)
class Decoder:
    """Its methods are pure functions of tensors made of op calls alone, so that they can be recorded."""

    spec: ModelSpec
    ops: Ops
    embedding: LinearWeight
    learned_positions: LinearWeight | None
    rotary_table: Tensor | None
    layers: Mapping[int, Layer]
    final_norm: Norm
    head: LinearWeight

    def forward(self, batch: ForwardBatch, caches: Mapping[int, LayerCache], layers: range) -> Tensor:
        """Runs `layers`. The result is [tokens, hidden], or only `batch.logit_rows` after the model's last layer."""
        ops, spec = self.ops, self.spec
        x = self._embed(batch) if batch.embeddings is None else batch.embeddings
        for index in layers:
            layer, cache = self.layers[index], caches[index]
            scale = spec.attention.scales[index] if spec.attention.scales else spec.attention.head_size**-0.5
            qkv = layer.qkv.apply(ops.norm(x, layer.attention_norm))
            queries = ops.rotary(qkv, batch.positions, batch.slots, self.rotary_table, cache)
            mixed = ops.attention(queries, cache, batch.sequences, scale)
            if index == spec.layers - 1:  # the other rows have left all that is wanted of them in the cache
                x, mixed = ops.gather(x, batch.logit_rows), ops.gather(mixed, batch.logit_rows)
            attended = layer.attention_out.apply(mixed, residual=x)
            normed = ops.norm(x if spec.parallel_residual else attended, layer.mlp_norm)
            x = layer.mlp_out.apply(layer.mlp_in.apply(normed, spec.mlp.activation), residual=attended)
        return x

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, hidden] -> [rows, vocabulary]
        return self.head.apply(self.ops.norm(hidden, self.final_norm))

    def _embed(self, batch: ForwardBatch) -> Tensor:
        x = self.embedding.lookup(batch.token_ids)
        return x if self.learned_positions is None else self.learned_positions.lookup(batch.positions, x)
