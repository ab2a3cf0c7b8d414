"""Decides how many tokens to guess for each stream: those that are likely enough to be worth their rows.

A guess is kept only if the model draws that very token there, with that position's own random number. So guesses
decide how many tokens a step yields, and never which.
"""

import heapq
import itertools
from collections import abc
from dataclasses import replace
from typing import Protocol

from tokenloom_worker.scheduling.block_pool import BlockPool
from tokenloom_worker.scheduling.pace import Pace
from tokenloom_worker.scheduling.plan import InFlight, Slice
from tokenloom_worker.scheduling.sequence import Sequence

_MOST = 15  # for a stream in a step
_MARGIN = 1.15  # both the odds and the prices are estimates
_LEAST_ODDS, _BEST_ODDS = 0.1, 0.98


class Rate:
    """How often recent guesses of a kind were right."""

    __slots__ = ("_right", "_tries")

    def __init__(self) -> None:
        self._right = self._tries = 0.0

    def note(self, right: bool) -> None:
        self._right, self._tries = 0.97 * self._right + right, 0.97 * self._tries + 1

    def fade(self) -> None:
        self._right, self._tries = 0.99 * self._right, 0.99 * self._tries

    def get(self, prior: float) -> float:
        return (self._right + 4 * prior) / (self._tries + 4)


class Guesser(Protocol):
    @property
    def seconds(self) -> float:
        """That making one guess takes."""

    def odds(self, sequence: Sequence) -> abc.Iterator[float]:
        """For each further guess, the chance that it is right if those before it are."""

    def guess(self, counts: abc.Mapping[Sequence, int]) -> abc.Mapping[Sequence, abc.Sequence[int]]:
        """At most that many for each, after `odds` was asked about it."""

    def forget(self, sequence: Sequence) -> None: ...


class Speculator:
    def __init__(self, guesser: Guesser, pace: Pace, pool: BlockPool, block_size: int, seats: int) -> None:
        self.guesser, self._pace = guesser, pace
        self._pool, self._block_size, self._seats = pool, block_size, seats

    def wants_tokens(self, running: abc.Sequence[Sequence]) -> bool:
        """Whether to wait for those in flight, since a guess can only follow a known token."""
        if not running or any(each.planned < each.prompt_length for each in running):
            return False
        if any(each.guessing for each in running):
            return True
        bar = self._bar(len(running), len(running), 0)
        return bar < _BEST_ODDS and any(next(self.guesser.odds(each), 0) > bar for each in running)

    def add_guesses(self, slices: list[Slice], owners: abc.Sequence[Sequence]) -> int:
        """To a step of single tokens, in seats and blocks that are free. Returns how many."""
        rows, size, added = self._seats - len(slices), self._block_size, 0
        if not rows or self._bar(len(slices), len(slices), 0) >= _BEST_ODDS:
            return 0
        if any(not piece.draw or isinstance(piece.tokens, InFlight) or piece.length > 1 for piece in slices):
            return 0
        for each, guesses in self._guess(owners, rows).items():
            if (missing := -(-(each.planned + len(guesses)) // size) - len(each.blocks)) > 0:
                each.blocks += self._pool.take(missing) or ()
            if guesses := guesses[: len(each.blocks) * size - each.planned]:
                index, each.guessing = owners.index(each), True
                slices[index] = replace(slices[index], blocks=each.blocks[:], guesses=guesses)
                added += len(guesses)
        return added

    def _guess(self, streams: abc.Sequence[Sequence], rows: int) -> dict[Sequence, abc.Sequence[int]]:
        forced = {each: tokens for each in streams if each.guide and (tokens := each.guide.forced())}
        odds = [
            iter([_BEST_ODDS] * len(forced[each])) if each in forced else self.guesser.odds(each) for each in streams
        ]
        counts = self._share(
            [itertools.islice(own, min(_MOST, each.left - 1)) for each, own in zip(streams, odds, strict=True)], rows
        )
        wanted = {each: count for each, count in zip(streams, counts, strict=True) if count}
        guesses = {each: tokens[: wanted.pop(each, 0)] for each, tokens in forced.items()}
        for each, guessed in self.guesser.guess(wanted).items() if wanted else ():
            guesses[each] = guessed[: each.guide.allows(guessed)] if each.guide else guessed
        return guesses

    def _share(self, odds: abc.Sequence[abc.Iterator[float]], rows: int) -> list[int]:
        """Takes the likeliest guess of any stream for as long as that raises the step's tokens per second."""
        counts, tokens = [0] * len(odds), float(len(odds))
        heap = [(-next(own, 0), index) for index, own in enumerate(odds)]
        heapq.heapify(heap)
        for taken in range(rows):
            chance, index = -heap[0][0], heap[0][1]
            if chance <= self._bar(len(odds), tokens, taken):
                break
            counts[index] += 1
            tokens += chance
            heapq.heapreplace(heap, (-chance * next(odds[index], 0), index))
        return counts

    def _bar(self, streams: int, tokens: float, guesses: int) -> float:
        """The tokens that a step yields anyway in the time that one more guess takes."""
        if not self._pace.is_known:
            return 1
        price = self._pace.guess_row(streams) + self.guesser.seconds
        return max(_LEAST_ODDS, _MARGIN * price * tokens / (self._pace.plain(streams) + guesses * price))
