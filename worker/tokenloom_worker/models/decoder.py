"""The one decoder. Every family runs on it, and so gets every kernel and weight format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tokenloom_worker.models.biases import Biases
from tokenloom_worker.models.rotation import Rotation
from tokenloom_worker.models.share import Share
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.ops.interface import ForwardBatch, LayerCache, Norm, Ops
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.weights.linear import LinearWeight


@dataclass(frozen=True)
class Layer:
    """Among peers, `qkv` and `mlp_in` are divided by outputs, and the other two matrices by inputs."""

    qkv: LinearWeight
    attention_out: LinearWeight
    mlp_in: LinearWeight
    mlp_out: LinearWeight
    attention_norm: Norm | None = None
    mlp_norm: Norm | None = None
    head_norm: Norm | None = None
    attention_residual: Norm | None = None  # those norms again, times `ModelSpec.normed_residual` if that is not 1
    mlp_residual: Norm | None = None


@dataclass(frozen=True)
class Decoder:
    """One rank's share, as a `Network`. Its methods are pure functions of tensors, made of op calls alone."""

    recordable: ClassVar[bool] = True

    spec: ModelSpec
    share: Share
    ops: Ops
    peers: Peers | None
    rotation: Rotation | None
    biases: Biases
    layers: Mapping[int, Layer]
    embedding: LinearWeight | None = None  # these four with the model's first layer
    project_in: LinearWeight | None = None
    learned_positions: LinearWeight | None = None
    embedding_norm: Norm | None = None
    final_norm: Norm | None = None  # these with its last
    project_out: LinearWeight | None = None
    head: LinearWeight | None = None

    @property
    def nbytes(self) -> int:
        """Of the matrices."""
        matrices = [self.embedding, self.project_in, self.learned_positions, self.project_out]
        matrices += [None if self.head is self.embedding else self.head]
        for layer in self.layers.values():
            matrices += [layer.qkv, layer.attention_out, layer.mlp_in, layer.mlp_out]
        return sum(matrix.nbytes for matrix in matrices if matrix)

    def forward(self, batch: ForwardBatch, caches: Mapping[int, LayerCache], layers: range) -> Tensor:
        ops, spec = self.ops, self.spec
        sequences = ops.schedule(batch.sequences, len(batch.positions))
        positions, table = self.rotation.prepare(ops, batch) if self.rotation else (None, None)
        x, update = self.embed(batch) if batch.embeddings is None else batch.embeddings, None
        for index in layers:
            layer, cache = self.layers[index], caches[index]
            x, normed = self._enter(x, update, layer.attention_norm, layer.attention_residual)
            qkv = layer.qkv.apply(normed)
            qkv = ops.norm(qkv, layer.head_norm) if layer.head_norm else qkv
            queries = self.biases.scale_queries(
                ops, ops.rotary(qkv, positions, batch.slots, table, cache), batch.positions
            )
            mixed = ops.attention(queries, cache, sequences, self.biases.rule(index))
            if index == spec.layers - 1:  # the other rows have left all that is wanted of them in the cache
                x, mixed = ops.gather(x, batch.logit_rows), ops.gather(mixed, batch.logit_rows)
                normed = normed if layer.mlp_norm else ops.gather(normed, batch.logit_rows)
            attended, unsummed = layer.attention_out.apply(mixed), None
            if spec.parallel_residual:  # one sum over the peers then serves both branches
                normed, unsummed = ops.norm(x, layer.mlp_norm) if layer.mlp_norm else normed, attended
            else:
                x, normed = self._enter(x, self._sum(attended), layer.mlp_norm, layer.mlp_residual)
            update = self._sum(layer.mlp_out.apply(layer.mlp_in.apply(normed, spec.mlp.activation), residual=unsummed))
        return x if update is None else ops.add(x, update)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head
        x = self.ops.norm(hidden, self.final_norm) if self.final_norm else hidden
        own = self.head.apply(self.project_out.apply(x) if self.project_out else x)
        return self.ops.call(self.peers.side_by_side, self.peers.count * own.shape[1], own) if self.peers else own

    def _enter(self, x: Tensor, update: Tensor | None, norm: Norm | None, scaled: Norm | None) -> tuple[Tensor, Tensor]:
        """Adds the last block's update, and gives the next block its residual and its input."""
        if norm is None:
            x = normed = x if update is None else self.ops.add(x, update)
        else:
            x, normed = (x, self.ops.norm(x, norm)) if update is None else self.ops.add_norm(x, update, norm)
        if self.spec.normed_residual:
            x = self.ops.norm(x, scaled) if scaled else normed
        return x, normed

    def _sum(self, x: Tensor) -> Tensor:
        return self.ops.call(self.peers.sum, x.shape[1], x) if self.peers else x

    def embed(self, batch: ForwardBatch, overwrite: Callable[[Tensor], None] | None = None) -> Tensor:
        """The first layer's input. `overwrite` may change the tokens' embeddings, but not in a recording."""
        embedding, own = self.embedding, self.share.vocabulary
        assert embedding

        def own_rows(ids: Tensor) -> Tensor:
            held = ids.clamp(own.start, own.stop - 1)
            return torch.where((held == ids)[:, None], embedding.lookup(held - own.start), 0)

        if self.peers:
            x = self._sum(self.ops.call(own_rows, self.spec.embedding_size or self.spec.hidden_size, batch.token_ids))
        else:
            x = embedding.lookup(batch.token_ids)
        if overwrite:
            overwrite(x)
        x = self.project_in.apply(x) if self.project_in else x
        x = self.learned_positions.lookup(batch.positions, x) if self.learned_positions else x
        return self.ops.norm(x, self.embedding_norm) if self.embedding_norm else x
