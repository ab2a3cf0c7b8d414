"""One request in flight: on a worker, on another if that one is lost, and waiting for its reader."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenloom.errors import (
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    TokenloomError,
    UnavailableError,
)
from tokenloom.request import Delta, Usage
from tokenloom.tokens import TokenEvent, TokenRequest, TokenScore
from tokenloom_router.choice import Choice
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.fleet.link import ServedModel, WorkerLink
from tokenloom_router.metrics import ModelMetrics

log = logging.getLogger(__name__)

_MAX_LOSSES = 3  # workers lost with no token between them: the request itself may be what kills them


@dataclass(frozen=True)
class Prepared:
    request_id: str
    model: ServedModel
    request: TokenRequest
    stop: Sequence[str]
    arrived: float  # by time.monotonic


class Generation:
    def __init__(self, prepared: Prepared, fleet: Fleet, metrics: ModelMetrics, max_backlog: int) -> None:
        self.request_id = prepared.request_id
        self.seed = prepared.request.sampling.seed
        self.started = False  # whether a token has arrived
        self._prepared = prepared
        self._fleet = fleet
        self._metrics = metrics
        self._max_backlog = max_backlog
        request, tokenizer = prepared.request, prepared.model.text.tokenizer
        self._choices = [Choice(index, request, tokenizer, prepared.stop) for index in request.choices]
        self._unfinished = len(self._choices)
        self._cached_tokens = 0
        self._prompt_logprobs: Sequence[TokenScore] = ()
        self._placed: tuple[WorkerLink, int] | None = None
        self._losses = self._backlog = 0
        self._error: TokenloomError | None = None
        self._wake = asyncio.Event()

    async def next_delta(self) -> Delta:
        """All that has arrived since the last call. The delta with the usage is the last."""
        while not self._backlog:
            if self._error:
                raise self._error
            if self._placed is None:
                await self._place()
            self._wake.clear()
            await self._wake.wait()
        self._backlog = 0
        scores, self._prompt_logprobs = self._prompt_logprobs, ()
        news = [choice.take_news() for choice in self._choices if choice.has_news]
        return Delta(news, scores, None if self._unfinished else self.usage)

    @property
    def usage(self) -> Usage:
        generated = sum(len(choice.token_ids) for choice in self._choices)
        return Usage(len(self._prepared.request.prompt), self._cached_tokens, generated)

    def stop(self, error: TokenloomError | None = None) -> None:
        """Frees the request on its worker. The reader gets what has arrived, then `error`."""
        if self._placed:
            link, key = self._placed
            link.abort(key)
        self._error = self._error or error
        self._wake.set()

    def on_event(self, event: TokenEvent) -> None:
        if event.error is not None:
            self.stop((InvalidArgumentError if event.refused else InternalError)(event.error))
            return
        try:
            self._take(event)
        except Exception:
            log.exception("request %r failed", self.request_id)
            self.stop(InternalError("the router could not decode the answer"))

    def on_lost(self) -> None:
        self._placed = None
        self._losses += 1
        if self._losses >= _MAX_LOSSES:
            self._error = UnavailableError(f"{_MAX_LOSSES} workers in a row were lost while they had this request")
        self._wake.set()

    async def _place(self) -> None:
        request = self._prepared.request
        if self.started:
            progress = {choice.index: choice.token_ids for choice in self._choices if not choice.finish_reason}
            request = replace(request, choices=progress, sampling=replace(request.sampling, prompt_logprobs=None))
        link = await self._fleet.choose(self._prepared.model.card, request)
        if self._error:
            raise self._error
        self._placed = link, link.submit(request, self)
        if self._losses:
            log.info("request %r goes on at worker %s", self.request_id, link.address)
            self._metrics.failovers.inc()

    def _take(self, event: TokenEvent) -> None:
        now, choice = time.monotonic(), self._choices[event.choice]
        if not self.started:
            self.started, self._cached_tokens, self._prompt_logprobs = (
                True,
                event.cached_tokens or 0,
                event.prompt_logprobs,
            )
            self._metrics.first_token.observe(now - self._prepared.arrived)
        elif choice.last_token_time is not None:
            self._metrics.inter_token.observe(now - choice.last_token_time)
        choice.last_token_time, self._losses = now, 0

        choice.add(event)
        if choice.finish_reason:
            self._unfinished -= 1
            if self._placed and not event.finish_reason:
                link, key = self._placed
                link.abort(key, choice.index)
        self._backlog += len(event.token_ids) * (1 + (self._prepared.request.sampling.logprobs or 0))
        if self._backlog > self._max_backlog and self._unfinished:
            self.stop(ResourceExhaustedError(f"the client fell more than {self._max_backlog} tokens behind its stream"))
        self._wake.set()
