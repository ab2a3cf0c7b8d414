"""One choice's place in its grammar. That follows from its tokens alone, so any worker can find it again."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenloom.errors import InvalidArgumentError, quote

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class Compiled:
    start: LLMatcher  # shared, so only ever copied
    end: int  # the token that stands in its masks for the end of the text


def reason(matcher: LLMatcher) -> str:
    error = matcher.get_error().partition("\n")[0]
    return "no text can go on from here" if error.startswith("NoExtension") else quote(error, 300)


class GrammarGuide:
    """As `Guide` of the scheduler. One thread uses it at a time.

    A matcher only moves forward, since after a rollback llguidance may give a mask from the path that was taken back.
    """

    def __init__(self, compiled: Future[Compiled], answer: Sequence[int], stop_ids: frozenset[int]) -> None:
        self._compiled, self._answer, self._stop_ids = compiled, list(answer), stop_ids
        self._matcher: LLMatcher | None = None
        self._scout: LLMatcher | None = None  # a copy that is further on, by these tokens:
        self._scouted: list[int] = []
        self._faults: list[tuple[list[int], str]] = []  # answers that nothing can follow; a wrong guess may find one

    def is_ready(self) -> bool:
        if not self._compiled.done():
            return False
        if error := self._compiled.exception():
            raise type(error)(*error.args)  # a new one, since many requests may share it
        return True

    def accept(self, token: int) -> bool:
        matcher, fault = self._current(), next((why for path, why in self._faults if path == self._answer), None)
        if fault or not (token in self._stop_ids or matcher.consume_token(token)):
            raise InvalidArgumentError(f"the grammar cannot be followed further: {fault or reason(matcher)}")
        self._answer.append(token)
        if self._scouted[:1] == [token]:
            del self._scouted[0]
        else:
            self._scout, self._scouted = None, []
        return matcher.is_stopped()

    def allows(self, tokens: Sequence[int]) -> int:
        return self._current().validate_tokens(list(tokens))

    def forced(self) -> Sequence[int]:
        return self._current().compute_ff_tokens()

    def mask(self, ahead: Sequence[int], may_stop: bool) -> bytes | None:
        if ahead and (self._stop_ids.intersection(ahead) or min(ahead) < 0 or self.allows(ahead) < len(ahead)):
            return None
        matcher = self._after(list(ahead)) if ahead else self._current()
        bits, may_end = bytearray(matcher.compute_bitmask()), matcher.is_accepting()
        if matcher.is_error():
            self._faults.append(([*self._answer, *ahead], reason(matcher)))
            return None
        for token in (self._compiled.result().end, *self._stop_ids):
            bits[token >> 3] &= ~(1 << (token & 7))
        # Where nothing else can follow, the end of the grammar outweighs `min_tokens`.
        stuck = bits.count(0) == len(bits)
        if stuck and not (may_end and self._stop_ids):
            self._faults.append(([*self._answer, *ahead], "it needs a token that stops the request"))
            return None
        if may_end and (may_stop or stuck):
            for token in self._stop_ids:
                bits[token >> 3] |= 1 << (token & 7)
        return bytes(bits)

    def _after(self, ahead: list[int]) -> LLMatcher:
        if self._scout is None or ahead[: len(self._scouted)] != self._scouted:
            self._scout, self._scouted = self._current().deep_copy(), []
        self._scout.consume_tokens(ahead[len(self._scouted) :])
        self._scouted = ahead
        return self._scout

    def _current(self) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._compiled.result().start.deep_copy()
            if self._answer:
                self._matcher.consume_tokens(self._answer)
        return self._matcher
