"""The tokens that penalties apply to, kept up token by token so that a step does not walk the whole context."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class TokenCounts:
    ids: "array[int]"  # each once
    counts: "array[int]"  # how often each is in the answer
    places: dict[int, int]  # of each id in those two

    @classmethod
    def of(cls, prompt: Iterable[int], answer: Iterable[int]) -> Self:
        places = {token: place for place, token in enumerate(dict.fromkeys(prompt))}
        made = cls(array("i", places), array("i", [0]) * len(places), places)
        for token in answer:
            made.add(token)
        return made

    def add(self, token: int) -> None:
        place = self.places.setdefault(token, len(self.ids))
        if place == len(self.ids):
            self.ids.append(token)
            self.counts.append(0)
        self.counts[place] += 1

    def copy(self) -> "TokenCounts":
        return TokenCounts(self.ids[:], self.counts[:], self.places.copy())
