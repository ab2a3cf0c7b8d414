"""Which prompt prefixes this worker's cache is likely to hold, for routers to steer by."""

import time
from collections import OrderedDict
from collections.abc import Sequence

from tokenloom.protocol.prefixes import PREFIX_LENGTHS

_MOST_MARKS = 4096  # every router keeps them all, for every worker


class PrefixNotes:
    """Follows the cache from outside: as many tokens as it has room for, least recently used out first.

    A prefix counts from its request's arrival, so that requests which come together meet on one worker.
    """

    def __init__(self, capacity_tokens: int) -> None:
        self.marks: OrderedDict[int, int] = OrderedDict()  # with the tokens that each stands for
        self._room = capacity_tokens

    def note(self, marks: Sequence[int], prompt_tokens: int) -> dict[int, bool]:
        """Returns the changes: True for a mark that is added, False for one that is dropped."""
        changes, end = {}, prompt_tokens
        # Backwards, so that a prefix outlasts its continuations.
        for mark, start in reversed(list(zip(marks, (0, *PREFIX_LENGTHS), strict=False))):
            if mark in self.marks:
                self.marks.move_to_end(mark)
            else:
                self.marks[mark], changes[mark] = end - start, True
                self._room -= end - start
            end = start
        while self._room < 0 or len(self.marks) > _MOST_MARKS:
            mark, tokens = self.marks.popitem(last=False)
            self._room += tokens
            changes[mark] = False
        return changes


class TurnNotes:
    """The conversations whose last turn ended here, in a tool call. Changes are given as `PrefixNotes` gives them."""

    def __init__(self, seconds: float) -> None:
        self.marks: OrderedDict[int, float] = OrderedDict()  # with the time at which each runs out
        self.seconds = seconds

    def note(self, turn: int, previous: int) -> dict[int, bool]:
        """Either may be 0."""
        now = time.monotonic()
        changes = {mark: False for mark in (previous, turn) if self.marks.pop(mark, None)}
        if turn:
            self.marks[turn], changes[turn] = now + self.seconds, True
        while self.marks and (len(self.marks) > _MOST_MARKS or next(iter(self.marks.values())) <= now):
            changes[self.marks.popitem(last=False)[0]] = False
        return changes
