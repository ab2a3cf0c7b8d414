"""What the ops take in a model that reads whole texts: one that embeds or reranks."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

# As sentence-transformers names them. A weighted mean counts a token by its position, from 1.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class PackedTexts(NamedTuple):
    """Whole texts that follow each other in a batch, without padding. All int32."""

    starts: Tensor  # [texts] each one's first row
    lengths: Tensor  # [texts]
    token_types: Tensor | None = None  # [tokens] in a model that has them


class PooledRows(NamedTuple):
    """The rows that make up each text's vector. They follow each other, from row 0. All int32."""

    starts: Tensor  # [texts]
    counts: Tensor  # [texts] at least 1
    positions: Tensor  # [texts] of the first of them in its text


@dataclass(frozen=True)
class PackedRule:
    """A score is scale * (query . key), then capped, plus a bias. A distance is the query's position less the key's."""

    heads: int
    head_size: int
    scale: float
    causal: bool = False
    window: int | None = None  # a token sees only the keys at a smaller distance, in either direction
    cap: float | None = None  # as in `AttentionRule`
    biases: Tensor | None = None  # [heads, 2 * longest text - 1] float32, by distance, with that of 0 in the middle
