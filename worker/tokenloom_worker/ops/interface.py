"""The ops that a model is made of, and the weights, rules and caches that they take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.batch import SamplingBatch, Scores, Sequences, StateIndices
from tokenloom_worker.ops.codes import LARGEST, CodedMatrix, Codes, Remap
from tokenloom_worker.ops.pooling import PackedRule, PackedTexts, PooledRows, PoolingMode
from tokenloom_worker.ops.recurrent import Convolution, Scan

PlainActivation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]
# clamped_swiglu is g * sigmoid(slope * g) for g = min(x, limit). As a gate it multiplies 1 + clamp(up, -limit, limit).
Activation = Literal[PlainActivation, "clamped_swiglu"]
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702
GateFunction = Literal[PlainActivation, "sigmoid"]
Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class Matrix:
    """A weight and its bias, laid out by the `Ops.pack` that made it."""

    data: Tensor
    bias: Tensor | None
    width: int  # outputs, after the gate
    depth: int
    gated: bool
    scales: Tensor | None = None  # if the device holds `data` as integers


@dataclass(frozen=True)
class GroupedScores:
    """An expert's weight is the sigmoid of its logit, and that plus its bias ranks it.

    Only the experts of the best groups compete. A group is consecutive experts, and ranks by the sum of its best two.
    """

    bias: Tensor  # [experts] float32
    groups: int
    chosen_groups: int


@dataclass(frozen=True)
class RoutingRule:
    """A token takes the experts with the highest logits, and of equal ones the first. NaN counts as highest."""

    top_k: int
    renormalize: bool  # whether their weights are the softmax of the chosen logits alone, or of all
    scale: float = 1.0  # multiplies the weights
    grouped: GroupedScores | None = None  # in place of the softmax; to renormalize is then to divide by the sum


class Routes(NamedTuple):
    experts: Tensor  # [tokens, top_k] int32, the highest logit first
    weights: Tensor  # [tokens, top_k] float32


class ExpertWeight(NamedTuple):
    matrix: Matrix | CodedMatrix
    remap: Remap | None = None  # of its inputs


@dataclass(frozen=True)
class ExpertGroup:
    """The same matrix of consecutive experts, from `Ops.group_experts`. All have one shape and coding."""

    weights: tuple[ExpertWeight, ...]
    table: Tensor | None = None  # their addresses, if the device's kernels look them up


@dataclass(frozen=True)
class Experts:
    """The MLPs of one layer that a rank holds."""

    mlp_in: ExpertGroup
    mlp_out: ExpertGroup
    activation: Activation
    gated: bool  # for adapters, `mlp_in` must be packed as if it were not, with the gate's outputs first
    first: int = 0  # the router's number for the first of them


@dataclass(frozen=True)
class HeadMatrices:
    """One for each of a rank's attention heads."""

    group: ExpertGroup
    inputs: int  # a head's first so many columns go into its matrix


class ExpertAdapters(NamedTuple):
    slots: Tensor  # [tokens] int32
    mlp_in: Site  # these two from `stack_sites`
    mlp_out: Site


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [hidden] float32
    bias: Tensor | None
    eps: float
    center: bool  # LayerNorm, not RMSNorm
    head_size: int | None = None  # if set, each head is normalized alone, and those past the weight are copied


@dataclass(frozen=True)
class AttentionRule:
    """A score is scale * (query . key) - slope * (how many tokens the key lies back)."""

    scale: float
    window: int | None = None  # how many keys a token sees, its own among them
    slopes: Tensor | None = None  # [heads] float32, for ALiBi
    cap: float | None = None  # the scaled product x becomes cap * tanh(x / cap)
    sinks: Tensor | None = None  # [heads] float32: one more score in each softmax, which has no value
    causal: bool = False  # whatever `Sequences.bidirectional_counts` says


@dataclass(frozen=True)
class LayerCache:
    """The strides are the device's choice.

    Keys and values that are not 16- or 32-bit floats count in steps, rounded as `narrow` or `narrow_words` does.
    """

    keys: Tensor  # [blocks, KV heads, block size, head size]
    values: Tensor
    token_scales: Tensor | None = None  # [blocks, KV heads, 2, block size] float32, dynamic: the keys', the values'
    static_scales: Tensor | None = None  # [2, KV heads, head size] float32
    group: int = 0  # whose block tables it follows; layers of different groups share their tensors
    latent: int | None = None  # if set, `values` is only a view of each key's first so many elements

    @property
    def by_block(self) -> list[Tensor]:
        parts = (self.keys, None if self.latent else self.values, self.token_scales)
        return [each for each in parts if each is not None]


@dataclass(frozen=True)
class CacheKind:
    dtype: torch.dtype  # that of the weights, int16, int8 or float8_e4m3fn
    static: bool = False  # whether an 8-bit one has static steps

    def head_bytes(self, head_size: int) -> int:
        """Of one token's key and value."""
        return 2 * head_size * self.dtype.itemsize + self.scale_bytes

    @property
    def scale_bytes(self) -> int:
        """Of one token's `LayerCache.token_scales`, for one head."""
        return 8 if self.dtype in LARGEST and not self.static else 0


