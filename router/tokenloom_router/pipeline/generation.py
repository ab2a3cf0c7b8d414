"""One request in flight: its answer so far, carried from worker to worker and held for its reader."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from tokenloom.errors import (
    InternalError,
    ResourceExhaustedError,
    RouterShutDownError,
    TokenloomError,
    UnavailableError,
    quote,
    refusal,
)
from tokenloom.protocol.request import Delta, Resume, Usage
from tokenloom.protocol.tokens import FinishReason, TokenEvent, TokenRequest, TokenScore
from tokenloom.serving.latency import observe_tokens
from tokenloom_router.fleet.adapters import ServedModel
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.fleet.quarantine import MAX_CRASHES, MAX_SILENCES, Loss, Quarantine
from tokenloom_router.fleet.session import Session
from tokenloom_router.metrics import ModelMetrics
from tokenloom_router.pipeline.choice import Choice, TextOptions
from tokenloom_router.pipeline.constraints import AnswerCheck
from tokenloom_router.pipeline.key_limits import KeyLimits
from tokenloom_router.pipeline.pacer import Pacer
from tokenloom_router.pipeline.placement import Origin, Placement
from tokenloom_router.pipeline.reader_clock import ReaderClock
from tokenloom_router.pipeline.resumption import answer_fingerprint, replay
from tokenloom_router.text.parsers.tool_calls import CallRules
from tokenloom_router.text.tools.reasoning import ReasoningRules

log = logging.getLogger(__name__)

_ADAPTER_RETRY_SECONDS = 0.5  # a worker that lacks an adapter may be about to get it


@dataclass(frozen=True)
class Prepared:
    model: ServedModel
    request: TokenRequest
    stop: Sequence[str]
    metrics: ModelMetrics
    calls: CallRules | None = None  # if the model may call tools
    constraint: str = ""  # the field that the grammar comes from
    open_ended: bool = False  # the client set no max_tokens, so it may start on a worker with a shorter context
    check: AnswerCheck | None = None  # for what the grammar cannot enforce
    reasoning: ReasoningRules | None = None  # if the model may reason
    text_options: TextOptions = field(default_factory=TextOptions)
    previous_turn: int = 0  # as `TokenRequest.turn`, before the conversation's last answer


@dataclass(frozen=True)
class Surroundings:
    fleet: Fleet
    quarantine: Quarantine
    pacer: Pacer
    max_backlog: int
    limits: KeyLimits = field(default_factory=KeyLimits)


class Generation:
    def __init__(
        self,
        origin: Origin,
        prepared: Prepared,
        prepare: Callable[[Collection[Session]], Awaitable[Prepared]],
        around: Surroundings,
        clock: ReaderClock,
    ) -> None:
        """Before the first token, `prepare` may move it to another version of its model or adapter.

        `clock` runs while nothing more can happen until the reader comes back.
        """
        self.request_id = origin.request_id
        self.started = False  # whether a token has arrived
        self.first_token_seconds: float | None = None
        self._origin = origin
        self._prepare = prepare
        self._around = around
        self._clock = clock
        self._reading = False  # whether the reader is in `next_delta`, which alone finds a new worker
        self._cached_tokens = self._backlog = 0
        self._prompt_logprobs: Sequence[TokenScore] = ()
        self._error: TokenloomError | None = None
        self._wake = asyncio.Event()
        self._has_turn = False  # whether the reader may take the backlog
        self._homeless_since: float | None = None
        self._stale_since: float | None = None  # when a worker first lacked its adapter
        self._stale = False
        self.placement = Placement(origin, around.fleet, self._wake.set)
        self._adopt(prepared)

    async def resume(self, resume: Resume) -> None:
        """Before anything is read: the answer goes on behind these tokens, as after a failover."""
        prepared = self.prepared
        self._make_choices()
        sent = await asyncio.to_thread(replay, resume, prepared.model, prepared.request, self.choices)
        if prepared.check:
            await prepared.check.see(sent)
        self.started = True
        self._unfinished = sum(not choice.finish_reason for choice in self.choices)
        self._around.limits.spend(self._origin.tenant, self.usage.completion_tokens)
        prepared.metrics.resumed.inc()

    async def next_delta(self) -> Delta:
        """All that has arrived since the last call. The delta with the usage is the last."""
        await self._take_turn()
        return await self._news()

    async def whole(self, grown: Callable[[], None] = lambda: None) -> Delta:
        """In place of `next_delta`: all of the answer, once it has ended. `grown` is called as tokens arrive."""
        while True:
            await self._take_turn()
            grown()
            if not self._unfinished:
                return await self._news()

    async def _take_turn(self) -> None:
        self._reading = True
        if self._unfinished and not self._error:
            self._clock.pause()
        if not self._has_turn:
            self._around.pacer.done(self._give_turn)
        while not self._has_turn:
            if self._error and not self._backlog:
                raise copy.copy(self._error)  # or its traceback would tie this object into a cycle
            self._wake.clear()
            await (self._place() if self.placement.pending and not self._backlog else self._wake.wait())
        self._backlog, self._has_turn, self._reading = 0, False, False
        if self.placement.pending:
            self._clock.start()

    async def _news(self) -> Delta:
        scores, self._prompt_logprobs = self._prompt_logprobs, ()
        news = [choice.take_news() for choice in self.choices if choice.has_news]
        delta = Delta(news, scores, None if self._unfinished else self.usage)
        if self.prepared.check:
            await self.prepared.check.see(news)
        return delta

    @property
    def seed(self) -> int:
        return self.prepared.request.sampling.seed

    @property
    def fingerprint(self) -> str:
        return answer_fingerprint(self.prepared.model, self.prepared.request.prompt)

    @property
    def usage(self) -> Usage:
        generated = sum(len(choice.token_ids) for choice in self.choices)
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        return Usage(len(self.prepared.request.prompt), self._cached_tokens, generated, reasoning)

    def stop(self, error: TokenloomError | None = None) -> None:
        """Frees the request on its worker. The reader gets what has arrived, then `error`."""
        self.placement.release(error.status.lower() if error else None)
        self._error = self._error or error
        self._clock.start()
        self._wake.set()

    def close(self) -> None:
        """The reader has left."""
        self.placement.release()
        self._around.pacer.done(self._give_turn)

    def on_event(self, event: TokenEvent) -> None:
        if event.error is None:
            try:
                self._take(event)
            except Exception:
                log.exception("a request failed", extra={"request_id": self.request_id})
                self.stop(InternalError("the router could not decode the answer"))
        elif event.stale and self.placement.session:
            self.placement.avoid.add(self.placement.session)
            self.placement.release("stale_adapter")
            self._stale, self._stale_since = True, self._stale_since or time.monotonic()
            self._wake.set()
        elif event.refused:  # to a worker, every constraint is a grammar
            self.stop(
                refusal(event.error, self.prepared.constraint if event.param == "grammar" else event.param, event.code)
            )
        else:
            self.stop(InternalError(event.error))

    def on_lost(self, loss: Loss) -> None:
        self.placement.lose(loss, self.started)
        self._seek_worker()
        crashes = self.placement.crashes
        if crashes.suspect:
            self._note_crashes()
        if crashes.count >= MAX_CRASHES or crashes.silences >= MAX_SILENCES:
            self.prepared.metrics.gave_up("poison")
            log.error("a request is failed, since its workers keep crashing", extra={"request_id": self.request_id})
            lost = crashes.count + crashes.silences
            self.stop(UnavailableError(f"{lost} workers in a row were lost while they had this request"))

    def on_hand_over(self) -> None:
        """One with an adapter stays, since only trying shows whether another worker has that version of it."""
        model = self.prepared.model
        if self._unfinished and not model.adapter and self.placement.can_move(model.card):
            if self.started:
                self.placement.hand_over(self._remainder())
            self.on_lost(Loss.ORDERLY)

    def _seek_worker(self) -> None:
        if not self._reading:
            self._clock.start()
        self._stale_since = None
        self._wake.set()

    def _note_crashes(self) -> None:
        self._around.quarantine.note(
            self.prepared.model.card.fingerprint, self.prepared.request, self.placement.crashes
        )

    def _adopt(self, prepared: Prepared) -> None:
        earlier = self._around.quarantine.recall(prepared.model.card.fingerprint, prepared.request)
        if earlier.count > self.placement.crashes.count:
            self.placement.crashes = earlier
        self.prepared = prepared
        self.choices: list[Choice] = []
        self._unfinished = len(prepared.request.choices)

    def _make_choices(self) -> None:
        request, tokenizer, stops = self.prepared.request, self.prepared.model.text.tokenizer, self.prepared.stop
        rules = self.prepared.calls, self.prepared.reasoning, self.prepared.text_options
        self.choices = self.choices or [Choice(index, request, tokenizer, stops, *rules) for index in request.choices]

    async def _place(self) -> None:
        """One attempt: it ends in line, or after a wait for something to change."""
        fleet, placement, stale = self._around.fleet, self.placement, self._stale
        since = self._homeless_since = self._stale_since or self._homeless_since or time.monotonic()
        card, self._stale = self.prepared.model.card, False
        if not self.started and (stale or (fleet.models[card.name].pools and not fleet.pool_of(card))):
            version = self.prepared.model.adapter
            self._adopt(await self._prepare(placement.avoid))
            if self.prepared.model.adapter != version and time.monotonic() < since + fleet.wait_seconds:
                placement.avoid.clear()
            if self._error:
                return
        model, open_ended = self.prepared.model, self.prepared.open_ended
        if placement.enter(
            model, self._remainder(), self.started, open_ended, self, self.prepared.metrics, self.prepared.previous_turn
        ):
            self._homeless_since = None
            asyncio.get_running_loop().call_soon(self._make_choices)  # while the worker computes
            return
        lacking = bool(placement.avoid or model.lacking)
        try:
            await fleet.wait(card.name, since, _ADAPTER_RETRY_SECONDS if lacking else None)
        except UnavailableError as error:
            raise self._given_up(error, lacking) from None
        placement.avoid.clear()
        self.prepared = replace(self.prepared, model=replace(model, lacking=frozenset()))

    def _remainder(self) -> TokenRequest:
        request = self.prepared.request
        if not self.started:
            return request
        progress = {choice.index: choice.token_ids for choice in self.choices if not choice.finish_reason}
        return replace(request, choices=progress, sampling=replace(request.sampling, prompt_logprobs=None))

    def _given_up(self, error: UnavailableError, lacking: bool) -> TokenloomError:
        if self._error:
            return self._error
        if isinstance(error, RouterShutDownError):
            return error
        model, placement = self.prepared.model, self.placement
        obstacle = placement.obstacle(model, self._remainder(), self.prepared.open_ended)
        if placement.crashes.suspect and self._around.fleet.pool_of(model.card) and not (obstacle or lacking):
            self.prepared.metrics.gave_up("poison")
            return UnavailableError(
                "a worker was lost while it had a request like this one, which may be the cause, so it does not get "
                "the last one; retry once another worker is ready"
            )
        if placement.lost_at:
            self.prepared.metrics.gave_up("no_worker")
        reason = f"{error}: {obstacle}" if obstacle else str(error)
        if lacking and model.adapter and not obstacle:
            reason += f" that has this version of adapter {quote(model.adapter.name)}"
        return UnavailableError(f"its worker was lost, and {reason}" if placement.lost_at else reason)

    def _take(self, event: TokenEvent) -> None:
        if not self.choices:
            self._make_choices()
        now, choice = time.monotonic(), self.choices[event.choice]
        metrics, placement = self.prepared.metrics, self.placement
        if first := not self.started:
            self.started, self._cached_tokens = True, event.cached_tokens or 0
            self._prompt_logprobs = event.prompt_logprobs
            self.first_token_seconds = now - self._origin.arrived
            self._origin.span.event("first token")
        elif choice.last_token_time is not None:
            observe_tokens(metrics.inter_token, now - choice.last_token_time, len(event.token_ids))
        choice.last_token_time = now
        placement.source.release()
        if placement.lost_at:
            metrics.pause.observe(now - placement.lost_at)
            placement.lost_at = None

        outgrown = (
            event.finish_reason is FinishReason.LENGTH
            and len(choice.token_ids) + len(event.token_ids) < self.prepared.request.sampling.max_tokens
            and placement.can_grow(self.prepared.model.card)
        )
        choice.add(replace(event, finish_reason=None) if outgrown else event)
        self._around.limits.spend(self._origin.tenant, len(event.token_ids))
        if first:
            self._give_turn()
            asyncio.get_running_loop().call_soon(metrics.first_token.observe, now - self._origin.arrived)
        elif not self._backlog:
            self._around.pacer.ask(self._give_turn)
        self._backlog += len(event.token_ids) * (1 + (self.prepared.request.sampling.logprobs or 0))
        if choice.finish_reason:
            self._unfinished -= 1
            if not event.finish_reason:
                placement.end_choice(choice.index)
        elif outgrown:
            placement.release()
            self._seek_worker()
        if placement.crashes.latest:
            suspect = placement.crashes.suspect
            placement.gain(len(event.token_ids), self._unfinished)
            if suspect and not placement.crashes.suspect:
                self._note_crashes()
        if not self._unfinished:
            called = any(each.finish_reason is FinishReason.TOOL_CALLS for each in self.choices)
            placement.end_turn(self.prepared.request.turn if called else 0)
            asyncio.get_running_loop().call_soon(self.stop)  # after the reader's write, if that has its turn
        elif self._backlog > (most := self._around.max_backlog):
            self.stop(ResourceExhaustedError(f"the client fell more than {most} tokens behind its stream"))

    def _give_turn(self) -> None:
        self._has_turn = True
        self._wake.set()
