"""Per-layer embeddings: beside the residual stream, each token brings a short vector for every layer."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenloom_worker.models.parameters import LayerPaths, NormSource, Parameters
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import LayerInputsSpec, ModelSpec, TensorNames
from tokenloom_worker.models.weights import Rows
from tokenloom_worker.weights.linear import LinearSource


@dataclass(frozen=True)
class LayerInputs:
    """They are [tokens, layers * width]. Ranks divide their table by the vocabulary, and each holds all the rest."""

    spec: LayerInputsSpec
    model: ModelSpec

    table = "layer_input_table"

    def embedding_parameters(self, names: TensorNames, shard: Shard) -> Parameters:
        assert names.layer_inputs
        (table, projection, norm), model, total = names.layer_inputs, self.model, self.model.layers * self.spec.width
        return {
            self.table: LinearSource(
                {table: model.vocab_size}, total, [shard.vocabulary], range(total), role="embedding"
            ),
            "layer_input_projection": LinearSource.whole(projection, total, model.hidden_size, "projection"),
            "layer_input_norm": replace(
                NormSource.of(norm, self.spec.width, model.norm), modules=[norm] * model.layers, row_width=total
            ),
        }

    def layer_parameters(self, paths: LayerPaths) -> Parameters:
        hidden, width, stored = self.model.hidden_size, self.spec.width, paths.names.matrices
        gate = paths.matrix(stored["layer_input_gate"], "block_input", [width], hidden, [range(width)], range(hidden))
        out = paths.matrix(stored["layer_input_out"], "block_output", [hidden], width, [range(hidden)], range(width))
        norm = NormSource.of(paths.vector("layer_input_norm"), hidden, self.model.norm)
        return {"layer_input_gate": gate, "layer_input_out": out, "layer_input_norm": norm}

    def embed(self, rows: Rows, x: Tensor, looked_up: Tensor) -> Tensor:
        """From the first layer's input, and the tokens' rows of `table`."""
        ops = rows.ops
        projected = ops.scale(rows.linear("layer_input_projection", x), self.model.hidden_size**-0.5)
        total = ops.add(rows.norm("layer_input_norm", projected), ops.scale(looked_up, self.spec.width**0.5))
        return ops.scale(total, 0.5**0.5)

    def update(self, rows: Rows, x: Tensor, inputs: Tensor, layer: int) -> Tensor:
        """What a layer adds to its result, x."""
        gate = rows.linear("layer_input_gate", x, self.spec.activation)
        gated = rows.ops.gate(gate, inputs, layer * self.spec.width, "none")
        return rows.norm("layer_input_norm", rows.linear("layer_input_out", gated))
