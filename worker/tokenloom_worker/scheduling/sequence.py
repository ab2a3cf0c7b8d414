"""The state of one choice of one request."""

import hashlib
import math
from array import array
from collections import abc
from dataclasses import dataclass

from tokenloom.images import PlacedImage
from tokenloom.tokens import FinishReason, TokenEvent, TokenRequest, TokenScore
from tokenloom_worker.scheduling.block_pool import hash_block
from tokenloom_worker.scheduling.plan import (
    MAX_OUTSTANDING_PLANS,
    Adaptation,
    Draw,
    Features,
    Guide,
    InFlight,
    Scoring,
    Slice,
    SliceResult,
)
from tokenloom_worker.scheduling.tally import Tally


@dataclass(frozen=True, slots=True)
class Tile:
    """The part of an image that is encoded at once, and the tokens that stand for it."""

    start: int
    end: int
    key: bytes  # of its content and the cache salt, since the time that a hit saves would show what others sent
    image: PlacedImage
    number: int  # within the image


def tiles_of(request: TokenRequest, tile_tokens: int, virtual: int) -> list[Tile]:
    salt = request.cache_salt.encode()
    return [
        Tile(virtual + start, virtual + start + tile_tokens, hash_block(image.digest, [number], salt), image, number)
        for image in request.images
        for number, start in enumerate(image.tile_starts)
    ]


class Sequence:
    def __init__(
        self,
        key: int,
        request: TokenRequest,
        choice: int,
        arrival: int,
        salt: bytes,
        runs_ahead: bool,
        traits: tuple[int, int],
        tiles: abc.Sequence[Tile],
        adaptation: Adaptation | None = None,
        guide: Guide | None = None,
    ) -> None:
        self.tiles, self.adaptation, self.guide = tiles, adaptation, guide
        self.virtual = adaptation.traits.virtual if adaptation else 0  # its first tokens; their ids mean nothing
        self.anchor, self.open_tokens = traits
        self.key = key
        self.choice = choice
        self.rank = (request.priority, arrival, choice)  # lower runs first and is preempted last
        self.sampling = request.sampling
        self.prompt_length = self.virtual + len(request.prompt)
        # An array has a tenth of a list's size.
        self.tokens = array("i", [*[0] * self.virtual, *request.prompt, *request.choices[choice]])
        # The other choices, held back until this one has put the prompt in the cache for them.
        self.followers: list[Sequence] = []

        # A request's first choice reports on the prompt, in its first events.
        self.owes_report = choice == next(iter(request.choices))
        self.cached_tokens: int | None = None
        self._wants_scores = self.owes_report and self.sampling.prompt_logprobs is not None
        self._scored = self.virtual  # prompt tokens whose scores have been reported, or never are
        self._seen: Tally | None = None
        # Blocks of virtual tokens alone hold nothing of the request's, so the salt enters only after them.
        self._salt, root = hashlib.sha256(salt).digest(), adaptation.version.digest if adaptation else ""
        if adaptation and not adaptation.traits.ready_made:
            root += f" {traits} {self.tokens[: self.open_tokens]}"
        self._hashes = [hashlib.sha256(root.encode()).digest()]

        # How many tokens may be in flight while it goes on. The runner can add one to a draw's tally or guide.
        self._most_ahead = (1 if self.sampling.penalizes or guide else MAX_OUTSTANDING_PLANS) if runs_ahead else 0

        self.streaming_since: float = math.inf  # how many requests had arrived when it drew its second token
        self.stint = 0  # counts losses of the blocks; results planned in an earlier stint are void
        self.enter([], 0)

    def enter(self, blocks: list[int], reused_tokens: int, loaded_tokens: int = 0) -> None:
        self.blocks = blocks
        # Tokens that are in the cache, or will be once the outstanding plans have run.
        self.planned = reused_tokens + loaded_tokens
        self.published = reused_tokens
        self._in_flight = 0
        self.guessing = False  # whether a slice with guesses is under way
        self._last_draw: InFlight | None = None

    def leave(self) -> None:
        self.stint += 1
        self.enter([], 0)

    @property
    def pending(self) -> int:
        """How many tokens could be computed now."""
        length = len(self.tokens) + self._in_flight
        if (
            self._in_flight > self._most_ahead
            or self.guessing
            or length - self.prompt_length >= self.sampling.max_tokens
        ):
            return 0
        return length - self.planned

    @property
    def left(self) -> int:
        """How many more tokens it may generate."""
        return self.prompt_length + self.sampling.max_tokens - len(self.tokens)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: not those whose logits are still wanted."""
        return max(self._scored - 1, self.virtual) if self._scoring else len(self.tokens) - 1

    @property
    def hashes(self) -> list[bytes]:
        """Of the blocks that `block_hash` has been asked for."""
        return self._hashes[1:]

    @property
    def _scoring(self) -> bool:
        return self._wants_scores and self._scored < self.prompt_length

    def tiles_ahead(self) -> abc.Sequence[Tile]:
        """Those with tokens that are yet to be planned."""
        return [tile for tile in self.tiles if tile.end > self.planned] if self.planned < self.prompt_length else ()

    def block_hash(self, index: int, block_size: int) -> bytes:
        for block in range(len(self._hashes) - 1, index + 1):
            start, end = block * block_size, (block + 1) * block_size
            images = b"".join(hash_block(tile.key, [tile.start]) for tile in self.tiles if start <= tile.start < end)
            salt = self._salt if start <= self.virtual < end else b""
            self._hashes.append(hash_block(self._hashes[-1] + salt, self.tokens[start:end], images))
        return self._hashes[index + 1]

    def next_slice(self, length: int, place: InFlight, features: abc.Sequence[Features] = ()) -> Slice:
        """Hands out the next `length` pending tokens, as the slice at `place`."""
        start, end = self.planned, self.planned + length
        tokens = self._last_draw if self._in_flight and self._last_draw else self.tokens[start:end]
        scoring = None
        if self._scoring:
            first, last = max(start, self.reusable), min(end, self.prompt_length - 1)
            if first < last:
                scoring = Scoring(first - start, self.tokens[first + 1 : last + 1], self.sampling.prompt_logprobs or 0)
        draw = None
        if length == self.pending:
            if self.sampling.penalizes and not self._seen:
                prompt = self.tokens[self.virtual : self.prompt_length]
                self._seen = Tally.of(prompt, self.tokens[self.prompt_length :])
            seen = self._seen and self._seen.copy()
            draw = Draw(self.sampling, self.choice, end, self.prompt_length, seen, self.guide)
            self._in_flight += 1
            self._last_draw = place
        self.planned = end
        traits = (self.anchor, self.open_tokens, features, self.adaptation)
        return Slice(start, tokens, self.blocks[:], draw, scoring, *traits)

    def accept(self, result: SliceResult) -> TokenEvent | None:
        """Takes in a slice's result. There is an event if it drew or scored tokens. Its guide may raise."""
        scores = result.prompt_logprobs
        if self._wants_scores and self._scored == self.virtual:
            scores = [TokenScore(self.tokens[self.virtual], None), *scores]
        self._scored += len(scores)
        if not result.token_ids:
            return TokenEvent(self.key, self.choice, prompt_logprobs=scores) if scores else None
        self._in_flight -= 1
        count, finish = 0, None
        for token in result.token_ids:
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
        self.planned += count - 1  # the right guesses; the keys of wrong ones will be overwritten
        self.guessing = False
        cached = self.cached_tokens if self.owes_report else None
        self.owes_report = False
        return TokenEvent(
            self.key, self.choice, result.token_ids[:count], result.logprobs[:count], finish, cached, scores
        )
