"""One stream to one worker, which carries all of this router's requests to it."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import grpc

from tokenloom.errors import InvalidArgumentError, NotFoundError, UnavailableError
from tokenloom.protocol import wire
from tokenloom.protocol.pooling import PoolRequest
from tokenloom.protocol.tokens import Load, ModelCard, SlotDemand, TokenEvent, TokenRequest, count_demand
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_router.fleet.pool import Member, Needs, Pool
from tokenloom_router.fleet.quarantine import Loss
from tokenloom_router.text.model_text import ModelText

T = TypeVar("T")


class Listener(Protocol):
    """Called from the session's reader, so it must neither block nor raise."""

    def on_event(self, event: TokenEvent) -> None: ...

    def on_lost(self, loss: Loss) -> None: ...

    def on_hand_over(self) -> None:
        """The worker wants to leave. It goes on with the request unless that is aborted."""


@dataclass(frozen=True, slots=True)
class Submission:
    request: TokenRequest | PoolRequest
    needs: Needs
    request_id: str
    trace: Mapping[str, str]
    # Ask first whether the worker is alive. If it was lost with the last one, that must not count against the request.
    suspected: bool


@dataclass(slots=True)
class _Open:
    listener: Listener
    choices: set[int]  # unfinished
    demand: SlotDemand
    suspect: bool
    bulk: bool


