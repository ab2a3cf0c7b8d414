"""The worker's gRPC face: a session for each router, and one message to it for each step."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from tokenloom import wire
from tokenloom.tokens import Load, ModelCard, TokenEvent
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom.worker.v1.worker_pb2_grpc import WorkerServicer
from tokenloom_worker.metrics import WorkerMetrics
from tokenloom_worker.step_loop import StepLoop


@dataclass(eq=False)
class _Session:
    keys: dict[int, int] = field(default_factory=dict)  # from the router's to the engine's
    # Events pile up here while the router is slow to read, so that the step loop never waits for it.
    events: list[pb.Event] = field(default_factory=list)
    due: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Open:
    session: _Session
    router_key: int
    arrived: float | None  # None after the first token
    last_token: dict[int, float | None]  # by unfinished choice
    # The prompt's scores so far. They go out with the first token, but encoding them all then would stall every stream.
    held: pb.Event | None = None


class WorkerService(WorkerServicer):
    def __init__(self, steps: StepLoop, metrics: WorkerMetrics) -> None:
        self.requests: dict[int, _Open] = {}
        self._steps = steps
        self._metrics = metrics
        self._card: asyncio.Future[ModelCard] = asyncio.get_running_loop().create_future()
        self._sessions: set[_Session] = set()
        self._keys = itertools.count()
        self._load = Load()
        self._draining = False

    def open(self, card: ModelCard) -> None:
        self._card.set_result(card)

    def drain(self) -> None:
        self._draining = True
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
            if not event.token_ids and event.error is None:
                request.held = message
                continue
            request.session.events.append(message)
            request.session.due.set()
            if event.error is not None:
                self._close(event.key, None, "error")
                continue
            self._metrics.token(now, request.arrived, request.last_token[event.choice])
            request.arrived, request.last_token[event.choice] = None, now
            if event.finish_reason:
                self._close(event.key, event.choice, "ok")
        if (load.running, load.waiting) != (self._load.running, self._load.waiting):
            self._notify_all()
        self._load = load

    async def Session(self, request_iterator: AsyncIterator[pb.Commands], context: Any) -> None:  # type: ignore[override]
        card = await asyncio.shield(self._card)
        if self._draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "this worker is shutting down")
        session = _Session()
        self._sessions.add(session)
        writer = asyncio.create_task(self._write(session, card, context))
        try:
            async for commands in request_iterator:
                self._apply(session, commands)
        finally:
            writer.cancel()
            self._sessions.remove(session)
            for key in list(session.keys.values()):
                self._steps.abort(key)
                self._close(key, None, "aborted")
            await asyncio.gather(writer, return_exceptions=True)

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: Any) -> pb.GetMetricsResponse:
        return pb.GetMetricsResponse(text=self._metrics.text())

    async def _write(self, session: _Session, card: ModelCard, context: Any) -> None:
        await context.write(pb.Update(model=wire.encode_card(card), load=wire.encode_load(self._load)))
        while await session.due.wait():
            session.due.clear()
            events, session.events = session.events, []
            await context.write(pb.Update(events=events, load=wire.encode_load(self._load), draining=self._draining))

    def _apply(self, session: _Session, commands: pb.Commands) -> None:
        for submit in commands.submit:
            if submit.key in session.keys:
                raise ValueError(f"key {submit.key} is already in use in this session")
            key = session.keys[submit.key] = next(self._keys)
            request = wire.decode_request(submit)
            self.requests[key] = _Open(session, submit.key, time.monotonic(), dict.fromkeys(request.choices))
            self._steps.submit(key, request)
        for abort in commands.abort:
            if abort.key in session.keys:
                choice = abort.choice if abort.HasField("choice") else None
                self._steps.abort(session.keys[abort.key], choice)
                # A router ends a single choice when it finds a stop string.
                self._close(session.keys[abort.key], choice, "aborted" if choice is None else "ok")

    def _close(self, key: int, choice: int | None, outcome: str) -> None:
        """Ends one choice or all of them. The request is counted when its last one ends."""
        request = self.requests[key]
        if choice is not None:
            request.last_token.pop(choice, None)
        if choice is None or not request.last_token:
            del self.requests[key], request.session.keys[request.router_key]
            self._metrics.finished(outcome)

    def _notify_all(self) -> None:
        for session in self._sessions:
            session.due.set()
