"""From token ids to the first layer's input. Ranks divide the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_worker.models.layer_inputs import LayerInputs
from tokenloom_worker.models.parameters import AdapterSite, NormSource, Parameters
from tokenloom_worker.models.runtime import Runtime
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.ops.batch import ForwardBatch
from tokenloom_worker.weights.linear import LinearSource, Role


@dataclass(frozen=True)
class Embedding:
    spec: ModelSpec
    shard: Shard

    @property
    def width(self) -> int:
        return self.spec.embedding_size or self.spec.hidden_size

    def table(self, module: str, role: Role) -> LinearSource:
        """This rank's rows of a module with one for each token."""
        rows = [self.shard.vocabulary]
        return LinearSource({module: self.spec.vocab_size}, self.width, rows, range(self.width), role=role)

    def parameters(self, names: TensorNames) -> Parameters:
        spec, hidden = self.spec, self.spec.hidden_size
        parameters: Parameters = {"embedding": self.table(names.embedding, "embedding")}
        if names.projections:
            parameters["project_in"] = LinearSource.whole(names.projections[0], hidden, self.width, "projection")
        if names.learned_positions:
            rows = range(names.position_offset, names.position_offset + spec.max_positions)
            table = LinearSource.whole(names.learned_positions, rows.stop, hidden, "positions")
            parameters["learned_positions"] = replace(table, outputs=[rows])
        if names.token_types:
            parameters["token_types"] = LinearSource.whole(names.token_types, spec.token_types, hidden, "positions")
        if names.embedding_norm:
            parameters["embedding_norm"] = NormSource.of(names.embedding_norm, hidden, spec.norm)
        if spec.layer_inputs:
            parameters |= LayerInputs(spec.layer_inputs, spec).embedding_parameters(names, self.shard)
        return parameters

    def extra_sites(self) -> dict[str, AdapterSite]:
        """For the tokens that an adapter adds, and for a learned prompt."""
        return {"added": AdapterSite((self.width,), self.spec.vocab_size), "prompt": AdapterSite((self.width,), 0)}

    def forward(
        self, weights: Weights, runtime: Runtime, batch: ForwardBatch, overwrite: Callable[[Tensor], None] | None
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden state, and the per-layer embeddings if the model has them."""
        ops, spec, ids = runtime.ops, self.spec, batch.token_ids
        slots, virtual, _ = batch.adapters or (None, None, None)
        rows = Rows(ops, weights, slots)
        x = rows.adapt("added", self._look_up(rows, runtime, "embedding", self.width, ids), ids)
        x = x if spec.token_scale == 1 else ops.scale(x, spec.token_scale)
        x = rows.adapt("prompt", x, virtual)
        if overwrite:
            overwrite(x)
        x = x if spec.input_scale == 1 else ops.scale(x, spec.input_scale)
        x = rows.linear("project_in", x) if "project_in" in weights.matrices else x
        if batch.texts and batch.texts.token_types is not None:
            x = weights.matrices["token_types"].lookup(batch.texts.token_types, x)
        if (positions := weights.matrices.get("learned_positions")) and slots is not None:
            x = ops.add(rows.adapt("learned_positions", positions.lookup(batch.positions), batch.positions), x)
        elif positions:
            x = positions.lookup(batch.positions, x)
        x = rows.norm("embedding_norm", x)
        if not spec.layer_inputs:
            return x, None
        looked_up = self._look_up(rows, runtime, LayerInputs.table, spec.layers * spec.layer_inputs.width, ids)
        return x, LayerInputs(spec.layer_inputs, spec).embed(rows, x, looked_up)

    def _look_up(self, rows: Rows, runtime: Runtime, name: str, width: int, ids: Tensor) -> Tensor:
        table, vocabulary = rows.weights.matrices[name], self.shard.vocabulary

        def held_rows(ids: Tensor) -> Tensor:
            held = ids.clamp(vocabulary.start, vocabulary.stop - 1)
            return torch.where((held == ids)[:, None], table.lookup(held - vocabulary.start), 0)

        x = runtime.ops.call(held_rows, width, ids) if runtime.peers else table.lookup(ids)
        return runtime.all_reduce(rows.adapt(name, x, ids))
