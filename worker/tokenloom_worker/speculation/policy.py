"""Decides how many tokens to draft for each stream: those that are likely enough to be worth their rows.

A draft token is accepted only if the model draws that very token there, with that position's own random number. So
drafts decide how many tokens a step yields, and never which.
"""

import heapq
import itertools
from collections import abc
from typing import Protocol

from tokenloom_worker.kv_cache.manager import KVCacheManager
from tokenloom_worker.scheduling.pace import Pace
from tokenloom_worker.scheduling.plan import InFlight, Slice
from tokenloom_worker.scheduling.sequence import Sequence

MOST_DRAFTS = 15  # for a stream in a step
_MARGIN = 1.15  # both the rates and the prices are estimates
_LEAST_RATE, _BEST_RATE = 0.1, 0.98


class AcceptanceRate:
    """How often recent draft tokens of a kind were accepted."""

    __slots__ = ("_accepted", "_tries")

    def __init__(self) -> None:
        self._accepted = self._tries = 0.0

    def note(self, accepted: bool) -> None:
        self._accepted, self._tries = 0.97 * self._accepted + accepted, 0.97 * self._tries + 1

    def fade(self) -> None:
        self._accepted, self._tries = 0.99 * self._accepted, 0.99 * self._tries

    def get(self, prior: float) -> float:
        return (self._accepted + 4 * prior) / (self._tries + 4)


class Proposer(Protocol):
    @property
    def seconds(self) -> float:
        """That drafting one token takes."""

    def acceptance_rates(self, sequence: Sequence) -> abc.Iterator[float]:
        """For each further draft token, the chance that it is accepted if those before it are."""

    def propose(self, counts: abc.Mapping[Sequence, int]) -> abc.Mapping[Sequence, abc.Sequence[int]]:
        """At most that many draft tokens for each, after `acceptance_rates` was asked about it."""

    def forget(self, sequence: Sequence) -> None: ...


class Speculator:
    """The scheduler's `Speculation`. Of several proposers, each step has the one that promises most."""

    def __init__(self, proposer: Proposer, pace: Pace, *others: Proposer) -> None:
        self.proposer, self._proposers, self._pace = proposer, (proposer, *others), pace

    def wants_tokens(self, running: abc.Sequence[Sequence]) -> bool:
        if not running or any(each.planned < each.prompt_length for each in running):
            return False
        if any(each.drafting for each in running):
            return True
        bars = self._bars(len(running)).items()
        return any(next(proposer.acceptance_rates(each), 0) > bar for proposer, bar in bars for each in running)

    def add_drafts(self, slices: list[Slice], owners: abc.Sequence[Sequence], cache: KVCacheManager, rows: int) -> int:
        """Only to a step of single tokens. Draft tokens use spare batch slots and blocks, and displace no request."""
        proposers = self._bars(len(slices))
        for idle in self._proposers:
            if idle.seconds and idle not in proposers:  # its price wears off only while it is asked
                idle.acceptance_rates(owners[0])
        if not rows or not proposers:
            return 0
        if any(not piece.draw or isinstance(piece.tokens, InFlight) or piece.length > 1 for piece in slices):
            return 0
        added = 0
        for each, drafts in self._propose(proposers, owners, rows).items():
            count = cache.states.room_for_drafts(len(drafts)) if cache.states else len(drafts)
            if drafts := drafts[: cache.extend(each.blocks, each.planned + count) - each.planned]:
                index, each.drafting = owners.index(each), True
                piece, state = slices[index], slices[index].state
                if cache.states and each.blocks.states:
                    state = cache.states.add_drafts(each.blocks.states, state, piece.start, len(drafts))
                slices[index] = piece._replace(block_tables=each.blocks.block_tables, draft_tokens=drafts, state=state)
                added += len(drafts)
        return added

    def forget(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.forget(sequence)

    def _bars(self, streams: int) -> dict[Proposer, float]:
        """The proposers that could pay, each with the chance that its first draft token needs."""
        bars = {each: self._break_even(each, streams, streams, 0) for each in self._proposers}
        return {each: bar for each, bar in bars.items() if bar < _BEST_RATE}

    def _propose(
        self, proposers: abc.Iterable[Proposer], streams: abc.Sequence[Sequence], rows: int
    ) -> dict[Sequence, abc.Sequence[int]]:
        forced = {each: tokens for each in streams if each.guide and (tokens := each.guide.forced())}

        def rates(proposer: Proposer, each: Sequence) -> abc.Iterator[float]:
            own = [_BEST_RATE] * len(forced[each]) if each in forced else proposer.acceptance_rates(each)
            return itertools.islice(own, min(MOST_DRAFTS, each.left - 1))

        offers = {own: self._share(own, [rates(own, each) for each in streams], rows) for own in proposers}
        proposer, (_, counts) = max(offers.items(), key=lambda offer: offer[1][0])
        wanted = {each: count for each, count in zip(streams, counts, strict=True) if count}
        drafts = {each: tokens[: wanted.pop(each, 0)] for each, tokens in forced.items()}
        for each, proposed in proposer.propose(wanted).items() if wanted else ():
            drafts[each] = proposed[: each.guide.allows(proposed)] if each.guide else proposed
        return drafts

    def _share(
        self, proposer: Proposer, rates: abc.Sequence[abc.Iterator[float]], rows: int
    ) -> tuple[float, list[int]]:
        """Takes the likeliest draft token of any stream for as long as that raises the step's tokens per second.

        Returns those, and how many it took for each stream.
        """
        counts, tokens = [0] * len(rates), float(len(rates))
        heap = [(-next(own, 0), index) for index, own in enumerate(rates)]
        heapq.heapify(heap)
        for taken in range(rows):
            chance, index = -heap[0][0], heap[0][1]
            if chance <= self._break_even(proposer, len(rates), tokens, taken):
                break
            counts[index] += 1
            tokens += chance
            heapq.heapreplace(heap, (-chance * next(rates[index], 0), index))
        return tokens / (self._pace.plain(len(rates)) + sum(counts) * self._price(proposer, len(rates))), counts

    def _price(self, proposer: Proposer, streams: int) -> float:
        """The seconds that a draft token adds to a step."""
        return self._pace.draft_row(streams) + proposer.seconds

    def _break_even(self, proposer: Proposer, streams: int, tokens: float, drafts: int) -> float:
        """The chance that one more draft token needs: the tokens that a step yields anyway in its time."""
        if not self._pace.is_known:
            return 1
        price = self._price(proposer, streams)
        return max(_LEAST_RATE, _MARGIN * price * tokens / (self._pace.plain(streams) + drafts * price))
