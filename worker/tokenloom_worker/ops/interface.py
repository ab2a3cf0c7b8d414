"""What the rest of the worker may ask of a device, and the records that it passes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.codes import FINE, RUNS, SPLIT, CodedMatrix, Codes, Coding, Packing, Remap, Rounding

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]
Inputs = TypeVar("Inputs")
Replay = Callable[[], Tensor]


class Sequences(NamedTuple):
    """Which rows of a batch belong together, and where their keys and values are. All int32."""

    query_counts: Tensor  # [sequences] consecutive rows; they are the last of the sequence's keys
    key_counts: Tensor  # [sequences]
    block_starts: Tensor  # [sequences] into block_ids
    block_ids: Tensor  # [blocks of all sequences]
    # [sequences] how many of its first keys all its tokens see, causal or not; never with a window or slopes
    bidirectional_counts: Tensor | None = None
    work: tuple[Tensor, ...] = ()  # whatever `Ops.schedule` adds for its own attention


class AdapterRows(NamedTuple):
    """All int32. A row of the base model has the slot `NO_ADAPTER`."""

    slots: Tensor  # [tokens]
    virtual: Tensor  # [tokens] which token of a learned prompt a row is, or -1
    logit_slots: Tensor  # [rows whose logits are wanted]


class GroupIndices(NamedTuple):
    """Where a cache group after the first has the batch's keys and values. All int32."""

    slot_mapping: Tensor  # [tokens]
    block_starts: Tensor  # [sequences] where each one's block table begins in `Sequences.block_ids`


class ForwardBatch(NamedTuple):
    """The inputs of one step. Indices are int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] for the position encoding alone
    slot_mapping: Tensor  # [tokens] block * block size + offset; this and the next are the first cache group's
    sequences: Sequences
    logit_rows: Tensor  # [rows whose logits are wanted]
    rope_lengths: Tensor  # [tokens] what the position encoding needs to know of each row's prompt
    embeddings: Tensor | None = None  # [tokens, hidden] in place of the token and position tables
    adapters: AdapterRows | None = None  # None on a worker without adapters
    other_groups: tuple[GroupIndices, ...] = ()

    def by_group(self, ops: "Ops") -> list[tuple[Tensor, Sequences]]:
        """For each `LayerCache.group`: its slot mapping, and its sequences, ready for `ops.attention`."""
        groups = [(self.slot_mapping, self.sequences.block_starts), *self.other_groups]
        return [
            (slot_mapping, ops.schedule(self.sequences._replace(block_starts=starts), len(self.positions)))
            for slot_mapping, starts in groups
        ]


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
class RoutingRule:
    """A token takes the experts with the highest logits, and of equal ones the first. NaN counts as highest."""

    top_k: int
    renormalize: bool  # whether their weights are the softmax of the chosen logits alone, or of all
    scale: float = 1.0  # multiplies the weights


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


@dataclass(frozen=True)
class LayerCache:
    """The strides are the device's choice. 8-bit keys and values count in steps, rounded as `Rounding` says."""

    keys: Tensor  # [blocks, KV heads, block size, head size]
    values: Tensor
    token_scales: Tensor | None = None  # [blocks, KV heads, 2, block size] float32, dynamic: the keys', the values'
    static_scales: Tensor | None = None  # [2, KV heads, head size] float32
    group: int = 0  # whose block tables it follows; layers of different groups share their tensors

    @property
    def by_block(self) -> list[Tensor]:
        return [each for each in (self.keys, self.values, self.token_scales) if each is not None]


@dataclass(frozen=True)
class CacheKind:
    dtype: torch.dtype  # that of the weights, int8 or float8_e4m3fn
    static: bool = False  # whether an 8-bit one has static steps

    def head_bytes(self, head_size: int) -> int:
        """Of one token's key and value."""
        return 2 * (head_size * self.dtype.itemsize + (4 if self.dtype.itemsize == 1 and not self.static else 0))


