"""What the scheduler asks of the runner, and what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tokenloom.tokens import AdapterVersion, Sampling, TokenScore
from tokenloom_worker.scheduling.tally import Tally

MAX_OUTSTANDING_PLANS = 8

# From a prompt, two numbers that its keys depend on: an anchor, which only the model reads, and how many of its first
# tokens are open, which is to say see each other. It may raise `InvalidArgumentError`.
PromptRule = Callable[[Sequence[int]], tuple[int, int]]


@dataclass(frozen=True, slots=True)
class InFlight:
    """The token that an earlier plan draws, named before its value is known."""

    plan: int
    slice: int


class Guide(Protocol):
    """Where a choice stands in its grammar."""

    def is_ready(self) -> bool:
        """Whether the grammar is compiled; the rest is for afterwards. It may raise `TokenloomError`."""

    def accept(self, token: int) -> bool:
        """Moves past a token, and says whether the grammar ends there. It may raise `InvalidArgumentError`."""

    def allows(self, tokens: Sequence[int]) -> int:
        """How many of these could come next, one after another."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""

    def mask(self, ahead: Sequence[int], may_stop: bool) -> bytes | None:
        """A bit for each token that may follow those `ahead`, lowest first. None if no draw there will be accepted."""


@dataclass(frozen=True, slots=True)
class Draw:
    """Everything that the next token depends on, apart from the logits."""

    sampling: Sampling
    choice: int
    position: int
    prompt_length: int
    seen: Tally | None = None  # if there are penalties; a copy of its own, which lacks a token in flight
    guide: Guide | None = None
    ahead: Sequence[int] = ()  # tokens before this one that the guide has yet to accept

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
class Encode:
    """A tile whose features go into a slot of the encoder cache, before the step's forward pass."""

    key: bytes
    slot: int
    pixels: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Features:
    """Rows of the encoder cache that take the place of a slice's embeddings, starting with the token at `offset`."""

    offset: int
    row: int
    count: int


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


@dataclass(frozen=True, slots=True)
class Slice:
    """Consecutive tokens of one sequence to compute. The cache holds all before `start`."""

    start: int
    tokens: Sequence[int] | InFlight
    blocks: Sequence[int]
    draw: Draw | None = None
    scoring: Scoring | None = None
    anchor: int = 0  # these two as `PromptRule` gives them
    open_tokens: int = 0
    features: Sequence[Features] = ()
    adaptation: Adaptation | None = None
    guesses: Sequence[int] = ()  # what `draw` and the draws after it may be; each right one yields a further token
    continues: bool = False  # whether it goes on from the slice before it

    @property
    def length(self) -> int:
        return 1 if isinstance(self.tokens, InFlight) else len(self.tokens)


@dataclass(frozen=True, slots=True)
class Transfers:
    """Copies between the cache and host memory, each a block and a slot. They start before the step, saves first."""

    saves: Sequence[tuple[int, int]]
    loads: Sequence[tuple[int, int]]
    urgent: bool  # whether this step reads what is loaded, and not only later ones


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Plans are run and committed in the order of their numbers. Several may be outstanding."""

    number: int
    slices: Sequence[Slice]
    encodes: Sequence[Encode] = ()
    transfers: Transfers | None = None


@dataclass(frozen=True, slots=True)
class SliceResult:
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenScore] = ()
    prompt_logprobs: Sequence[TokenScore] = ()
    error: str | None = None