class Session(Member):
    def __init__(
        self, address: str, number: int, stub: Any, first: pb.Update, card: ModelCard, text: ModelText, patience: float
    ) -> None:
        super().__init__(address, number, card, first.abilities.serves_adapters, time.monotonic())
        self.filters_tokens = first.abilities.filters_tokens
        self.role, self.tls_name = first.abilities.role, ""
        self.transfers = pb.TransferIdentity()
        self.transfers.CopyFrom(first.abilities.transfers)  # a reference would keep the whole update alive
        self.stub = stub
        self.text = text
        self.adapter_slots = first.abilities.adapter_slots
        self.adapters = pb.AdapterNames()
        self.load = Load()
        self.generated_tokens = 0
        self._patience = patience
        self.caches_prefixes = first.abilities.caches_prefixes
        self._keeps_turns = first.abilities.keeps_turns
        self._marks: set[int] = set()
        self._pool: Pool[Session] | None = None  # while it takes new requests
        self._keys = itertools.count()
        self._open: dict[int, _Open] = {}
        self._held: dict[int, pb.Submit | pb.Pool] = {}  # until the worker's next word
        self._outbox = pb.Commands()
        self._due = asyncio.Event()

    def join(self, pool: "Pool[Session]") -> None:
        self._pool = pool
        pool.add(self)

    def leave(self) -> bool:
        """Whether it was in a pool."""
        pool, self._pool = self._pool, None
        if pool:
            pool.remove(self, self._marks, self.adapters.loaded)
        return pool is not None

    def submit(self, submission: Submission, listener: Listener) -> int:
        key, request, needs = next(self._keys), submission.request, submission.needs
        message = (
            wire.encode_pool(key, request) if isinstance(request, PoolRequest) else wire.encode_request(key, request)
        )
        message.request_id = submission.request_id
        if submission.trace:
            message.trace.update(submission.trace)
        if needs.marks and self.caches_prefixes and self._pool and isinstance(message, pb.Submit):
            message.marks.extend(needs.marks)
            self._marks.update(needs.marks)
            self._pool.note_prefix_hashes(self, needs.marks, ())  # at once, for the rest of a burst
        if submission.suspected:
            self._held[key] = message
            self.ping()
        else:
            self._send(message)
        suspect = needs.suspect_since is not None
        choices = {0} if isinstance(request, PoolRequest) else set(request.choices)
        self._open[key] = _Open(listener, choices, needs.demand, suspect, needs.bulk)
        self.suspects += suspect
        self.bulk += needs.bulk
        self._count(needs.demand, 1)
        self._refresh()
        return key

    def abort(self, key: int, choice: int | None = None, pulls: int = 0) -> None:
        """As `pb.Abort`."""
        if self._forget(key, choice) and self._held.pop(key, None) is None:
            self._outbox.abort.add(key=key, choice=choice, pulls=pulls)
            self._due.set()

    def count_prefill(self, demand: SlotDemand, change: int) -> None:
        """Of a request that a decode worker passes on to this one."""
        self._count(demand, change)
        self._refresh()

    def keep(self, turn: int, previous: int) -> None:
        """As `pb.Keep`."""
        if self._keeps_turns and self._pool and (turn or previous):
            self._outbox.keep.add(turn=turn, previous_turn=previous)
            self._due.set()
            if turn:  # at once, since the next turn may come before the worker's word
                self._marks.add(turn)
                self._pool.note_prefix_hashes(self, (turn,), ())

    def clear_suspicion(self, key: int) -> None:
        if (request := self._open.get(key)) and request.suspect:
            request.suspect = False
            self.suspects -= 1
            self._refresh()

    def ping(self) -> None:
        self._outbox.patience = self._patience
        self._due.set()

    async def ask(self, method: Callable[..., Awaitable[T]], request: object, timeout: float) -> T:
        """A call to one of `stub`'s methods. Every failure but a refusal becomes UnavailableError."""
        try:
            return await method(request, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            refusals = {kind.status: kind for kind in (NotFoundError, InvalidArgumentError)}
            raise refusals.get(error.code().name, UnavailableError)(error.details() or "") from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # Closing a lost worker's channel cancels its calls, which gRPC reports as if this task were cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise UnavailableError(f"worker {self.address} was lost") from None

    async def write(self, call: Any) -> None:
        while await self._due.wait():
            self._due.clear()
            commands, self._outbox = self._outbox, pb.Commands()
            await call.write(commands)

    def read(self, update: pb.Update) -> None:
        for held in self._held.values():
            self._send(held)
        self._held.clear()
        for message in update.events:
            self._dispatch(wire.decode_event(message))
        self.load, self.kept_turns = wire.decode_load(update.load), update.kept_turns
        others, demands = dict(update.others), wire.decode_demands(update.other_requests)
        if (others, demands) != (self.others, dict(self.other_demands)):
            self.others, self.other_demands = others, Counter(demands)
            self._refresh()
        if self._pool and (update.marks_added or update.marks_dropped):
            self._marks.update(update.marks_added)
            self._marks.difference_update(update.marks_dropped)
            self._pool.note_prefix_hashes(self, update.marks_added, update.marks_dropped)
        if update.HasField("adapters"):
            if self._pool:
                before, after = set(self.adapters.loaded), set(update.adapters.loaded)
                self._pool.note_adapters(self, after - before, before - after)
            self.adapters = pb.AdapterNames()
            self.adapters.CopyFrom(update.adapters)  # a reference would keep the whole update alive
        if update.hand_over:
            for request in list(self._open.values()):
                request.listener.on_hand_over()

    def end(self, loss: Loss) -> None:
        orphans, self._open = self._open, {}
        for key, request in orphans.items():
            request.listener.on_lost(Loss.ORDERLY if key in self._held else loss)

    def _send(self, message: pb.Submit | pb.Pool) -> None:
        if isinstance(message, pb.Pool):
            self._outbox.pool.append(message)
        else:
            self._outbox.submit.append(message)
        self._due.set()

    def _dispatch(self, event: TokenEvent) -> None:
        request = self._open.get(event.key)
        if request is None:
            return  # aborted while its step ran
        self.generated_tokens += len(event.token_ids)
        if event.error is not None:
            self._forget(event.key, None)
        elif event.choice not in request.choices:
            return
        elif event.finish_reason:
            self._forget(event.key, event.choice)
        request.listener.on_event(event)

    def _forget(self, key: int, choice: int | None) -> bool:
        """Whether there was anything to forget."""
        request = self._open.get(key)
        if request is None:
            return False
        ended = set(request.choices) if choice is None else request.choices & {choice}
        request.choices -= ended
        if not request.choices:
            del self._open[key]
            self.suspects -= request.suspect
            self.bulk -= request.bulk
        self._count(request.demand, -1)
        request.demand = request.demand._replace(choices=len(request.choices))
        self._count(request.demand, 1)
        self._refresh()
        return bool(ended)

    def _count(self, demand: SlotDemand, change: int) -> None:
        count_demand(self.own, self.own_demands, demand, change)

    def _refresh(self) -> None:
        if self._pool:
            self._pool.refresh(self)
