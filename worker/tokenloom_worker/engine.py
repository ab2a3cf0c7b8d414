"""Takes requests as token ids and advances them one step at a time. It has no thread and no network."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tokenloom.errors import InvalidArgumentError
from tokenloom.tokens import ModelCard, TokenEvent, TokenRequest
from tokenloom_worker.runner.runner import Results, Runner
from tokenloom_worker.scheduling.plan import SliceResult, StepPlan
from tokenloom_worker.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)


@dataclass
class Engine:
    card: ModelCard
    scheduler: Scheduler
    runner: Runner
    fallbacks: tuple[str, ...]
    weight_bytes: Sequence[int]  # by rank
    close: Callable[[str | None], None]  # ends the other ranks; takes what went wrong, if anything
    _started: deque[tuple[StepPlan, Results]] = field(default_factory=deque, init=False)

    def add(self, key: int, request: TokenRequest) -> None:
        """A router has checked the request. This repeats only the checks that protect other requests."""
        sampling = request.sampling
        answers = request.choices.values()
        if not request.prompt or not answers or any(len(tokens) >= sampling.max_tokens for tokens in answers):
            raise InvalidArgumentError("a request needs a prompt, and choices that have tokens left to generate")
        if (length := len(request.prompt) + sampling.max_tokens) > self.card.max_model_len:
            raise InvalidArgumentError(f"{length} tokens exceed this worker's context of {self.card.max_model_len}")
        for tokens in (request.prompt, sampling.stop_token_ids, sampling.logit_bias, *answers):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self.card.vocab_size:
                raise InvalidArgumentError(f"a token id is outside 0 to {self.card.vocab_size - 1}")
        if min(sampling.logprobs or 0, sampling.prompt_logprobs or 0) < 0:
            raise InvalidArgumentError("a number of alternatives is negative")
        self.scheduler.add(key, request)

    def abort(self, key: int, choice: int | None = None) -> None:
        self.scheduler.abort(key, choice)

    def step(self) -> list[TokenEvent] | None:
        """The events of the oldest step under way, or None if there was nothing to do. Raising ends the worker."""
        while len(self._started) < self.runner.depth and (plan := self.scheduler.plan()):
            try:
                self._started.append((plan, self.runner.start(plan)))
            except Exception as error:
                self.runner.recover(error)
                log.exception("a step failed, and with it the %d choices in it", len(plan.slices))
                failed = [SliceResult(error=f"a step failed with {type(error).__name__}")] * len(plan.slices)
                earlier = [event for _ in range(len(self._started)) for event in self._commit()]
                return earlier + self.scheduler.commit(plan, failed)
        return self._commit() if self._started else None

    def _commit(self) -> list[TokenEvent]:
        plan, results = self._started.popleft()
        return self.scheduler.commit(plan, results())
