"""The worker's gRPC face: a session for each router, and one message to it for each step."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from tokenloom.errors import InvalidArgumentError, NotFoundError
from tokenloom.protocol import wire
from tokenloom.protocol.tokens import AdapterUse, Load, ModelCard, SlotDemand, TokenEvent, TokenRequest, count_demand
from tokenloom.protocol.transport import LOADING_KEY, status_details
from tokenloom.serving.logs import request_log
from tokenloom.serving.tracing import Span, Tracer
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom.worker.v1.worker_pb2_grpc import WorkerServicer
from tokenloom_worker.kv_cache.connectors.remote import Export
from tokenloom_worker.server.adapter_service import AdapterCatalog, AdapterService
from tokenloom_worker.server.cached_prefixes import PrefixNotes, TurnNotes
from tokenloom_worker.server.metrics import WorkerMetrics
from tokenloom_worker.server.step_loop import StepLoop
from tokenloom_worker.server.transfers.sender import BlockSender

log = logging.getLogger(__name__)

_TICK = 1.0  # seconds


@dataclass(eq=False)
class _Session:
    marks: dict[int, bool]  # changes that its router has yet to hear of
    keys: dict[int, int] = field(default_factory=dict)  # from the router's to the engine's
    choices: Counter[int] = field(default_factory=Counter)  # unfinished, by priority
    demands: Counter[SlotDemand] = field(default_factory=Counter)  # its requests that can yield batch slots
    # Events pile up here while the router is slow to read, so that the step loop never waits for it.
    events: list[pb.Event] = field(default_factory=list)
    due: asyncio.Event = field(default_factory=asyncio.Event)
    adapters: tuple[frozenset[str], ...] = ()  # as last told
    patience: float = math.inf
    silence: float = 0.0


@dataclass
class _Open:
    session: _Session
    router_key: int
    request_id: str
    demand: SlotDemand
    span: Span
    prompt_tokens: int
    arrived: float | None  # None after the first token
    last_token: dict[int, float | None]  # by unfinished choice
    generated_tokens: int = 0
    # The prompt's scores so far. They go out with the first token, but encoding them all then would stall every stream.
    held: pb.Event | None = None


class WorkerService(WorkerServicer):
    def __init__(
        self, steps: StepLoop, metrics: WorkerMetrics, tracer: Tracer, model_name: str, role: str = "both"
    ) -> None:
        self.sender: BlockSender | None = None  # set before `open`
        self._role = role
        self.requests: dict[int, _Open] = {}
        self._steps = steps
        self._metrics = metrics
        self._tracer = tracer
        self._model_name = model_name
        self._card: asyncio.Future[ModelCard] = asyncio.get_running_loop().create_future()
        self._prefixes: PrefixNotes | None = None
        self._turns = TurnNotes(0)
        self._adapters: AdapterService | None = None
        self._sessions: set[_Session] = set()
        self._keys = itertools.count()
        self._choices: Counter[int] = Counter()  # of all sessions
        self._demands: Counter[SlotDemand] = Counter()
        self._load = Load()
        self._draining = self._handing_over = self._failed = self._closing = False

    def open(
        self, card: ModelCard, cache_tokens: int = 0, adapters: AdapterCatalog | None = None, keep_turns: float = 0
    ) -> None:
        """`cache_tokens` is the size of the prefix cache."""
        self._prefixes = PrefixNotes(cache_tokens) if cache_tokens else None
        self._turns = TurnNotes(keep_turns if cache_tokens else 0)
        self._adapters = None if adapters is None else AdapterService(adapters)
        self._card.set_result(card)

    @property
    def is_busy(self) -> bool:
        return bool(self.requests) or (self.sender is not None and self.sender.is_busy)

    def drain(self, failed: bool = False) -> None:
        """Routers send nothing new. If it has `failed`, they also resume its requests elsewhere now."""
        self._draining, self._failed = True, failed
        self._notify_all()

    def hand_over(self) -> None:
        """Routers move the requests that another worker can take."""
        self._handing_over = True
        self._notify_all()

    def close(self) -> None:
        """Ends each session after one more message."""
        self._closing = True
        self._notify_all()

    def deliver(self, events: Sequence[TokenEvent], load: Load) -> None:
        now = time.monotonic()
        for event in events:
            request = self.requests.get(event.key)
            if request is None or (event.error is None and event.choice not in request.last_token):
                continue  # aborted while its step ran
            message = wire.encode_event(request.router_key, event)
            if request.held is not None:
                request.held.MergeFrom(message)
                message, request.held = request.held, None
            if not event.token_ids and not event.pooled and event.error is None:
                request.held = message
                continue
            request.session.events.append(message)
            request.session.due.set()
            if event.error is not None:
                self._close(event.key, None, "aborted" if event.stale else "error")
                continue
            if event.pooled:
                self._close(event.key, 0, "ok")
                continue
            if request.arrived is not None:
                request.span.event("first token")
            self._metrics.token(now, request.arrived, request.last_token[event.choice], len(event.token_ids))
            request.arrived, request.last_token[event.choice] = None, now
            request.generated_tokens += len(event.token_ids)
            if event.finish_reason:
                self._close(event.key, event.choice, "ok")
        if (load.running, load.waiting) != (self._load.running, self._load.waiting):
            self._notify_all()
        self._load = load

    async def Session(self, request_iterator: AsyncIterator[pb.Commands], context: Any) -> None:  # type: ignore[override]
        if not self._card.done():
            await context.send_initial_metadata([(LOADING_KEY, self._model_name.encode())])
        card = await asyncio.shield(self._card)
        if self._draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this worker is shutting down")
        session = _Session(dict.fromkeys((*(self._prefixes.marks if self._prefixes else ()), *self._turns.marks), True))
        self._sessions.add(session)
        jobs = self._read(session, request_iterator), self._write(session, card, context), self._watch(session)
        reader, *_ = tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if reader.done():
                reader.result()
        finally:
            for task in tasks:
                task.cancel()
            self._sessions.remove(session)
            for key in list(session.keys.values()):
                self._steps.abort(key)
                self._close(key, None, "aborted")
            await asyncio.gather(*tasks, return_exceptions=True)

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: Any) -> pb.GetMetricsResponse:
        return pb.GetMetricsResponse(text=self._metrics.text())

    async def DescribeAdapter(self, request: pb.DescribeAdapterRequest, context: Any) -> pb.AdapterCard:
        try:
            if self._adapters is None:
                raise NotFoundError("this worker has no adapters")
            return await self._adapters.describe(request)
        except (NotFoundError, InvalidArgumentError) as error:
            await context.abort(grpc.StatusCode[error.status], status_details(error))
            raise

    async def ListAdapters(self, request: pb.ListAdaptersRequest, context: Any) -> pb.ListAdaptersResponse:
        return await self._adapters.list(request) if self._adapters else pb.ListAdaptersResponse()

    async def Pull(self, request_iterator: AsyncIterator[pb.PullCommand], context: Any) -> None:  # type: ignore[override]
        if not self.sender:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it has no blocks to send")
        else:
            await self.sender.serve(request_iterator, context)

    @contextlib.contextmanager
    def guest(self, submit: pb.Submit, export: Export, due: asyncio.Event) -> Iterator[Callable[[], str]]:
        """As `Guests`. The request has a session of its own, which no router reads."""
        session = _Session({}, due=due)
        key, request = self._note_submit(session, submit)
        self._steps.export(key, request, export)

        def error() -> str:
            fell_short = "its tokens end before the span does" if key not in self.requests and export.missing else ""
            return next((event.error for event in session.events if event.error), fell_short)

        try:
            yield error
        finally:
            self._steps.abort(key)
            if key in self.requests:
                self._close(key, None, "ok" if export.is_read else "aborted")

    async def _read(self, session: _Session, commands: AsyncIterator[pb.Commands]) -> None:
        async for message in commands:
            session.silence = 0
            if message.patience > 0:
                session.patience = message.patience
                session.due.set()
            for submit in message.submit:
                self._steps.submit(*self._note_submit(session, submit))
            for pool in message.pool:
                self._pool(session, pool)
            for abort in message.abort:
                if abort.pulls and self.sender:
                    self.sender.expect(abort.pulls)
                if abort.key in session.keys:
                    choice = abort.choice if abort.HasField("choice") else None
                    self._steps.abort(session.keys[abort.key], choice)
                    # A router ends a single choice when it finds a stop string.
                    self._close(session.keys[abort.key], choice, "aborted" if choice is None else "ok")
            for keep in message.keep:
                self._steps.keep(keep.turn, keep.previous_turn)
                self._announce(self._turns.note(keep.turn, keep.previous_turn))
                self._notify_all()  # the next turn may come through another router

    async def _write(self, session: _Session, card: ModelCard, context: Any) -> None:
        update = self._update(session)
        update.model.CopyFrom(wire.encode_card(card))
        update.abilities.caches_prefixes = self._prefixes is not None
        update.abilities.filters_tokens = True
        update.abilities.keeps_turns = bool(self._turns.seconds)
        update.abilities.serves_adapters = self._adapters is not None
        update.abilities.adapter_slots = self._adapter_use().slots
        update.abilities.role = self._role
        if self.sender:
            update.abilities.transfers.CopyFrom(self.sender.identity)
        await context.write(update)
        while not self._closing or session.due.is_set():
            await session.due.wait()
            session.due.clear()
            await context.write(self._update(session))

    async def _watch(self, session: _Session) -> None:
        """Returns when the router is frozen or cut off. It counts ticks, so a pause of this process is not blamed."""
        while session.silence <= session.patience:
            await asyncio.sleep(_TICK)
            session.silence += _TICK
            self._announce(self._turns.note(0, 0))  # those that have run out
        log.warning("a router has been silent for %g s, so its %d requests end", session.patience, len(session.keys))

    def _update(self, session: _Session) -> pb.Update:
        events, session.events = session.events, []
        update = pb.Update(
            events=events,
            load=wire.encode_load(self._load),
            draining=self._draining,
            failed=self._failed,
            hand_over=self._handing_over,
            kept_turns=len(self._turns.marks),
        )
        if len(session.keys) < len(self.requests):
            update.others.update(self._choices - session.choices)
            update.other_requests.extend(wire.encode_demands(self._demands - session.demands))
        for mark, held in session.marks.items():
            (update.marks_added if held else update.marks_dropped).append(mark)
        session.marks.clear()
        if self._adapters:
            use = self._adapter_use()
            if session.adapters != (names := (use.loaded, use.running, use.waiting)):
                session.adapters = names
                update.adapters.CopyFrom(pb.AdapterNames(loaded=use.loaded, running=use.running, waiting=use.waiting))
        return update

    def _adapter_use(self) -> AdapterUse:
        return self._adapters.catalog.use if self._adapters else AdapterUse()

    def _note_submit(self, session: _Session, submit: pb.Submit) -> tuple[int, TokenRequest]:
        request = wire.decode_request(submit)
        key = self._admit(session, submit, "generate", SlotDemand.of(request), len(request.prompt), request.choices)
        if self._prefixes and submit.marks:
            self._announce(self._prefixes.note(submit.marks, len(request.prompt)))
        return key, request

    def _pool(self, session: _Session, pool: pb.Pool) -> None:
        request, task = wire.decode_pool(pool), str(self._card.result().task)
        demand = SlotDemand(request.tenant, request.tenant_weight, request.priority)
        self._steps.submit(self._admit(session, pool, task, demand, sum(request.lengths), [0]), request)

    def _admit(
        self,
        session: _Session,
        message: pb.Submit | pb.Pool,
        task: str,
        demand: SlotDemand,
        prompt_tokens: int,
        choices: Iterable[int],
    ) -> int:
        """Returns the engine's key for it."""
        if message.key in session.keys:
            raise ValueError(f"key {message.key} is already in use in this session")
        key = session.keys[message.key] = next(self._keys)
        self.requests[key] = _Open(
            session,
            message.key,
            message.request_id,
            demand,
            self._tracer.serve(task, dict(message.trace)),
            prompt_tokens,
            time.monotonic(),
            dict.fromkeys(choices),
        )
        self._count(session, demand, 1)
        return key

    def _announce(self, changes: dict[int, bool]) -> None:
        for session in self._sessions:
            session.marks |= changes

    def _close(self, key: int, choice: int | None, outcome: str) -> None:
        """Ends one choice or all of them. The request is counted when its last one ends."""
        request = self.requests[key]
        if choice is None:
            request.last_token.clear()
        else:
            request.last_token.pop(choice, None)
        self._count(request.session, request.demand, -1)
        request.demand = request.demand._replace(choices=len(request.last_token))
        self._count(request.session, request.demand, 1)
        if request.last_token:
            return
        del self.requests[key], request.session.keys[request.router_key]
        self._metrics.finished(outcome)
        usage = {
            "gen_ai.usage.input_tokens": request.prompt_tokens,
            "gen_ai.usage.output_tokens": request.generated_tokens,
        }
        request.span.end(
            "error" if outcome == "error" else None,
            {"tokenloom.request_id": request.request_id, "tokenloom.outcome": outcome, **usage},
        )
        if request_log.isEnabledFor(logging.INFO):
            fields = {
                "request_id": request.request_id,
                "trace_id": request.span.trace_id,
                "outcome": outcome,
                "prompt_tokens": request.prompt_tokens,
                "completion_tokens": request.generated_tokens,
            }
            request_log.info("request ended", extra=fields)

    def _count(self, session: _Session, demand: SlotDemand, change: int) -> None:
        count_demand(self._choices, self._demands, demand, change)
        count_demand(session.choices, session.demands, demand, change)
        for other in self._sessions:
            if other is not session:
                other.due.set()

    def _notify_all(self) -> None:
        for session in self._sessions:
            session.due.set()
