"""Makes slow masks between a request's steps, on one thread, so that no step waits for them."""

import time
from collections import abc
from concurrent import futures
from typing import Any, cast

from tokenloom_worker.grammars.compiler import Compiler
from tokenloom_worker.grammars.guide import GrammarGuide
from tokenloom_worker.scheduling.sequence import Sequence

_TURN = 0.02  # seconds; then the thread is offered again, to whoever has used it least


class BackgroundMasks:
    """The gate's `MaskSource`."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._thread = futures.ThreadPoolExecutor(1, "slow masks")
        self._job: futures.Future[None] | None = None

    def prepare(self, guided: abc.Sequence[Sequence], contended: bool) -> abc.Set[Sequence]:
        guides = {each: cast("GrammarGuide", each.guide) for each in guided}
        for budget in {guide.budget for guide in guides.values()}:
            budget.refill(contended)
        held = {each for each, guide in guides.items() if not guide.may_draw(ahead=each.in_flight > 0)}
        if held and (self._job is None or self._job.done()):
            # A guide with a token in flight is about to move on.
            wanting = [guide for each, guide in guides.items() if each in held and not each.in_flight]
            if wanting := sorted((guide for guide in wanting if guide.wants_preparing), key=_used):
                self._job = self._thread.submit(_take_turn, wanting)
                for guide in wanting:
                    guide.lend(self._job)
        return held

    def wait(self, seconds: float) -> None:
        jobs: list[futures.Future[Any]] = [*self._compiler.jobs, *([self._job] if self._job else [])]
        if jobs := [job for job in jobs if not job.done()]:
            futures.wait(jobs, seconds, futures.FIRST_COMPLETED)
        else:  # a request rests, or its mask is still on the thread of the step that gave up on it
            time.sleep(seconds / 10)


def _used(guide: GrammarGuide) -> float:
    return guide.budget.used


def _take_turn(guides: abc.Sequence[GrammarGuide]) -> None:
    """It ends before a slow guide, since those that it has prepared are not free until it does."""
    end = time.monotonic() + _TURN
    for guide in guides:
        if time.monotonic() > end or guide.is_slow > guides[0].is_slow:
            return
        if not guide.budget.overdrawn:
            guide.prepare(end)
