"""The one decoder: the residual loop. Every family runs on it, and so gets every kernel and weight format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from tokenloom_worker.kv_cache.spec import SharedCache
from tokenloom_worker.models.blueprint import by_layer
from tokenloom_worker.models.embedding import Embedding
from tokenloom_worker.models.heads.language_model import LanguageModelHead
from tokenloom_worker.models.layer import Layer
from tokenloom_worker.models.rotation import Rotation
from tokenloom_worker.models.runtime import ForwardPass, Runtime
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.models.weights import Weights
from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.batch import ForwardBatch
from tokenloom_worker.ops.interface import LayerCache


@dataclass(frozen=True)
class Decoder:
    """One rank's shard, as a `Network`. Its methods are pure functions of tensors, made of op calls alone."""

    recordable: ClassVar[bool] = True

    spec: ModelSpec
    shard: Shard
    runtime: Runtime
    rotations: Sequence[Rotation]
    layers: Mapping[int, Layer]
    weights: Weights  # of the embedding, on the first pipeline stage, and of the head, on the last

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + sum(layer.weights.nbytes for layer in self.layers.values())

    @cached_property
    def tail_start(self) -> int | None:
        """The layer from which all read the keys of earlier ones, if this rank has it."""
        own = [index for index, layer in self.layers.items() if not isinstance(layer.plan.mixer.cache, SharedCache)]
        return max(own) + 1 if own and max(own) + 1 in self.layers else None

    def forward(
        self,
        batch: ForwardBatch,
        caches: Mapping[int, LayerCache],
        layers: range,
        states: Mapping[int, tuple[Tensor, ...]] | None = None,
        taps: Sequence[int] = (),
        keep: Callable[[Sequence[Tensor], Tensor], None] | None = None,
    ) -> Tensor:
        """For a drafter, `keep` gets every row's residual stream at `DrafterSpec.taps`, and the slot mapping."""
        ops = self.runtime.ops
        groups, rotations = batch.by_group(ops), [each.prepare(ops, batch) for each in self.rotations]
        x, layer_inputs = self._embed(batch) if batch.embeddings is None else self._split(batch.embeddings)
        step = ForwardPass(batch, caches, groups, rotations, states or {}, layer_inputs, self.spec.layers in taps)
        update, tapped = None, dict[int, Tensor]()
        for index in layers:
            if keep and index in taps:
                tapped[index] = x if update is None else ops.add(x, update)
            if batch.tail and index == self.tail_start:
                x = ops.gather(x if update is None else ops.add(x, update), batch.tail.rows)
                step, update = self._at_tail(step, batch.tail.rows), None
            x, update = self.layers[index].forward(x, update, step)
        x = x if update is None else ops.add(x, update)
        if keep:
            keep([tapped.get(index, x) for index in taps], batch.slot_mapping)
        x = ops.gather(x, batch.logit_rows) if step.keeps_rows else x
        return x if layers.stop == self.spec.layers else self._join(x, layer_inputs)

    def embed(self, batch: ForwardBatch, overwrite: Callable[[Tensor, int], None] | None = None) -> Tensor:
        """The first layer's input; not for a recording. `overwrite` puts in image features, from a given column on."""
        x, layer_inputs = self._embed(batch, (lambda x: overwrite(x, 0)) if overwrite else None)
        if sets := self.spec.images.deepstack:
            layer_inputs = x.new_zeros(len(x), sets * self.spec.hidden_size)
            if overwrite:
                overwrite(layer_inputs, self.spec.hidden_size)
        return self._join(x, layer_inputs)

    def logits(self, hidden: Tensor, slots: Tensor | None = None) -> Tensor:
        return LanguageModelHead(self.spec, self.shard).forward(self.weights, self.runtime, hidden, slots)

    def with_sites(self, sites: Mapping[str, Site]) -> "Decoder":
        """The same weights, open to adapters. The names are those of `Blueprint.sites`."""
        own = by_layer(sites)
        layers = {
            index: each.with_weights(replace(each.weights, sites=own[index])) for index, each in self.layers.items()
        }
        return replace(self, layers=layers, weights=replace(self.weights, sites=own[None]))

    def _at_tail(self, step: ForwardPass, rows: Tensor) -> ForwardPass:
        ops, batch = self.runtime.ops, step.batch.at_tail()
        groups, rotations = batch.by_group(ops), [each.prepare(ops, batch) for each in self.rotations]
        layer_inputs = None if step.layer_inputs is None else ops.gather(step.layer_inputs, rows)
        return replace(step, batch=batch, groups=groups, rotations=rotations, layer_inputs=layer_inputs)

    def _embed(
        self, batch: ForwardBatch, overwrite: Callable[[Tensor], None] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return Embedding(self.spec, self.shard).forward(self.weights, self.runtime, batch, overwrite)

    def _join(self, x: Tensor, layer_inputs: Tensor | None) -> Tensor:
        """Inputs for later layers pass between pipeline stages in the same rows as the hidden state."""
        if layer_inputs is None:
            return x
        return self.runtime.ops.call(lambda *parts: torch.cat(parts, dim=1), self.spec.carried_width, x, layer_inputs)

    def _split(self, carried: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.spec.carried_width == self.spec.hidden_size:
            return carried, None
        ops, hidden = self.runtime.ops, self.spec.hidden_size
        x = ops.call(lambda rows: rows[:, :hidden].contiguous(), hidden, carried)
        return x, ops.call(lambda rows: rows[:, hidden:], self.spec.carried_width - hidden, carried)
