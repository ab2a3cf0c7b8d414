"""The state of one choice of one request."""

import hashlib
import math
from array import array
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.protocol.images import PlacedImage
from tokenloom.protocol.tokens import FinishReason, TokenEvent, TokenRequest, TokenScore
from tokenloom_worker.kv_cache.block_pool import hash_block
from tokenloom_worker.kv_cache.manager import Allocation
from tokenloom_worker.kv_cache.states import StateSlots
from tokenloom_worker.scheduling.plan import (
    MAX_OUTSTANDING_PLANS,
    Adaptation,
    Features,
    Grid,
    Guide,
    InFlight,
    Limits,
    PromptRule,
    SamplingMetadata,
    Scoring,
    Slice,
    SliceResult,
)
from tokenloom_worker.scheduling.token_counts import TokenCounts

_make = tuple.__new__


class Rank(NamedTuple):
    """Lower goes first."""

    priority: int
    arrival: int
    choice: int


class Tenant(NamedTuple):
    """The requests of one API key at one priority."""

    priority: int
    name: str
    weight: int


@dataclass(frozen=True, slots=True)
class Tile:
    """The part of an image that is encoded at once, and the tokens that stand for it."""

    start: int
    end: int
    key: bytes  # of its content and the cache salt, since the time that a hit saves would show what others sent
    image: PlacedImage
    number: int  # within the image
    bidirectional: bool  # its tokens see each other
    grid: Grid | None