class Ops(Protocol):
    """Activations are [rows, width]. A row's result never depends on the values of other sequences' rows."""

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        """Copies a host [outputs, inputs] weight to the device. A gated one has the gate's rows first."""

    def pack_codes(self, codes: Codes, bias: Tensor | None = None, gated: bool = False) -> CodedMatrix: ...

    def group_experts(self, weights: Sequence[ExpertWeight]) -> ExpertGroup:
        """Copies no weight. Raises `ValueError` if they differ in shape or coding."""

    def allocate_cache(
        self,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        static_scales: Tensor | None = None,
        latent: int | None = None,
    ) -> LayerCache: ...

    def allocate_words(self, count: int) -> Tensor:
        """Long-lived int32 memory, of any content."""

    def embed(self, ids: Tensor, table: Matrix, residual: Tensor | None = None) -> Tensor: ...

    def add(self, x: Tensor, update: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float, cap: float | None = None) -> Tensor:
        """y = x * factor, and with a cap, cap * tanh(y / cap)."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_norm(self, x: Tensor, update: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor:
        """activation(x W + b) + residual. If gated, the activated first half multiplies the second."""

    def coded_embed(self, ids: Tensor, table: CodedMatrix, residual: Tensor | None = None) -> Tensor: ...

    def coded_linear(
        self, x: Tensor, matrix: CodedMatrix, activation: Activation = "none", residual: Tensor | None = None
    ) -> Tensor: ...

    def remap(self, x: Tensor, remap: Remap) -> Tensor: ...

    def adapt(self, y: Tensor, x: Tensor | None, slots: Tensor, site: Site) -> Tensor:
        """Changes y in place, each row by its slot's entry, and returns it. A norm's site has no x."""

    def activate(self, y: Tensor, activation: Activation, gated: bool) -> Tensor:
        """What `linear` does after its bias. A gated y has the gate's columns first."""

    def route(self, logits: Tensor, rule: RoutingRule) -> Routes: ...

    def scale_routes(self, routes: Routes, scales: Tensor) -> Routes:
        """Multiplies each weight by its expert's entry of `scales`, [experts] float32."""

    def mix_experts(
        self, x: Tensor, routes: Routes, experts: Experts, adapters: ExpertAdapters | None = None
    ) -> Tensor:
        """For each row, its experts' results times their weights, summed in the order of `routes`.

        An expert that `experts` does not hold adds nothing, and one that no row chose is not read.
        """

    def rotary(
        self, qkv: Tensor, positions: Tensor | None, slots: Tensor | None, table: Tensor | None, cache: LayerCache
    ) -> Tensor:
        """Rotates queries and keys, caches keys and values, and returns the queries.

        `table` is [positions, rotary size] in float32: cosines, then sines. Without `positions` it has
        a row for each token. Without `slots`, `qkv` has only queries, and the cache is left as it is.
        """

    def linear_heads(
        self, x: Tensor, matrices: HeadMatrices, slots: Tensor | None = None, site: Site | None = None
    ) -> Tensor:
        """Each head's columns times its own matrix. `site` is from `stack_sites`, and adapts the rows by `slots`."""

    def latent_rotary(
        self,
        absorbed: Tensor,
        queries: Tensor,
        keys: Tensor,
        positions: Tensor | None,
        slots: Tensor,
        table: Tensor,
        cache: LayerCache,
    ) -> Tensor:
        """Caches `keys`, which are a latent and then a part to rotate, and returns the queries for `attention`.

        A head's is its columns of `absorbed`, and then the rotated end of its columns of `queries`. In 8 bits, the
        rotary key has a token's scale for keys, and the latent has that for values. The rest is as in `rotary`.
        """

    def schedule(self, sequences: Sequences, tokens: int) -> Sequences:
        """Prepares `sequences` for `attention`, once for all the layers of a step."""

    def attention(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor: ...

    def packed_attention(
        self, qkv: Tensor, positions: Tensor | None, table: Tensor | None, texts: PackedTexts, rule: PackedRule
    ) -> Tensor:
        """Attention within each text, with no cache. The first three are as in `rotary`."""

    def pool(self, x: Tensor, rows: PooledRows, modes: Sequence[PoolingMode]) -> Tensor:
        """A row for each text: what each mode makes of its rows, side by side."""

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, indices: StateIndices) -> Tensor:
        """Of x's first columns. `states` is [slots, *shape.state] in float32, and a slot's layout is the device's."""

    def scan(self, x: Tensor, controls: Tensor, rule: Scan, states: Tensor, indices: StateIndices) -> Tensor:
        """x holds queries, keys and values, and the last columns of `controls` count. `states` as in `convolve`."""

    def gate(self, x: Tensor, gates: Tensor, first: int, function: GateFunction) -> Tensor:
        """x times the function of as many columns of `gates`, from `first` on; or of its only column."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts' columns side by side."""

    def gather(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def call(self, function: Callable[..., Tensor], width: int, *inputs: Tensor) -> Tensor:
        """Any torch code as one op, so that it can be recorded. It gives `width` values for each row of its inputs."""

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """One int32 token for each row; -1 where the logits allow none."""

    def score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores: ...

    def record(self, function: Callable[[Inputs], Tensor], largest: Inputs) -> Callable[[Inputs], Tensor]:
        """A faster `function`, whose result is valid until its next call.

        `function` may only pass tensors from one of the ops above to the next. `largest` is a
        tensor, or named tuples of them, with the most rows that a call will have.
        """
