"""The one decoder. Every family runs on it, and so gets every kernel and weight format."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_worker.models.share import Share
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.ops.interface import AttentionRule, ForwardBatch, LayerCache, Norm, Ops
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.weights.linear import LinearWeight


@dataclass(frozen=True)
class Layer:
    """Among peers, `qkv` and `mlp_in` are divided by outputs, and the other two matrices by inputs."""

    attention_norm: Norm
    qkv: LinearWeight
    attention_out: LinearWeight
    mlp_norm: Norm
    mlp_in: LinearWeight
    mlp_out: LinearWeight


@dataclass(frozen=True)
class Decoder:
    """One rank's share. Its methods are pure functions of tensors made of op calls, so that they can be recorded."""

    spec: ModelSpec
    share: Share
    ops: Ops
    peers: Peers | None
    rotary_table: Tensor | None
    layers: Mapping[int, Layer]
    embedding: LinearWeight | None = None  # with the model's first layer
    learned_positions: LinearWeight | None = None
    final_norm: Norm | None = None  # with its last
    head: LinearWeight | None = None

    @property
    def nbytes(self) -> int:
        """Of the matrices."""
        matrices = [self.embedding, self.learned_positions, None if self.head is self.embedding else self.head]
        for layer in self.layers.values():
            matrices += [layer.qkv, layer.attention_out, layer.mlp_in, layer.mlp_out]
        return sum(matrix.nbytes for matrix in matrices if matrix)

    def forward(self, batch: ForwardBatch, caches: Mapping[int, LayerCache], layers: range) -> Tensor:
        """Runs `layers`. The result is [tokens, hidden], or only `batch.logit_rows` after the model's last layer."""
        ops, spec = self.ops, self.spec
        sequences = ops.schedule(batch.sequences, len(batch.positions))
        x = self._embed(batch) if batch.embeddings is None else batch.embeddings
        normed = ops.norm(x, self.layers[layers.start].attention_norm)
        for index in layers:
            layer, cache = self.layers[index], caches[index]
            scale = spec.attention.scales[index] if spec.attention.scales else spec.attention.head_size**-0.5
            queries = ops.rotary(layer.qkv.apply(normed), batch.positions, batch.slots, self.rotary_table, cache)
            mixed = ops.attention(queries, cache, sequences, AttentionRule(scale))
            if index == spec.layers - 1:  # the other rows have left all that is wanted of them in the cache
                x, mixed = ops.gather(x, batch.logit_rows), ops.gather(mixed, batch.logit_rows)
            attended, unsummed = layer.attention_out.apply(mixed), None
            if spec.parallel_residual:  # one sum over the peers then serves both branches
                normed, unsummed = ops.norm(x, layer.mlp_norm), attended
            else:
                x, normed = ops.add_norm(x, self._sum(attended), layer.mlp_norm)
            update = self._sum(layer.mlp_out.apply(layer.mlp_in.apply(normed, spec.mlp.activation), residual=unsummed))
            if index + 1 in layers:
                x, normed = ops.add_norm(x, update, self.layers[index + 1].attention_norm)
        return ops.add(x, update)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary], and among peers a few more columns that mean nothing."""
        assert self.head
        assert self.final_norm
        own = self.head.apply(self.ops.norm(hidden, self.final_norm))
        return self.ops.call(self.peers.side_by_side, own, self.peers.count * own.shape[1]) if self.peers else own

    def _sum(self, x: Tensor) -> Tensor:
        return self.ops.call(self.peers.sum, x, x.shape[1]) if self.peers else x

    def _embed(self, batch: ForwardBatch) -> Tensor:
        embedding, own = self.embedding, self.share.vocabulary
        assert embedding

        def own_rows(ids: Tensor) -> Tensor:
            held = ids.clamp(own.start, own.stop - 1)
            return torch.where((held == ids)[:, None], embedding.lookup(held - own.start), 0)

        if self.peers:
            x = self._sum(self.ops.call(own_rows, batch.token_ids, self.spec.hidden_size))
        else:
            x = embedding.lookup(batch.token_ids)
        return x if self.learned_positions is None else self.learned_positions.lookup(batch.positions, x)
