"""From hidden states to the logits of the next token. Ranks divide the vocabulary."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenloom_worker.models.embedding import Embedding
from tokenloom_worker.models.layer import norm_after
from tokenloom_worker.models.parameters import NormSource, Parameters
from tokenloom_worker.models.runtime import Runtime
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.models.weights import Rows, Weights
from tokenloom_worker.weights.linear import LinearSource


@dataclass(frozen=True)
class LanguageModelHead:
    spec: ModelSpec
    shard: Shard

    def parameters(self, names: TensorNames, stored: bool) -> Parameters:
        """`stored` says whether the checkpoint has a weight under the head's name."""
        spec, head, embedding = self.spec, names.head, Embedding(self.spec, self.shard)
        module = head.module if stored or not head.tied else names.embedding
        table = embedding.table(module, "embedding" if module == names.embedding else "head")
        parameters: Parameters = {"head": replace(table, bias=head.bias, unit_rows=head.unit_rows)}
        if norm := norm_after(names.layer, spec.layers - 1) if names.layer.post_norm else names.final_norm:
            parameters["final_norm"] = NormSource.of(norm, spec.hidden_size, spec.norm)
        if names.projections:
            parameters["project_out"] = LinearSource.whole(
                names.projections[1], embedding.width, spec.hidden_size, "projection"
            )
        return parameters

    def forward(self, weights: Weights, runtime: Runtime, hidden: Tensor, slots: Tensor | None) -> Tensor:
        ops, peers, spec, rows = runtime.ops, runtime.peers, self.spec, Rows(runtime.ops, weights, slots)
        x = rows.norm("final_norm", hidden)
        logits = rows.linear("head", rows.linear("project_out", x) if "project_out" in weights.matrices else x)
        if spec.logit_scale != 1 or spec.logit_cap:
            logits = ops.scale(logits, spec.logit_scale, spec.logit_cap)
        return ops.call(peers.all_gather, peers.count * logits.shape[1], logits) if peers else logits
