"""The places in a rank's decoder whose results an adapter may change."""

from dataclasses import dataclass

from tokenloom_worker.models.parts import Blueprint, NormSource
from tokenloom_worker.models.share import Share
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.weights.linear import LinearSource

TABLES = ("embedding", "learned_positions")  # parts whose rows are looked up


@dataclass(frozen=True)
class Place:
    widths: tuple[int, ...]  # these two as in `Site`
    first: int | None = None
    source: LinearSource | NormSource | None = None


def find_places(spec: ModelSpec, names: TensorNames, share: Share) -> dict[str, Place]:
    """Each part of the decoder by its name. `added`, `prompt` and each layer's `prefix` have rows of their own."""
    places, size = {}, spec.attention.head_size
    queries, keys = len(share.heads) * size, len(share.kv_heads) * size
    for name, part in Blueprint(spec, names, share, stores_head=True, adapted=True).parts().items():
        if isinstance(part, NormSource):
            places[name] = Place((queries + 2 * keys if part.by_head else part.size,), source=part)
        elif name in TABLES:
            places[name] = Place((part.depth,), share.vocabulary.start if name == "embedding" else 0, part)
        elif name == "head":  # the base's tokens, then the added ones
            known = len(share.vocabulary[: max(spec.vocab_size - share.vocabulary.start, 0)])
            places[name] = Place((known, part.width - known), source=part)
        else:
            places[name] = Place(tuple(member.width for member in part.apart()), source=part)
    if "embedding" in places:
        widths = places["embedding"].widths
        places |= {"added": Place(widths, spec.vocab_size), "prompt": Place(widths, 0)}
    return places | {f"{index}.prefix": Place((queries, 2 * keys), 0) for index in share.layers}
