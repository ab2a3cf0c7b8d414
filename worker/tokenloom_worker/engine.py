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

_IMAGE_WAIT = 0.01  # seconds; after that, new requests get their turn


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
        if request.images:
            self._check_images(request)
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
                self.scheduler.distrust_transfers(plan)
                log.exception("a step failed, and with it the %d choices in it", len(plan.slices))
                failed = [SliceResult(error=f"a step failed with {type(error).__name__}")] * len(plan.slices)
                earlier = [event for _ in range(len(self._started)) for event in self._commit()]
                return earlier + self.scheduler.commit(plan, failed)
        if failures := self.scheduler.failures:
            self.scheduler.failures = []
            return failures
        if not self._started and (tiles := self.scheduler.tiles) and tiles.starved:
            tiles.source.wait(_IMAGE_WAIT)
            return []
        return self._commit() if self._started else None

    def _check_images(self, request: TokenRequest) -> None:
        rule, free = self.card.image_rule, 0
        if not rule or not self.card.allows(request.images):
            count, pixels = self.card.max_images, self.card.max_image_pixels
            raise InvalidArgumentError(f"this worker takes up to {count} images a request, of up to {pixels} pixels")
        for start in (start for image in request.images for start in image.tile_starts):
            if not free <= start <= len(request.prompt) - rule.tile_tokens:
                raise InvalidArgumentError(f"a tile at token {start} overlaps another, or lies outside the prompt")
            free = start + rule.tile_tokens

    def _commit(self) -> list[TokenEvent]:
        plan, results = self._started.popleft()
        return self.scheduler.commit(plan, results())
