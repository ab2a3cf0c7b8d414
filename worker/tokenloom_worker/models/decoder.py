"""The one decoder. Every family runs on it, and so gets every kernel and weight format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from tokenloom_worker.models.biases import Biases
from tokenloom_worker.models.rotation import Rotation
from tokenloom_worker.models.share import Share
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.interface import Activation, ForwardBatch, LayerCache, Norm, Ops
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
    sites: Mapping[str, Site] = field(default_factory=dict)  # as `find_places` names them; none without adapters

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
        slots, virtual, logit_slots = batch.adapters or (None, None, None)
        groups = batch.by_group(ops)
        positions, table = self.rotation.prepare(ops, batch) if self.rotation else (None, None)
        x, update = self.embed(batch) if batch.embeddings is None else batch.embeddings, None
        for index in layers:
            layer, cache, own = self.layers[index], caches[index], self._rows(slots, f"{index}.")
            x, normed = self._enter(x, update, own, "attention", layer.attention_norm, layer.attention_residual)
            qkv = own.linear("qkv", layer.qkv, normed)
            qkv = own.adapt("prefix", own.norm("head_norm", layer.head_norm, qkv), virtual)
            slot_mapping, sequences = groups[cache.group]
            queries = self.biases.scale_queries(
                ops, ops.rotary(qkv, positions, slot_mapping, table, cache), batch.positions
            )
            mixed = ops.attention(queries, cache, sequences, self.biases.rule(index))
            if index == spec.layers - 1:  # the other rows have left all that is wanted of them in the cache
                x, mixed = ops.gather(x, batch.logit_rows), ops.gather(mixed, batch.logit_rows)
                normed = normed if layer.mlp_norm else ops.gather(normed, batch.logit_rows)
                own = self._rows(logit_slots, f"{index}.")
            attended, unsummed = own.linear("attention_out", layer.attention_out, mixed), None
            if spec.parallel_residual:  # one sum over the peers then serves both branches
                normed, unsummed = own.norm("mlp_norm", layer.mlp_norm, x) if layer.mlp_norm else normed, attended
            else:
                x, normed = self._enter(x, self._sum(attended), own, "mlp", layer.mlp_norm, layer.mlp_residual)
            wide = own.linear("mlp_in", layer.mlp_in, normed, spec.mlp.activation, spec.mlp.gated)
            update = self._sum(own.linear("mlp_out", layer.mlp_out, wide, residual=unsummed))
            del wide  # so that the next layer can have its memory
        return x if update is None else ops.add(x, update)

    def logits(self, hidden: Tensor, slots: Tensor | None = None) -> Tensor:
        assert self.head
        own = self._rows(slots)
        x = own.norm("final_norm", self.final_norm, hidden)
        y = own.linear("head", self.head, own.linear("project_out", self.project_out, x) if self.project_out else x)
        return self.ops.call(self.peers.side_by_side, self.peers.count * y.shape[1], y) if self.peers else y

    def _rows(self, slots: Tensor | None, prefix: str = "") -> "_Rows":
        return _Rows(self.ops, self.sites, slots, prefix)

    def _enter(
        self, x: Tensor, update: Tensor | None, own: "_Rows", block: str, norm: Norm | None, scaled: Norm | None
    ) -> tuple[Tensor, Tensor]:
        """Adds the last block's update, and gives the next block its residual and its input."""
        if norm is None:
            x = normed = x if update is None else self.ops.add(x, update)
        else:
            x, normed = (x, self.ops.norm(x, norm)) if update is None else self.ops.add_norm(x, update, norm)
            normed = own.adapt(f"{block}_norm", normed)
        if self.spec.normed_residual:
            x = own.norm(f"{block}_residual", scaled, x) if scaled else normed
        return x, normed

    def _sum(self, x: Tensor) -> Tensor:
        return self.ops.call(self.peers.sum, x.shape[1], x) if self.peers else x

    def embed(self, batch: ForwardBatch, overwrite: Callable[[Tensor], None] | None = None) -> Tensor:
        """The first layer's input. `overwrite` may change the tokens' embeddings, but not in a recording."""
        embedding, vocabulary, ids = self.embedding, self.share.vocabulary, batch.token_ids
        slots, virtual, _ = batch.adapters or (None, None, None)
        own = self._rows(slots)
        assert embedding

        def held_rows(ids: Tensor) -> Tensor:
            held = ids.clamp(vocabulary.start, vocabulary.stop - 1)
            return torch.where((held == ids)[:, None], embedding.lookup(held - vocabulary.start), 0)

        width = self.spec.embedding_size or self.spec.hidden_size
        x = self.ops.call(held_rows, width, ids) if self.peers else embedding.lookup(ids)
        x = self._sum(own.adapt("embedding", x, ids))
        x = own.adapt("prompt", own.adapt("added", x, ids), virtual)
        if overwrite:
            overwrite(x)
        x = own.linear("project_in", self.project_in, x) if self.project_in else x
        if (table := self.learned_positions) and slots is not None:
            x = self.ops.add(own.adapt("learned_positions", table.lookup(batch.positions), batch.positions), x)
        elif table:
            x = table.lookup(batch.positions, x)
        return own.norm("embedding_norm", self.embedding_norm, x)


@dataclass(frozen=True)
class _Rows:
    """The ops on rows that may each have an adapter. A row with none gets the bits that it gets without `slots`."""

    ops: Ops
    sites: Mapping[str, Site]
    slots: Tensor | None
    prefix: str  # of the sites' names

    def adapt(self, site: str, y: Tensor, x: Tensor | None = None) -> Tensor:
        return y if self.slots is None else self.ops.adapt(y, x, self.slots, self.sites[self.prefix + site])

    def norm(self, site: str, norm: Norm | None, x: Tensor) -> Tensor:
        return self.adapt(site, self.ops.norm(x, norm)) if norm else x

    def linear(
        self,
        site: str,
        weight: LinearWeight,
        x: Tensor,
        activation: Activation = "none",
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        if self.slots is None:
            return weight.apply(x, activation, residual)
        y = self.adapt(site, weight.apply(x), x)
        y = y if activation == "none" else self.ops.activate(y, activation, gated)
        return y if residual is None else self.ops.add(y, residual)
