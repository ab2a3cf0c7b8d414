"""Prompt lookup: proposes that a text goes on as it did where its last tokens stood before."""

import bisect
import itertools
import sys
from collections import abc

from tokenloom_worker.scheduling.sequence import Sequence
from tokenloom_worker.speculation.policy import AcceptanceRate

# Matches are classed by length. Each class starts from these acceptance rates, and then learns its sequence's.
_LENGTHS = (1, 2, 3, 4, 6, 9, 16)
_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.68, 0.8, 0.9)


def _class_of(length: int) -> int:
    return bisect.bisect_right(_LENGTHS, length) - 1


class _Match:
    """The longest earlier occurrence of a sequence's end. It learns from every token, drafted or not."""

    def __init__(self) -> None:
        self.length = 0
        self.next = 0  # where the token after that occurrence is
        self.rates = [AcceptanceRate() for _ in _LENGTHS]
        self._text = ""  # a character for each token, since strings are quick to search

    def catch_up(self, tokens: abc.Sequence[int]) -> None:
        if not (new := tokens[len(self._text) :]):
            return
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        for token in new:
            if not self.length:
                break
            right = tokens[self.next] == token
            self.rates[_class_of(self.length)].note(right)
            self.length, self.next = self.length + 1 if right else 0, self.next + 1
        if not self.length:
            self._search()

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        for length in _LENGTHS:
            if length > end or (start := text.rfind(text[-length:], 0, end)) < 0:
                return
            self.length, self.next = length, (end := start + length)


class PromptLookup:
    """A `Proposer`. What it learns stays with one sequence, so timing shows nothing of other requests."""

    seconds = 0.0

    def __init__(self) -> None:
        self._matches: dict[Sequence, _Match] = {}

    def acceptance_rates(self, sequence: Sequence) -> abc.Iterator[float]:
        match = self._matches.get(sequence) or self._matches.setdefault(sequence, _Match())
        match.catch_up(sequence.tokens)
        classes = map(_class_of, itertools.count(match.length)) if match.length else ()
        return (match.rates[index].get(_PRIORS[index]) for index in classes)

    def propose(self, counts: abc.Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """A match that runs into the end of the text repeats."""
        return {
            each: list(itertools.islice(itertools.cycle(each.tokens[start : start + count]), count))
            for each, count in counts.items()
            for start in [self._matches[each].next]
        }

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)
