"""Joins the tokens of very short steps, since a message costs worker, router and client a good part of such a step."""

from collections.abc import Sequence
from dataclasses import replace

from tokenloom.protocol.tokens import TokenEvent

_MOST_STEPS = 4


class Gatherer:
    """Only the middle of an answer waits: never a request's first token, a last one or an error."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._held: dict[tuple[int, int], TokenEvent] = {}
        self._steps = 0
        self._seconds = 0.0

    @property
    def holds(self) -> bool:
        return bool(self._held)

    def take(self, events: Sequence[TokenEvent], seconds: float) -> list[TokenEvent]:
        """What is due after a step of that length: nothing, if one more like it would end within the interval."""
        self._steps += 1
        self._seconds += seconds
        waits = self._steps < _MOST_STEPS and self._seconds + seconds <= self._interval
        waits = waits and bool(events) and all(map(_in_the_middle, events))
        if not waits and not self._held:
            return self.release() + list(events)
        others = []
        for event in events:
            if not event.token_ids:
                others.append(event)
                continue
            if earlier := self._held.get(place := (event.key, event.choice)):
                tokens, scores = (*earlier.token_ids, *event.token_ids), (*earlier.logprobs, *event.logprobs)
                event = replace(event, token_ids=tokens, logprobs=scores)
            self._held[place] = event
        return [] if waits else self.release() + others

    def release(self) -> list[TokenEvent]:
        held, self._held, self._steps, self._seconds = self._held, {}, 0, 0.0
        return list(held.values())


def _in_the_middle(event: TokenEvent) -> bool:
    return bool(event.token_ids) and not event.finish_reason and event.cached_tokens is None
