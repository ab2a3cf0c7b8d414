"""A model as data: its arithmetic, and where its checkpoint keeps each weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenloom_worker.ops.interface import Activation


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scales: Sequence[float] | None = None  # for each layer; None is 1 / sqrt(head_size)


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool = False


@dataclass(frozen=True)
class NormSpec:
    eps: float
    center: bool = False  # LayerNorm, not RMSNorm
    bias: bool = False


@dataclass(frozen=True)
class RotarySpec:
    """Element i of a head pairs with element i + len(frequencies)."""

    frequencies: Sequence[float]
    amplitude: float = 1.0

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: int
    max_positions: int
    attention: AttentionSpec
    mlp: MlpSpec
    norm: NormSpec
    rotary: RotarySpec | None = None
    parallel_residual: bool = False  # attention and MLP both read the layer's input


@dataclass(frozen=True)
class Projection:
    """The checkpoint modules that make up one matrix: one fused module, or one for each part."""

    modules: Sequence[str]
    bias: bool = False
    transposed: bool = False


@dataclass(frozen=True)
class TensorNames:
    """Module names, without `prefix`. Those from `attention_norm` on are relative to `layer`."""

    prefix: str
    embedding: str
    final_norm: str
    head: str
    tied_head: bool
    layer: str  # with {} for the index
    attention_norm: str
    qkv: Projection
    attention_out: Projection
    mlp_norm: str
    mlp_in: Projection  # gate, then up
    mlp_out: Projection
    qkv_layout: Literal["stacked", "grouped"] = "stacked"  # grouped: each KV head's queries, its key, its value
    learned_positions: str | None = None