class Sequence:
    def __init__(
        self,
        key: int,
        request: TokenRequest,
        choice: int,
        arrival: int,
        salt: bytes,
        traits: tuple[int, int],
        limits: Limits,
        runs_ahead: bool,
        tiles: abc.Sequence[Tile],
        adaptation: Adaptation | None,
        guide: Guide | None,
    ) -> None:
        self.tiles, self.adaptation, self.guide = tiles, adaptation, guide
        self._grids = [tile.grid for tile in tiles if tile.grid]
        self._bidirectional = [tile for tile in tiles if tile.bidirectional]
        self.virtual = adaptation.traits.virtual if adaptation else 0  # its first tokens; their ids mean nothing
        self.rope_length, self.bidirectional_prefix = traits
        self.key, self.turn = key, request.turn
        self.remote = request if request.source else None  # for another worker to compute; that is tried once
        self.receiving = False  # whether its blocks are on their way from there
        self.choice = choice
        self.rank = Rank(request.priority, arrival, choice)
        self.tenant = Tenant(request.priority, request.tenant, max(request.tenant_weight, 1))
        self.sampling = request.sampling
        self.prompt_length = self.virtual + len(request.prompt)
        self._longest = self.prompt_length + self.sampling.max_tokens
        # An array has a tenth of a list's size.
        self.tokens = array("i", [*[0] * self.virtual, *request.prompt, *request.choices[choice]])
        # The other choices, held back until this one has put the prompt in the cache for them.
        self.followers: list[Sequence] = []

        # A request's first choice reports on the prompt, in its first events.
        self.owes_report = choice == next(iter(request.choices))
        self.cached_tokens: int | None = None
        self._wants_scores = self.owes_report and self.sampling.prompt_logprobs is not None
        self._scored = self.virtual  # prompt tokens whose scores have been reported, or never are
        self._seen: TokenCounts | None = None
        # Blocks of virtual tokens alone hold nothing of the request's, so the salt enters only after them.
        self._salt, root = hashlib.sha256(salt).digest(), adaptation.version.digest if adaptation else ""
        if adaptation and not adaptation.traits.ready_made:
            root += f" {traits} {self.tokens[: self.bidirectional_prefix]}"
        self._hashes, self._block_size = [hashlib.sha256(root.encode()).digest()], limits.block_size
        self._answer_start = self.prompt_length if limits.answers_differ else 0

        # How many of the answer's last tokens decide whether the next one would complete a banned sequence.
        self._lookback = max(map(len, self.sampling.banned_sequences), default=1) - 1
        # How many tokens may be in flight while it goes on. The runner can add one to a draw that depends on them.
        needs_tokens = self.sampling.penalizes or guide or self._lookback
        self._most_ahead = (1 if needs_tokens else MAX_OUTSTANDING_PLANS) if runs_ahead else 0
        self.is_plain = not (needs_tokens or tiles or self._wants_scores)  # so a token's slice needs nothing looked up
        plain = Slice(0, (), (), None, None, *traits, adaptation=adaptation, prompt_length=self._answer_start)
        self._plain_fields = plain[Slice._fields.index("draw") + 1 :]

        self.has_stepped = False
        self.under_way_since: float = math.inf  # how many requests had arrived when its second step ended
        self.is_streaming = False  # whether it is plain, and past all that comes with an answer's first tokens
        self.allocation: Allocation | None = None  # while it runs
        self.epoch = 0  # rises with each preemption or postponed draw; results planned in an earlier epoch are void
        self._restart_at(0)

    def enter(self, allocation: Allocation) -> None:
        self.allocation, self.planned = allocation, allocation.computed

    def leave(self) -> None:
        self.allocation = None
        self._restart_at(0)

    def _restart_at(self, position: int) -> None:
        self.epoch += 1
        self.planned = position  # tokens that are in the cache, or will be once the outstanding plans have run
        self.in_flight = 0  # tokens that outstanding plans will draw
        self.drafting = False  # whether a slice with draft tokens is under way
        self._last_draw: InFlight | None = None

    @property
    def blocks(self) -> Allocation:
        """Of one that runs."""
        assert self.allocation
        return self.allocation

    @property
    def pending(self) -> int:
        """How many tokens could be computed now."""
        length = len(self.tokens) + self.in_flight
        if self.in_flight > self._most_ahead or self.drafting or self.receiving or length >= self._longest:
            return 0
        return length - self.planned

    @property
    def indivisible(self) -> int:
        """How many of those must be computed in one step, since they attend to each other."""
        return max(self._bidirectional_end() - self.planned, 0)

    @property
    def contiguous(self) -> int:
        """How many of those may be in one slice. Only at a slice's start can tokens see those that follow."""
        later = (tile.start - self.planned for tile in self._bidirectional if tile.start > self.planned)
        return next(later, self.pending)

    def _bidirectional_end(self) -> int:
        for tile in self._bidirectional:
            if tile.start <= self.planned < tile.end:
                return tile.end
        return self.bidirectional_prefix

    @property
    def left(self) -> int:
        """How many more tokens it may generate."""
        return self._longest - len(self.tokens)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: not those whose logits are still wanted."""
        return max(self._scored - 1, self.virtual) if self._scoring else len(self.tokens) - 1

    @property
    def _scoring(self) -> bool:
        return self._wants_scores and self._scored < self.prompt_length

    def tiles_ahead(self) -> abc.Sequence[Tile]:
        """Those with tokens that are yet to be planned."""
        return [tile for tile in self.tiles if tile.end > self.planned] if self.planned < self.prompt_length else ()

    def block_hash(self, index: int) -> bytes:
        for block in range(len(self._hashes) - 1, index + 1):
            start, end = block * self._block_size, (block + 1) * self._block_size
            images = b"".join([hash_block(tile.key, [tile.start]) for tile in self.tiles if start <= tile.start < end])
            salt = self._salt if start <= self.virtual < end else b""
            if self._answer_start and start <= self._answer_start < end:
                salt += b"answer %d" % self._answer_start
            self._hashes.append(hash_block(self._hashes[-1] + salt, self.tokens[start:end], images))
        return self._hashes[index + 1]

    def next_slice(self, length: int, place: InFlight, features: abc.Sequence[Features], state: StateSlots) -> Slice:
        """Hands out the next `length` pending tokens, as the slice at `place`."""
        start, end = self.planned, self.planned + length
        tokens = self._last_draw if self.in_flight and self._last_draw else self.tokens[start:end]
        scoring = None
        if self._wants_scores and self._scoring:
            first, last = max(start, self.reusable), min(end, self.prompt_length - 1)
            if first < last:
                scoring = Scoring(first - start, self.tokens[first + 1 : last + 1], self.sampling.prompt_logprobs or 0)
        draw = None
        if end == len(self.tokens) + self.in_flight:
            if not self._seen and self.sampling.penalizes:
                prompt = self.tokens[self.virtual : self.prompt_length]
                self._seen = TokenCounts.of(prompt, self.tokens[self.prompt_length :])
            seen = self._seen and self._seen.copy()
            draw = SamplingMetadata(self.sampling, self.choice, end, self.prompt_length, seen, self.guide)
            if self._lookback:
                draw = draw._replace(recent=self.tokens[max(self.prompt_length, len(self.tokens) - self._lookback) :])
            self.in_flight += 1
            self._last_draw = place
        traits = (self.rope_length, self._bidirectional_end(), features, self.adaptation)
        self.planned = end
        tables, grids, answer = self.blocks.block_tables, self._grids, self._answer_start
        return Slice(start, tokens, tables, draw, scoring, *traits, state=state, grids=grids, prompt_length=answer)

    def next_token(self, place: InFlight) -> Slice:
        """`next_slice` for the one pending token of a sequence that `is_plain`. Most slices are such."""
        assert self.allocation
        start = self.planned
        tokens = self._last_draw if self.in_flight and self._last_draw else self.tokens[start:]
        self.planned, self._last_draw = start + 1, place
        self.in_flight += 1
        # Without the named tuples' own constructors, which would take a third of the time.
        draw = _make(SamplingMetadata, (self.sampling, self.choice, start + 1, self.prompt_length, None, None, (), ()))
        return _make(Slice, (start, tokens, self.allocation.block_tables, draw) + self._plain_fields)  # noqa: RUF005

    def accept_token(self, result: SliceResult) -> TokenEvent | None:
        """`accept` for one token of a sequence that `is_streaming`, unless it ends there. Else it does nothing."""
        drawn, tokens = result.token_ids, self.tokens
        if self.drafting or not drawn or drawn[0] in self.sampling.stop_token_ids or len(tokens) + 1 >= self._longest:
            return None
        tokens.append(drawn[0])
        self.in_flight -= 1
        return TokenEvent(self.key, self.choice, drawn, result.logprobs)

    def accept(self, piece: Slice, result: SliceResult) -> TokenEvent | None:
        """Takes in a slice's result. There is an event if it drew or scored tokens. Its guide may raise."""
        scores, drawn = result.prompt_logprobs, result.token_ids
        if self._wants_scores and self._scored == self.virtual:
            scores = [TokenScore(self.tokens[self.virtual], None), *scores]
        self._scored += len(scores)
        if self.guide and piece.draw and not (drawn and self.guide.can_accept(drawn)):
            # It draws again, with the same random number, once its guide is ready.
            self._restart_at(len(self.tokens) - 1)
            drawn = ()
        if not drawn:
            return TokenEvent(self.key, self.choice, prompt_logprobs=scores) if scores else None
        self.in_flight -= 1
        count, finish = 0, None
        for token in drawn:
            self.tokens.append(token)
            if self._seen:
                self._seen.add(token)
            count += 1
            if (self.guide and self.guide.accept(token)) or token in self.sampling.stop_token_ids:
                finish = FinishReason.STOP
            elif len(self.tokens) - self.prompt_length >= self.sampling.max_tokens:
                finish = FinishReason.LENGTH
            if finish:
                break
        self.planned += count - 1  # the accepted draft tokens; the keys of rejected ones will be overwritten
        self.drafting = False
        cached = self.cached_tokens if self.owes_report else None
        self.owes_report = False
        return TokenEvent(self.key, self.choice, drawn[:count], result.logprobs[:count], finish, cached, scores)


def sequences_of(
    key: int,
    request: TokenRequest,
    arrival: int,
    salt: str,
    rule: PromptRule,
    limits: Limits,
    runs_ahead: bool,
    tiles: abc.Sequence[Tile],
    adaptation: Adaptation | None,
    guides: abc.Mapping[int, Guide],
) -> dict[int, Sequence]:
    """By choice. Their blocks' hashes cover all else that the keys depend on, which `rule` reads off the prompt."""
    virtual, skipped = (adaptation.traits.virtual, adaptation.traits.skipped) if adaptation else (0, 0)
    rope_length, opened = rule([*[0] * (virtual - skipped), *request.prompt] if virtual else request.prompt)
    traits = rope_length, opened and opened + skipped
    salt = f"{traits} {list(request.prompt[: traits[1]])} {salt}"
    common = (arrival, salt.encode(), traits, limits, runs_ahead, tiles, adaptation)
    return {choice: Sequence(key, request, choice, *common, guides.get(choice)) for choice in request.choices}
