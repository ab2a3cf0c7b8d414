"""Takes requests as token ids and advances them one step at a time. It has no thread and no network."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tokenloom.errors import InvalidArgumentError, context_exceeded
from tokenloom.protocol.tokens import AdapterVersion, ModelCard, TokenEvent, TokenRequest
from tokenloom_worker.adapters.catalog import AdapterCatalog
from tokenloom_worker.grammars.compiler import Compiler
from tokenloom_worker.kv_cache.connectors.remote import Export, Span
from tokenloom_worker.runner.block_mover import BlockMover
from tokenloom_worker.runner.runner import Results, Runner
from tokenloom_worker.scheduling.plan import AdapterTraits, SliceResult, StepPlan
from tokenloom_worker.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)


@dataclass
class Engine:
    card: ModelCard
    scheduler: Scheduler
    runner: Runner
    grammars: Compiler
    fallbacks: tuple[str, ...]
    weight_bytes: Sequence[int]  # by rank
    close: Callable[[str | None], None]  # ends the other ranks; takes what went wrong, if anything
    adapters: AdapterCatalog | None = None  # those that a request may name
    own_adapter: AdapterVersion | None = None  # if MODEL is an adapter, every request has it
    mover: BlockMover | None = None
    _started: deque[tuple[StepPlan, Results, float]] = field(default_factory=deque, init=False)
    _last_ended: float = field(default=0.0, init=False)

    def add(self, key: int, request: TokenRequest, export: Export | None = None) -> None:
        """A router has checked the request. This repeats only the checks that protect other requests."""
        sampling = request.sampling
        answers = request.choices.values()
        if not request.prompt or not answers or any(len(tokens) >= sampling.max_tokens for tokens in answers):
            raise InvalidArgumentError("a request needs a prompt, and choices that have tokens left to generate")
        if request.adapter not in (None, self.own_adapter) and not self.adapters:
            raise InvalidArgumentError("this worker has no adapters; see --adapter and --adapter-dir")
        if not request.adapter:  # else that waits until the adapter is read
            check_tokens(self.scheduler.limits.max_model_len, request, AdapterTraits(self.card.vocab_size))
        if min(sampling.logprobs or 0, sampling.prompt_logprobs or 0) < 0:
            raise InvalidArgumentError("a number of alternatives is negative")
        if request.images:
            self._check_images(request)
        if export:
            self._check_export(request, export.span)
            self.scheduler.transfers.begin_export(key, export)
        guides = self.grammars.guides(request) if request.grammar else None
        self.scheduler.add(key, replace(request, adapter=self.own_adapter) if self.own_adapter else request, guides)

    @property
    def only_decodes(self) -> bool:
        """Whether the next step is sure to compute no prompt."""
        under_way = (piece.length for plan, _, _ in self._started for piece in plan.slices)
        return max(under_way, default=1) == 1 and not self.scheduler.has_prompts

    def abort(self, key: int, choice: int | None = None) -> None:
        self.scheduler.abort(key, choice)
        self.scheduler.transfers.end_export(key)

    def step(self) -> list[TokenEvent] | None:
        """The events of the oldest step under way, or None if there was nothing to do. Raising ends the worker."""
        if self.mover and self.mover.has_work:
            if self._started and self.runner.stage.split.ranks > 1:  # their results and blocks share a channel
                return self._commit()
            self.mover.move()
        while len(self._started) < self.runner.depth and (plan := self.scheduler.plan()):
            try:
                began = time.perf_counter()
                self._started.append((plan, self.runner.start(plan), began))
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
        if self._started:
            return self._commit()
        return [] if self.scheduler.gate.wait() else None

    def _check_export(self, request: TokenRequest, span: Span) -> None:
        limits = self.scheduler.limits
        if len(request.choices) > 1 or not 0 <= span.cached < span.until < limits.max_model_len:
            raise InvalidArgumentError(f"a pull needs one choice, and a span within the context, not {span}")

    def _check_images(self, request: TokenRequest) -> None:
        rule, free = self.card.image_rule, 0
        if not rule or not self.card.allows(request.images):
            count, pixels = self.card.max_images, self.card.max_image_pixels
            raise InvalidArgumentError(f"this worker takes up to {count} images a request, of up to {pixels} pixels")
        for image in request.images:
            grid, tokens = image.token_grid, rule.tokens_of(image.token_grid)
            if len(grid) != 2 * bool(rule.scaling) or min(grid, default=1) < 1 or tokens > rule.tile_tokens:
                raise InvalidArgumentError(f"an image's token grid is {[*grid]}; this model needs a newer router")
            for start in image.tile_starts:
                if not free <= start <= len(request.prompt) - tokens:
                    raise InvalidArgumentError(f"a tile at token {start} overlaps another, or lies outside the prompt")
                free = start + tokens

    def _commit(self) -> list[TokenEvent]:
        plan, collect, began = self._started.popleft()
        results, began = collect(), max(began, self._last_ended)
        self._last_ended = time.perf_counter()
        if not plan.encodes:
            self.scheduler.pace.observe(plan.slices, self._last_ended - began)
        return self.scheduler.commit(plan, results)


def check_tokens(max_model_len: int, request: TokenRequest, traits: AdapterTraits) -> None:
    """Whether the request suits the model, as its adapter makes it."""
    sampling, context = request.sampling, max_model_len - traits.virtual
    if (length := len(request.prompt) + sampling.max_tokens) > context:
        raise context_exceeded(f"{length} tokens exceed this worker's context", context, "max_tokens")
    listed = sampling.stop_token_ids, sampling.logit_bias, *sampling.banned_sequences
    if not all(sampling.banned_sequences):
        raise InvalidArgumentError("a banned sequence is empty")
    for tokens in (request.prompt, *listed, *request.choices.values()):
        if tokens and not 0 <= min(tokens) <= max(tokens) < traits.vocab_size:
            raise InvalidArgumentError(f"a token id is outside 0 to {traits.vocab_size - 1}")
