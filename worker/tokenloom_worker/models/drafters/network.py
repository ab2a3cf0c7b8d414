"""Runs a drafter: the part that belongs to the served model's step, and its own steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from tokenloom_worker.models.decoder import Decoder
from tokenloom_worker.models.runtime import ForwardPass
from tokenloom_worker.models.weights import Rows
from tokenloom_worker.ops.batch import ForwardBatch
from tokenloom_worker.ops.interface import LayerCache


class DrafterNetwork:
    """A `Network` whose `batch.embeddings` are hidden states, each from the token before its row's own."""

    recordable: ClassVar[bool] = True

    def __init__(self, own: Decoder, served: Decoder, token_ids: Tensor | None) -> None:
        """Both are on one device. `token_ids` has the served model's id for each token of a reduced vocabulary."""
        assert own.spec.drafter
        self.spec, self.shard, self.nbytes, self.token_ids = own.spec, own.shard, own.nbytes, token_ids
        self.drafter, self._own, self._ops = own.spec.drafter, own, own.runtime.ops
        borrowed = {name: served.weights.matrices[name] for name in self.drafter.borrowed}
        self._rows = Rows(self._ops, replace(own.weights, matrices={**own.weights.matrices, **borrowed}), None)
        self._served = Rows(self._ops, served.weights, None)

    def merge(self, taps: Sequence[Tensor]) -> Tensor:
        """From the served model's residual stream at `DrafterSpec.taps`, the hidden state that this reads."""
        if not self.drafter.merge:
            return self._served.norm("final_norm", taps[0])
        joined = self._ops.join([self._rows.norm(f"tap_norm_{index}", each) for index, each in enumerate(taps)])
        return self._rows.linear("merge", self._rows.norm("joined_norm", joined))

    def forward(self, batch: ForwardBatch, caches: Mapping[int, LayerCache], layers: range) -> Tensor:
        """The result stands in for the served model's hidden state when a further token is drafted."""
        ops, rows, hidden = self._ops, self._rows, batch.embeddings
        assert hidden is not None
        embedded = rows.norm("embedding_norm", rows.weights.matrices["embedding"].lookup(batch.token_ids))
        normed = rows.norm("hidden_norm", hidden)
        joined = ops.join([embedded, normed])
        if self.drafter.entry:
            x, layer_inputs = rows.linear("entry", joined), None
        else:
            x, layer_inputs = normed if self.drafter.normed_residual else hidden, joined
        rotations = [each.prepare(ops, batch) for each in self._own.rotations]
        step, update = ForwardPass(batch, caches, batch.by_group(ops), rotations, layer_inputs=layer_inputs), None
        for index in layers:
            x, update = self._own.layers[index].forward(x, update, step)
        x = x if update is None else ops.add(x, update)
        return rows.norm("final_norm", x) if self.drafter.chains_normed else x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._rows.linear(
            "head", hidden if self.drafter.chains_normed else self._rows.norm("final_norm", hidden)
        )
