"""The weights that a drafter has outside its layers."""

from dataclasses import replace

from tokenloom_worker.models.drafter_spec import DrafterSpec
from tokenloom_worker.models.embedding import Embedding
from tokenloom_worker.models.heads.language_model import LanguageModelHead
from tokenloom_worker.models.parameters import NormSource, Parameters
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.weights.linear import LinearSource


def drafter_parameters(spec: ModelSpec, drafter: DrafterSpec, names: TensorNames, stores_head: bool) -> Parameters:
    """A drafter is never divided among ranks."""
    hidden, joined = spec.hidden_size, len(drafter.taps) * drafter.tap_width
    whole = Shard(range(spec.layers), range(spec.vocab_size))
    reduced = (
        replace(spec, vocab_size=drafter.draft_vocab_size),
        replace(whole, vocabulary=range(drafter.draft_vocab_size)),
    )
    parameters: Parameters = {
        "embedding": Embedding(spec, whole).table(names.embedding, "embedding"),
        "embedding_norm": NormSource.of(drafter.embedding_norm, hidden, spec.norm),
        "hidden_norm": NormSource.of(drafter.hidden_norm, hidden, spec.norm),
        **LanguageModelHead(*reduced).parameters(names, stores_head),
    }
    for index, module in enumerate(drafter.tap_norms):
        parameters[f"tap_norm_{index}"] = NormSource.of(module, drafter.tap_width, spec.norm)
    if drafter.joined_norm:
        parameters["joined_norm"] = NormSource.of(drafter.joined_norm, joined, spec.norm)
    if drafter.merge:
        parameters["merge"] = LinearSource.whole(drafter.merge, hidden, joined, "projection")
    if drafter.entry:
        parameters["entry"] = LinearSource.whole(drafter.entry, hidden, 2 * hidden, "projection")
    return {name: each for name, each in parameters.items() if name not in drafter.borrowed}
