"""One choice's place in its grammar. That follows from its tokens alone, so any worker can find it again."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tokenloom.errors import InternalError, InvalidArgumentError, TokenloomError, quote
from tokenloom_worker.grammars.budget import SLOW, MaskBudget
from tokenloom_worker.scheduling.plan import MaskPostponedError

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Compiled:
    start: LLMatcher  # shared, so only ever copied
    end: int  # the token that stands in its masks for the end of the text


def reason(matcher: LLMatcher) -> str:
    error = matcher.get_error().partition("\n")[0]
    return "no text can go on from here" if error.startswith("NoExtension") else quote(error, 300)


class GrammarGuide:
    """The scheduler's `Guide`. One thread uses it at a time: the step loop's, unless it is lent to another.

    A quick grammar's masks are made during the forward pass. A slow one's are made beforehand by `prepare`, which also
    moves it past each token. A matcher only moves forward, since after a rollback llguidance may give a mask from the
    path that was taken back.
    """

    def __init__(
        self, compiled: Future[Compiled], answer: Sequence[int], stop_ids: frozenset[int], budget: MaskBudget
    ) -> None:
        self.budget = budget
        self._compiled, self._answer, self._stop_ids = compiled, list(answer), stop_ids
        self._matcher: LLMatcher | None = None
        self._unread = len(answer)  # tokens from another worker that the matcher has yet to pass
        self._scout: LLMatcher | None = None  # a copy that is further on, by these tokens:
        self._scouted: list[int] = []
        self._bits: dict[tuple[int, ...], bytes | None] = {}  # masks that are made, by the tokens ahead
        self._faults: list[tuple[list[int], str]] = []  # answers that nothing can follow; a wrong draft may find one
        self._borrower: Future[Any] | None = None
        self._drawn: int | None = None  # a token that it has yet to be moved past
        self._slow = self._postponed = False
        self._crash: TokenloomError | None = None

    @property
    def error(self) -> TokenloomError | None:
        if self._compiled.done() and (error := self._compiled.exception()):
            assert isinstance(error, TokenloomError)
            return error
        return InvalidArgumentError(excess, param="grammar") if (excess := self.budget.excess) else self._crash

    @property
    def is_slow(self) -> bool:
        return self._slow or self.budget.slow

    @property
    def wants_preparing(self) -> bool:
        return self._is_free and not self._is_prepared

    def may_draw(self, ahead: bool) -> bool:
        """`ahead` is whether the draw follows a token in flight."""
        if not self._is_free:
            return False
        return not (self.is_slow or self._postponed or self._unread) or (self._is_prepared and not ahead)

    def lend(self, job: Future[Any]) -> None:
        self._borrower = job

    def postpone(self) -> None:
        self._postponed = True

    def prepare(self, until: float) -> None:
        """Does the slow work for the next draw, without holding the GIL for long. It may stop early at `until`."""
        try:
            matcher = self._current()
            while self._unread and time.monotonic() < until:
                self._pass(matcher, self._answer[-self._unread])
                self._unread -= 1
                self.budget.tokens += 1
            if self._unread:
                return
            self._bits_after(())
            if self._drawn is not None:
                self._scout, self._scouted = matcher.deep_copy(), [self._drawn]
                self._pass(self._scout, self._drawn)
                if not self._scout.is_stopped():
                    self._bits_after((self._drawn,))
                self._drawn = None
        except Exception as error:
            log.exception("a grammar failed")
            self._crash = InternalError(f"following the grammar failed with {type(error).__name__}")

    def can_accept(self, tokens: Sequence[int]) -> bool:
        if self._is_lent:
            return False
        if not self.is_slow or tokens[0] in self._stop_ids or self._scouted == list(tokens):
            return True
        self._drawn, self._postponed = tokens[0], True
        return False

    def accept(self, token: int) -> bool:
        matcher, fault = self._current(), next((why for path, why in self._faults if path == self._answer), None)
        if not fault and self._scout and self._scouted == [token] and not self._scout.is_error():
            matcher, self._matcher, self._scouted = self._scout, self._scout, []
        elif fault or not (token in self._stop_ids or self._timed(matcher.consume_token, token)):
            message = f"the grammar cannot be followed further: {fault or reason(matcher)}"
            raise InvalidArgumentError(message, param="grammar")
        self._answer.append(token)
        if self._scouted[:1] == [token]:
            del self._scouted[0]
        else:
            self._scout, self._scouted = None, []
        self._bits = {ahead[1:]: bits for ahead, bits in self._bits.items() if ahead[:1] == (token,)}
        self._drawn, self._postponed = None, False
        self.budget.tokens += 1
        return matcher.is_stopped()

    def allows(self, tokens: Sequence[int]) -> int:
        """It tries more and more of them, since this holds the GIL, and a token's cost is not known beforehand."""
        allowed, end = 0, self.budget.used + SLOW / 4
        for count in (1, 4, len(tokens)):
            if allowed == len(tokens) or self.is_slow or self.budget.used > end:
                break
            if (allowed := self._timed(self._current().validate_tokens, list(tokens[:count]))) < count:
                break
        return allowed

    def forced(self) -> Sequence[int]:
        return () if self.is_slow else self._timed(self._current().compute_ff_tokens)

    def mask(self, ahead: Sequence[int], may_stop: bool) -> bytes | None:
        path = tuple(ahead)
        if path and (self._stop_ids.intersection(path) or min(path) < 0):
            return None
        if (self.is_slow or self.budget.overdrawn) and (path or path not in self._bits):
            raise MaskPostponedError
        if path and self._timed(self._current().validate_tokens, list(path)) < len(path):
            return None
        if (made := self._bits_after(path)) is None:
            return None
        bits, may_end = bytearray(made), self._after(path).is_accepting()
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

    @property
    def _is_lent(self) -> bool:
        return self._borrower is not None and not self._borrower.done()

    @property
    def _is_free(self) -> bool:
        return self._compiled.done() and not (self._is_lent or self.budget.overdrawn or self.error)

    @property
    def _is_prepared(self) -> bool:
        return () in self._bits and self._drawn is None

    def _bits_after(self, ahead: tuple[int, ...]) -> bytes | None:
        """None if the matcher fails there. `accept` then says why."""
        if ahead not in self._bits:
            matcher, began = self._after(ahead), time.thread_time()
            self._bits[ahead] = matcher.compute_bitmask()
            self.budget.charge(seconds := time.thread_time() - began)
            self._slow = self.budget.slow = seconds > SLOW
            if matcher.is_error():
                self._bits[ahead] = None
                self._faults.append(([*self._answer, *ahead], reason(matcher)))
        return self._bits[ahead]

    def _after(self, ahead: tuple[int, ...]) -> LLMatcher:
        if not ahead:
            return self._current()
        if self._scout is None or list(ahead[: len(self._scouted)]) != self._scouted:
            self._scout, self._scouted = self._timed(self._current().deep_copy), []
        if len(ahead) > len(self._scouted):
            self._timed(self._scout.consume_tokens, list(ahead[len(self._scouted) :]))
        self._scouted = list(ahead)
        return self._scout

    def _current(self) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._compiled.result().start.deep_copy()
        return self._matcher

    def _pass(self, matcher: LLMatcher, token: int) -> None:
        if not self.is_slow:
            self._timed(matcher.consume_token, token)
            return
        # llguidance gives up the GIL here only if it has two matchers to move, so it gets a spare one.
        compiled, began = self._compiled.result(), time.monotonic()
        _executor().consume_token_par([(matcher, token), (compiled.start.deep_copy(), compiled.end)])
        self.budget.charge(time.monotonic() - began)

    def _timed(self, call: Callable[..., T], *arguments: object) -> T:
        began = time.thread_time()
        result = call(*arguments)
        self.budget.charge(seconds := time.thread_time() - began)
        if seconds > SLOW:
            self._slow = self.budget.slow = True
        return result


@functools.cache
def _executor() -> LLExecutor:
    from llguidance import LLExecutor

    return LLExecutor(1)
