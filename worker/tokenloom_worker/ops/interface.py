"""What the rest of the worker may ask of a device, and the records that it passes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]
Inputs = TypeVar("Inputs")


class Sequences(NamedTuple):
    """Which rows of a batch belong together, and where their keys and values are. All int32."""

    query_counts: Tensor  # [sequences] consecutive rows; they are the last of the sequence's keys
    key_counts: Tensor  # [sequences]
    block_starts: Tensor  # [sequences] into block_ids
    block_ids: Tensor  # [blocks of all sequences]


class ForwardBatch(NamedTuple):
    """The inputs of one step. Indices are int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] for the position encoding alone
    slots: Tensor  # [tokens] block * block size + offset
    sequences: Sequences
    logit_rows: Tensor  # [rows whose logits are wanted]
    embeddings: Tensor | None = None  # [tokens, hidden] in place of the token and position tables
    adapters: Tensor | None = None  # [tokens] each row's adapter slot; None when all use the base model


@dataclass(frozen=True)
class Matrix:
    """A weight and its bias, laid out by the `Ops.pack` that made it."""

    data: Tensor
    bias: Tensor | None
    width: int  # outputs, after the gate
    depth: int
    gated: bool


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [hidden] float32
    bias: Tensor | None
    eps: float
    center: bool  # LayerNorm, not RMSNorm


@dataclass(frozen=True)
class LayerCache:
    """The strides are the device's choice."""

    keys: Tensor  # [blocks, KV heads, block size, head size]
    values: Tensor


@dataclass(frozen=True)
class SamplingBatch:
    """How to draw from each row of logits. An edit changes one token's logit, and a row edits a token once."""

    settings: NDArray[np.float64]  # [rows, 6] temperature, top_k, top_p, min_p, repetition_penalty, uniform
    edit_starts: NDArray[np.int32]  # [rows + 1]
    edit_ids: NDArray[np.int32]  # [edits]
    edit_offsets: NDArray[np.float32]  # [edits] added after the repetition penalty
    edit_repeated: NDArray[np.bool_]  # [edits] whether the repetition penalty applies


class Scores(NamedTuple):
    logprobs: Tensor  # [rows]
    top_ids: Tensor  # [rows, alternatives]
    top_logprobs: Tensor


class Ops(Protocol):
    """Activations are [rows, width]. A row's result never depends on the values of other sequences' rows."""

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        """Copies a host [outputs, inputs] weight to the device. A gated one has the gate's rows first."""

    def allocate_cache(self, shape: tuple[int, int, int, int], dtype: torch.dtype) -> LayerCache: ...

    def embed(self, ids: Tensor, table: Matrix, residual: Tensor | None = None) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        """activation(x W + b) + residual. If gated, the activated first half multiplies the second."""

    def rotary(self, qkv: Tensor, positions: Tensor, slots: Tensor, table: Tensor | None, cache: LayerCache) -> Tensor:
        """Rotates queries and keys, caches keys and values, and returns the queries.

        `table` is [positions, rotary size] in float32: cosines, then sines.
        """

    def attention(self, queries: Tensor, cache: LayerCache, sequences: Sequences, scale: float) -> Tensor: ...

    def gather(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """One int32 token for each row; -1 where the logits allow none."""

    def score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores: ...

    def record(self, function: Callable[[Inputs], Tensor], largest: Inputs) -> Callable[[Inputs], Tensor]:
        """A faster `function`, whose result is valid until its next call.

        `function` may only pass tensors from one of the ops above to the next. `largest` is a
        tensor, or named tuples of them, with the most rows that a call will have.
        """


@dataclass(frozen=True)
class Device:
    ops: Ops
    place: torch.device
    activation_dtype: torch.dtype
    kernels: str  # for people: which implementation `ops` is
    reproducible: bool
    fallbacks: Collection[str]  # tuned ops that failed their check, and run as their twins
    batch_tokens: int  # defaults that suit this device
    batch_size: int
    free_memory: Callable[[], int]
    default_cache_memory: Callable[[int], int]  # given the bytes of one full context
