"""Divides a step's tokens among the running sequences. This is chunked prefill.

A stream gets its one token first, so a prompt may slow it but never stops it. What is left is the prefill budget.
Prompts use it in order of rank, except that short ones may go first with up to half of it. So a short prompt does not
wait for a long one, and the oldest prompt always advances.
"""

import sys
from collections import abc

from tokenloom_worker.scheduling.pace import Pace
from tokenloom_worker.scheduling.sequence import Sequence

# A prompt is short beside one that has this many times as much left. Prompts of similar length go one after another,
# which ends each sooner, and lets the later ones find a shared prefix in the cache.
_SHORT = 4


class Backlog:
    """What the running prompts have left, and so whether the next step would reach one more."""

    def __init__(self, running: abc.Sequence[Sequence], reach: abc.Callable[[Sequence], int], step_tokens: int) -> None:
        """`reach` is how many tokens a step could compute for a sequence."""
        self._prompts = [(each.rank.priority, tokens) for each in running if (tokens := reach(each)) > 1]
        self._budget = max(step_tokens - (len(running) - len(self._prompts)), 1)

    def leaves_room_for(self, priority: int, tokens: int) -> bool:
        peers = [count for theirs, count in self._prompts if theirs == priority]
        urgent = sum(count for theirs, count in self._prompts if theirs < priority)
        if urgent + sum(peers) < self._budget:
            return True
        shorter = sum(count for count in peers if count <= tokens)
        return tokens * _SHORT <= max(peers, default=0) and urgent + shorter < self._budget // 2


class PrefillBudget:
    """Of one step."""

    def __init__(self, tokens: int, streams: abc.Sequence[Sequence], pace: Pace) -> None:
        """`streams` are in the step already, and `tokens` are what they have left."""
        self._tokens, self._pace = tokens, pace
        self._streams = [each for each in streams if each.planned > each.prompt_length]
        self._paced = pace.prompt_rows(len(self._streams)) if self._streams else sys.maxsize

    def offers(self, prompts: abc.Sequence[Sequence]) -> abc.Iterator[tuple[Sequence, int]]:
        """Each prompt in its turn, with the most tokens that it may have. The caller says what it will `spend`."""
        oldest, *others = prompts
        peers = [each for each in others if each.rank.priority == oldest.rank.priority]
        longest = max(each.pending for each in (oldest, *peers))
        short = sorted((each for each in peers if each.pending * _SHORT <= longest), key=lambda each: each.pending)
        rest = [each for each in prompts if each not in short]
        kept = max(min(-(-self._most(oldest) // 2), sum(each.pending for each in rest)), oldest.indivisible)
        for each in short:
            yield each, self._most(each) - kept
        for each in rest:
            yield each, self._most(each)

    def spend(self, prompt: Sequence, tokens: int) -> None:
        self._tokens -= tokens
        if self._is_paced(prompt):
            self._paced -= tokens

    def _most(self, prompt: Sequence) -> int:
        return min(self._tokens, max(self._paced, prompt.indivisible)) if self._is_paced(prompt) else self._tokens

    def _is_paced(self, prompt: Sequence) -> bool:
        """Only by a stream that was already under way when the prompt came, so a burst is computed at full speed."""
        priority, arrival, _ = prompt.rank
        return any(each.rank.priority <= priority and each.under_way_since <= arrival for each in self._streams)
