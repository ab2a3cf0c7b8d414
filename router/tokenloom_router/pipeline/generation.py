"""One request in flight: its answer so far, carried from worker to worker and held for its reader."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tokenloom.errors import (
    InternalError,
    ResourceExhaustedError,
    RouterShutDownError,
    TokenloomError,
    UnavailableError,
    quote,
    refusal,
)
from tokenloom.protocol.request import ChoiceDelta, Delta, Resume, Usage
from tokenloom.protocol.tokens import FinishReason, TokenEvent, TokenRequest, TokenScore
from tokenloom_router.fleet.adapters import ServedModel
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.fleet.quarantine import MAX_CRASHES, MAX_SILENCES, Loss, Quarantine
from tokenloom_router.fleet.session import Session
from tokenloom_router.metrics import ModelMetrics
from tokenloom_router.pipeline.choice import Choice, TextOptions
from tokenloom_router.pipeline.constraints import AnswerCheck
from tokenloom_router.pipeline.ledger import Ledger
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
    ledger: Ledger


class Outlet(NamedTuple):
    """A way to the client that never waits. Writing to it costs far less than waking the reader's task."""

    has_room: Callable[[], bool]
    write: Callable[[Sequence[ChoiceDelta]], None]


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
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None  # the reader's
        self._outlet: Outlet | None = None  # while the reader waits
        self._gathering = False  # whether the reader waits for the whole answer
        self._grown: Callable[[], None] | None = None
        self._has_turn = False  # whether the reader may take the backlog
        self._settled = False  # on its worker: it has a token from there, and no crash counts against it
        self._metered = bool(origin.tenant.tokens_per_minute)
        self._homeless_since: float | None = None
        self._stale_since: float | None = None  # when a worker first lacked its adapter
        self._stale = False
        self.placement = Placement(origin, around.fleet, self._wake)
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
        self._around.ledger.spend(self._origin.tenant, self.usage.completion_tokens)
        prepared.metrics.resumed.inc()

    async def next_delta(self, outlet: Outlet | None = None) -> Delta:
        """What has arrived since the last call, and has not gone to `outlet`. The delta with the usage is the last."""
        self._reading = True
        if self._unfinished and not self._error:
            self._clock.pause()
        self._outlet = None if self.prepared.check else outlet
        try:
            while not self._has_turn:
                if self._error and not self._backlog:
                    raise copy.copy(self._error)  # or its traceback would tie this object into a cycle
                if not self._backlog and self.placement.pending:
                    await self._place()
                else:
                    self._waiter = self._loop.create_future()
                    await self._waiter
        finally:
            self._outlet = None
        self._backlog, self._has_turn, self._reading = 0, False, False
        if self.placement.pending:
            self._clock.start()
        scores, self._prompt_logprobs = self._prompt_logprobs, ()
        news = self._take_news()
        if self.prepared.check:
            await self.prepared.check.see(news)
        return Delta(news, scores, None if self._unfinished else self.usage)

    async def whole(self, grown: Callable[[], None] | None = None) -> Delta:
        """In place of `next_delta`: all of the answer, once it has ended. `grown` is called as tokens arrive."""
        self._gathering, self._grown = True, grown
        return await self.next_delta()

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
        self._wake()

    def close(self) -> None:
        """The reader has left."""
        self.placement.close()
        self._grown = None  # it refers back to this

    def on_event(self, event: TokenEvent) -> None:
        if event.error is None:
            try:
                self._take(event)
            except Exception as error:
                self._fail(error)
        elif event.stale and self.placement.session:
            self.placement.avoid.add(self.placement.session)
            self.placement.release("stale_adapter")
            self._stale, self._stale_since = True, self._stale_since or time.monotonic()
            self._wake()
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
        self._wake()

    def _note_crashes(self) -> None:
        self._around.quarantine.note(
            self.prepared.model.card.fingerprint, self.prepared.request, self.placement.crashes
        )

    def _adopt(self, prepared: Prepared) -> None:
        earlier = self._around.quarantine.recall(prepared.model.card.fingerprint, prepared.request)
        if earlier.count > self.placement.crashes.count:
            self.placement.crashes = earlier
        self.prepared, self._token_gaps = prepared, prepared.metrics.inter_token
        self.choices: list[Choice] = []
        self._unfinished = len(prepared.request.choices)
        self._token_weight = 1 + (prepared.request.sampling.logprobs or 0)  # in the backlog

    def _make_choices(self) -> None:
        request, tokenizer, stops = self.prepared.request, self.prepared.model.text.tokenizer, self.prepared.stop
        rules = self.prepared.calls, self.prepared.reasoning, self.prepared.text_options
        self.choices = self.choices or [Choice(index, request, tokenizer, stops, *rules) for index in request.choices]

    async def _place(self) -> None:
        """One attempt: it ends in line, or after a wait for something to change."""
        fleet, placement, stale = self._around.fleet, self.placement, self._stale
        since = self._homeless_since = self._stale_since or self._homeless_since or time.monotonic()
        card, self._stale, self._settled = self.prepared.model.card, False, False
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
            self._loop.call_soon(self._make_choices)  # while the worker computes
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
        """This runs for every token, so all that is rare has a method of its own."""
        now, count, first = time.monotonic(), len(event.token_ids), not self.started
        if not self._settled:
            self._note_arrival(event, now)
        choice = self.choices[event.choice]
        if choice.last_token_time is not None:
            self._token_gaps.observe(now - choice.last_token_time, count)
        choice.last_token_time = now

        outgrown = event.finish_reason is not None and self._has_outgrown_worker(choice, event)
        choice.add(replace(event, finish_reason=None) if outgrown else event)
        if self._metered:
            self._around.ledger.spend(self._origin.tenant, count)
        if choice.finish_reason:
            self._unfinished -= 1
            if not event.finish_reason:
                self.placement.end_choice(choice.index)
        elif outgrown:
            self.placement.release()
            self._seek_worker()
        if not self._settled:
            self._note_progress(count)
        if not self._unfinished:
            called = any(each.finish_reason is FinishReason.TOOL_CALLS for each in self.choices)
            self.placement.end_turn(self.prepared.request.turn if called else 0)
        if self._grown:
            self._grown()
        if not (self._gathering and self._unfinished):
            self._offer(count, at_once=first)
        if first:  # after the reader's write
            self._loop.call_soon(self.prepared.metrics.first_token.observe, now - self._origin.arrived)

    def _note_arrival(self, event: TokenEvent, now: float) -> None:
        """Of the first tokens from a worker."""
        self._make_choices()
        metrics, placement = self.prepared.metrics, self.placement
        if not self.started:
            self.started, self._cached_tokens = True, event.cached_tokens or 0
            self._prompt_logprobs = event.prompt_logprobs
            self.first_token_seconds = now - self._origin.arrived
            self._origin.span.event("first token")
        placement.source.release()
        if placement.lost_at:
            metrics.pause.observe(now - placement.lost_at)
            placement.lost_at = None

    def _has_outgrown_worker(self, choice: Choice, event: TokenEvent) -> bool:
        return (
            event.finish_reason is FinishReason.LENGTH
            and len(choice.token_ids) + len(event.token_ids) < self.prepared.request.sampling.max_tokens
            and self.placement.can_grow(self.prepared.model.card)
        )

    def _note_progress(self, tokens: int) -> None:
        placement = self.placement
        if placement.crashes.latest:
            suspect = placement.crashes.suspect
            placement.gain(tokens, self._unfinished)
            if suspect and not placement.crashes.suspect:
                self._note_crashes()
        self._settled = not placement.crashes.latest

    def _offer(self, tokens: int, at_once: bool) -> None:
        """Adds them to the backlog, which then waits for its turn."""
        in_line = bool(self._backlog)
        self._backlog += tokens * self._token_weight
        if self._unfinished and self._backlog > (most := self._around.max_backlog):
            self.stop(ResourceExhaustedError(f"the client fell more than {most} tokens behind its stream"))
        if at_once:
            self._has_turn = True
            self._wake()
        elif not in_line:
            self._around.pacer.ask(self._take_turn, not (self._outlet and self._unfinished))
        if not self._unfinished:
            self._loop.call_soon(self.stop)  # after the reader's write, if that has its turn

    def _take_turn(self) -> None:
        outlet = self._outlet
        if not (outlet and self._unfinished and not self._error and self.placement.session and outlet.has_room()):
            self._has_turn = True
            self._wake()
            return
        self._backlog = 0
        try:
            choices = self.choices  # a lone choice has news, or it would have no turn
            outlet.write((choices[0].take_news(),) if len(choices) == 1 else self._take_news())
        except Exception as error:
            self._fail(error)

    def _take_news(self) -> list[ChoiceDelta]:
        return [choice.take_news() for choice in self.choices if choice.has_news]

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, TokenloomError):
            self.stop(error.with_traceback(None))
        else:
            log.error("a request failed", exc_info=error, extra={"request_id": self.request_id})
            self.stop(InternalError("the router could not decode the answer"))
