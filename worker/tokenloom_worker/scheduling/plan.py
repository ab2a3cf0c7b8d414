"""What the scheduler asks of the runner, and what comes back."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tokenloom.errors import TokenloomError
from tokenloom.protocol.tokens import AdapterVersion, Sampling, TokenScore
from tokenloom_worker.kv_cache.connectors.host import Transfers
from tokenloom_worker.kv_cache.groups import CacheGroups
from tokenloom_worker.kv_cache.manager import KVCacheManager
from tokenloom_worker.kv_cache.states import NO_STATE, StateManager, StateSlots
from tokenloom_worker.scheduling.token_counts import TokenCounts

MAX_OUTSTANDING_PLANS = 8

# From a prompt, two numbers that its keys depend on: its rope length, which only the position encoding reads, and its
# bidirectional prefix, which is how many of its first tokens see each other. It may raise `InvalidArgumentError`.
PromptRule = Callable[[Sequence[int]], tuple[int, int]]
TowerEdits = Mapping[str, Any]  # what an adapter does to the vision tower; only the runner reads it


@dataclass(frozen=True)
class Limits:
    blocks: int
    block_size: int
    max_model_len: int  # no longer than the blocks can hold, so that a sequence always fits alone
    max_batch_tokens: int
    max_batch_size: int
    host_blocks: int = 0
    groups: CacheGroups = field(default_factory=CacheGroups)
    states: int = 0  # slots for recurrent state, if the model has any
    host_states: int = 0
    # Whether the device computes an answer's tokens in another order than a prompt's. To keep their bits, it must then
    # be told which is which, also when they are recomputed, and an answer's blocks cannot serve as a prompt's.
    answers_differ: bool = False

    @property
    def swaps(self) -> bool:
        return bool(self.host_blocks or self.host_states)

    def cache_manager(self) -> KVCacheManager:
        policies = self.groups.policies(self.block_size, self.max_batch_tokens)
        states = StateManager(self.states, self.block_size, self.host_states) if self.states else None
        return KVCacheManager(self.blocks, self.block_size, policies, self.host_blocks, states)

    def tokens_in(self, blocks: int) -> int:
        """That so many blocks hold for all layers."""
        return blocks * self.block_size // len(self.groups)


@dataclass(slots=True)  # not frozen, which would take four times as long to make
class InFlight:
    """The token that an earlier plan draws, named before its value is known."""

    plan: int
    slice: int


class MaskPostponedError(Exception):
    """A mask would take too long to make within a step."""


class Guide(Protocol):
    """Where a choice stands in its grammar. The gate says when it may be asked."""

    @property
    def error(self) -> TokenloomError | None:
        """Why its request cannot go on."""

    def can_accept(self, tokens: Sequence[int]) -> bool:
        """Whether `accept` would be quick. If not, it gets ready for these meanwhile, and they must be drawn again."""

    def accept(self, token: int) -> bool:
        """Moves past a token, and says whether the grammar ends there. It may raise `InvalidArgumentError`."""

    def allows(self, tokens: Sequence[int]) -> int:
        """How many of these could come next, one after another. If finding out is slow, it may say fewer."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""

    def mask(self, ahead: Sequence[int], may_stop: bool) -> bytes | None:
        """A bit for each token that may follow those `ahead`, lowest first. None if no draw there will be accepted.

        It may raise `MaskPostponedError`.
        """

    def postpone(self) -> None:
        """Notes that a step went without its mask."""

    def lend(self, job: Future[Any]) -> None:
        """Notes that another thread uses it until the job is done."""


class SamplingMetadata(NamedTuple):
    """Everything that the next token depends on, apart from the logits."""

    sampling: Sampling
    choice: int
    position: int
    prompt_length: int
    seen: TokenCounts | None = None  # if there are penalties; a copy of its own, which lacks a token in flight
    guide: Guide | None = None
    ahead: Sequence[int] = ()  # tokens before this one that the guide has yet to accept
    recent: Sequence[int] = ()  # the answer's end, if sequences are banned; it lacks a token in flight

    @property
    def may_stop(self) -> bool:
        return self.position - self.prompt_length >= self.sampling.min_tokens


@dataclass(frozen=True, slots=True)
class Scoring:
    """Asks how likely `targets` are after the slice's tokens, starting with the one at `offset`."""

    offset: int
    targets: Sequence[int]
    alternatives: int


@dataclass(frozen=True, slots=True)
class Pixels:
    """Of one tile."""

    data: bytes = field(repr=False)  # [height, width, 3]
    token_grid: Sequence[int] = ()  # as `ImageRule` gives it


@dataclass(frozen=True, slots=True)
class Encode:
    """A tile whose features go into slots of the encoder cache, before the step's forward pass."""

    key: bytes
    slots: Sequence[int]
    pixels: Pixels
    edits: TowerEdits | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Features:
    """Rows of the encoder cache that take the place of a slice's embeddings, starting with the token at `offset`."""

    offset: int
    row: int
    count: int


class Grid(NamedTuple):
    """An image whose tokens are rotated by their row and column."""

    start: int
    rows: int
    columns: int


@dataclass(frozen=True, slots=True)
class AdapterTraits:
    vocab_size: int
    virtual: int = 0  # tokens of a learned prompt or prefix, which go before all others
    ready_made: bool = False  # they bring their keys and values, which are not rotated
    skipped: int = 0  # how many of them take up no position


@dataclass(frozen=True, slots=True)
class Adaptation:
    """An adapter on the device."""

    version: AdapterVersion
    slot: int
    traits: AdapterTraits
    tower: TowerEdits | None = field(default=None, repr=False, compare=False)


class Slice(NamedTuple):
    """Consecutive tokens of one sequence to compute. The cache holds all before `start`."""

    start: int
    tokens: Sequence[int] | InFlight
    block_tables: Sequence[Sequence[int]]  # by cache group; entries before a window's first block mean nothing
    draw: SamplingMetadata | None = None
    scoring: Scoring | None = None
    rope_length: int = 0  # these two as `PromptRule` gives them
    bidirectional_prefix: int = 0  # or the end of the image in which it starts, if that one's tokens see each other
    features: Sequence[Features] = ()
    adaptation: Adaptation | None = None
    draft_tokens: Sequence[int] = ()  # what `draw` and the next draws may be; each right one yields a further token
    continues: bool = False  # whether it goes on from the slice before it
    state: StateSlots = NO_STATE
    grids: Sequence[Grid] = ()  # all of its sequence's
    prompt_length: int = 0  # its sequence's, if `Limits.answers_differ`

    @property
    def length(self) -> int:
        return 1 if isinstance(self.tokens, InFlight) else len(self.tokens)


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Plans are run and committed in the order of their numbers. Several may be outstanding."""

    number: int
    slices: Sequence[Slice]
    encodes: Sequence[Encode] = ()
    transfers: Transfers | None = None
    state_transfers: Transfers | None = None


@dataclass(slots=True)  # as for `InFlight`
class SliceResult:
    token_ids: Sequence[int] = ()  # none if the draw was postponed for its mask
    logprobs: Sequence[TokenScore] = ()
    prompt_logprobs: Sequence[TokenScore] = ()
    error: str | None = None
    refused: bool = False  # the error is the request's fault