@dataclass(frozen=True)
class SamplingBatch:
    """How to draw from each row of logits. An edit changes one token's logit, and a row edits a token once."""

    settings: NDArray[np.float64]  # [rows, 6] temperature, top_k, top_p, min_p, repetition_penalty, uniform
    edit_starts: NDArray[np.int32]  # [rows + 1]
    edit_ids: NDArray[np.int32]  # [edits]
    edit_offsets: NDArray[np.float32]  # [edits] added after the repetition penalty
    edit_repeated: NDArray[np.bool_]  # [edits] whether the repetition penalty applies
    masks: NDArray[np.int32] | None = None  # [rows, vocabulary / 32] a bit for each allowed token, lowest first

    def rows(self, first: int, count: int) -> "SamplingBatch":
        starts = self.edit_starts[first : first + count + 1]
        own = slice(starts[0], starts[-1])
        edits = (self.edit_ids[own], self.edit_offsets[own], self.edit_repeated[own])
        masks = None if self.masks is None else self.masks[first : first + count]
        return SamplingBatch(self.settings[first : first + count], starts - starts[0], *edits, masks)


class Scores(NamedTuple):
    logprobs: Tensor  # [rows]
    top_ids: Tensor  # [rows, alternatives]
    top_logprobs: Tensor


class Ops(Protocol):
    """Activations are [rows, width]. A row's result never depends on the values of other sequences' rows."""

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        """Copies a host [outputs, inputs] weight to the device. A gated one has the gate's rows first."""

    def pack_codes(self, codes: Codes, bias: Tensor | None = None, gated: bool = False) -> CodedMatrix: ...

    def group_experts(self, weights: Sequence[ExpertWeight]) -> ExpertGroup:
        """Copies no weight. Raises `ValueError` if they differ in shape or coding."""

    def allocate_cache(
        self, shape: tuple[int, int, int, int], dtype: torch.dtype, static_scales: Tensor | None = None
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

    def mix_experts(
        self, x: Tensor, routes: Routes, experts: Experts, adapters: ExpertAdapters | None = None
    ) -> Tensor:
        """For each row, its experts' results times their weights, summed in the order of `routes`.

        An expert that `experts` does not hold adds nothing, and one that no row chose is not read.
        """

    def rotary(
        self, qkv: Tensor, positions: Tensor | None, slots: Tensor, table: Tensor | None, cache: LayerCache
    ) -> Tensor:
        """Rotates queries and keys, caches keys and values, and returns the queries.

        `table` is [positions, rotary size] in float32: cosines, then sines. Without `positions` it has
        a row for each token.
        """

    def schedule(self, sequences: Sequences, tokens: int) -> Sequences:
        """Prepares `sequences` for `attention`, once for all the layers of a step."""

    def attention(self, queries: Tensor, cache: LayerCache, sequences: Sequences, rule: AttentionRule) -> Tensor: ...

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


class Capturable(NamedTuple):
    """A function whose tensors never move or change shape."""

    prepare: Callable[[], None]  # fills its inputs with harmless values
    run: Replay


class DeviceLostError(Exception):
    """Nothing more will run on the device in this process."""


class Queue(Protocol):
    """A device runs its work in the order of the calls, but perhaps after they have returned."""

    @property
    def depth(self) -> int:
        """How many steps are worth having under way."""

    def upload(self, values: NDArray[np.int32], into: Tensor) -> None: ...

    def download(self, tensor: Tensor) -> Callable[[], NDArray[np.int32]]:
        """Returns a function that waits for the values."""

    def host_rows(self, count: int, width: int) -> Sequence[Tensor]:
        """int64 vectors in the kind of host memory that the device copies fastest."""

    def aside(self, work: Callable[[], None]) -> Callable[[], None]:
        """Queues `work` after all so far, but beside what follows. What follows a call of the result waits for it."""

    def wait(self) -> None:
        """Returns when all work is done, or raises `DeviceLostError`."""


@dataclass(frozen=True)
class Sizes:
    """The defaults are ragged on purpose."""

    hidden: int = 70
    mlp: int = 70
    vocabulary: int = 9003
    depth: int = 810  # of a matmul, which no kernel is compiled for


@dataclass(frozen=True)
class Probe:
    """What of a model decides which code its ops run."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    context: int  # the most keys in a sequence
    sizes: Sizes = Sizes()
    block_size: int = 16
    narrow_cache: CacheKind | None = None  # if it is not of `dtype`
    codings: tuple[Coding, ...] = ()
    max_lora_rank: int = 0  # 0 on a worker without adapters
    experts: int = 0  # that a router chooses from; 0 in a dense model
    top_k: int = 0

    @property
    def cache(self) -> CacheKind:
        return self.narrow_cache or CacheKind(self.dtype)


@dataclass(frozen=True)
class Claim:
    """Which device a process asks for, how much of it, and how it should run."""

    name: str = "auto"
    threads: int | None = None
    colocated: int = 1  # workers that share the device, this one among them
    local_rank: int = 0  # of this process, among its worker's on this machine
    local_ranks: int = 1
    batch_invariant: bool = False
    graphs: bool = True
    floats: bool = False  # whether unquantized weights must be multiplied as floats
    records: Path | None = None  # a folder where the device may note what need not be checked again


class FreeMemory(Protocol):
    def __call__(self, fraction: float = 1.0) -> int:
        """What is left of that fraction of this process's share of the device, if nobody else holds it."""


@dataclass(frozen=True)
class Traits:
    """What is known of a device without opening it."""

    on_host: bool  # whether it computes on the host's own memory
    packing: Packing
    fast_roundings: Collection[torch.dtype]  # the types in which a matmul is faster if its activations are too
    runtime_bytes: int  # of the device, that a process takes before it loads a model
    operations_per_copied_byte: float  # how many it does in the time that a byte takes from host memory
    batch_tokens: int  # defaults that suit this device
    batch_size: int
    logit_rows: int  # at a time, so that scoring a long prompt never holds a [tokens, vocabulary] tensor
    # A rounding to 16 bits, if 8-bit weights take that as fast as one to 8: `SPLIT` where there is a matrix unit.
    for_bytes: Rounding | None = field(default=None, kw_only=True)

    def rounding_for(self, bits: int) -> Rounding | None:
        """What suits `int8` and `int4`. A GPU's integer matmul is faster only with one step for a whole row."""
        if not self.on_host or torch.int8 not in self.fast_roundings:
            return None
        return self.for_bytes if bits == 8 and self.for_bytes else Rounding(steps="span")

    def fine_rounding(self, coding: Coding) -> Rounding | None:
        """What suits the other weight-only formats in a 16-bit model."""
        if self.has_unit and coding.bits == 8:  # few rows would wait for 4 bits to be widened
            return coding.amx_rounding
        if torch.int16 not in self.fast_roundings or coding.levels == "e4m3":
            return None
        return RUNS if coding.plain else FINE

    @property
    def has_unit(self) -> bool:
        return self.for_bytes == SPLIT


@dataclass(frozen=True)
class Device(Traits):
    ops: Ops
    queue: Queue
    # Makes a faster form of each function; give the largest first. If that fails, it says so and returns none.
    # A result is valid until the next replay of any of them.
    capture: Callable[[Sequence[Capturable]], list[Replay]] | None
    name: str  # for people: the hardware
    place: torch.device
    activation_dtype: torch.dtype
    kernels: str  # for people: which implementation `ops` is
    layout: str  # names how `ops.pack` lays weights out
    reproducible: bool
    fallbacks: Collection[str]  # tuned ops that failed their check, and run as their reference ops
    free_memory: FreeMemory
    host_memory: Callable[[], int]  # what this process may still take there
    peak_memory: Callable[[Callable[[], None]], int]  # how much more it holds at most while a function runs
