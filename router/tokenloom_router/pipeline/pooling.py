"""One request to embed or rerank in flight. Each of its parts finds a worker, and another if that is lost."""

import asyncio
import copy
import time
from array import array
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace

from tokenloom.errors import InternalError, TokenloomError, UnavailableError, refusal
from tokenloom.protocol.pooling import PoolRequest
from tokenloom.protocol.tokens import TokenEvent
from tokenloom_router.fleet.adapters import ServedModel
from tokenloom_router.fleet.quarantine import MAX_CRASHES, MAX_SILENCES, Loss
from tokenloom_router.metrics import ModelMetrics
from tokenloom_router.pipeline.generation import Surroundings
from tokenloom_router.pipeline.placement import Origin, Placement
from tokenloom_router.pipeline.pooling_input import Packer

_PARTS_PER_WORKER = 4  # of one request at once: a worker never runs dry, and large requests take turns
_FLOAT_BYTES = 4
_BYTES_PER_TURN = 1 << 16  # of the event loop, while an answer is spelled


@dataclass(frozen=True, slots=True)
class Pooled:
    """A whole answer."""

    values: bytes  # a vector or a score for each text, as little-endian float32
    dimensions: int
    prompt_tokens: int
    model: str
    request_id: str

    async def vectors(self) -> AsyncIterator[bytes]:
        """Other requests run in between, since spelling millions of numbers takes a while."""
        size = _FLOAT_BYTES * self.dimensions
        for start in range(0, len(self.values), size):
            if start and start % _BYTES_PER_TURN < size:
                await asyncio.sleep(0)
            yield self.values[start : start + size]

    def ranking(self, top_n: int | None) -> list[tuple[int, float]]:
        """Indices and scores, best first. Equals stay in their order."""
        return sorted(enumerate(array("f", self.values)), key=lambda each: -each[1])[:top_n]


class VersionGone(Exception):
    """Only workers with other weights are left. Their vectors must not be mixed with those so far."""


class Pooling:
    def __init__(
        self, origin: Origin, model: ServedModel, packer: Packer, around: Surroundings, metrics: ModelMetrics
    ) -> None:
        self.started = False  # whether a part has been answered
        self.failovers = 0
        self.tokens = packer.tokens
        self._origin, self._model, self._packer = origin, model, packer
        self._around, self._metrics = around, metrics
        self._answers = [b""] * len(packer)
        self._flights: set[_Flight] = set()
        self._error: TokenloomError | None = None

    async def run(self) -> Pooled:
        """Cancelling it frees its parts on their workers."""
        parts, pool = enumerate(self._packer.parts()), self._around.fleet.pool_of(self._model.card)
        if len(self._answers) == 1:
            await self._run_lane(parts)
        else:
            count = min(len(self._answers), _PARTS_PER_WORKER * (len(pool.members) if pool else 1))
            lanes = [asyncio.create_task(self._run_lane(parts)) for _ in range(count)]
            try:
                await asyncio.gather(*lanes)
            finally:
                for lane in lanes:
                    lane.cancel()
        values, name = b"".join(self._answers), self._model.card.name
        return Pooled(values, self._packer.dimensions, self.tokens, name, self._origin.request_id)

    def stop(self, error: TokenloomError) -> None:
        self._error = error
        for flight in self._flights:
            flight.wake.set()

    async def _run_lane(self, parts: Iterator[tuple[int, PoolRequest]]) -> None:
        for index, part in parts:
            origin = replace(self._origin, arrived=time.monotonic()) if index else self._origin  # at the line's end
            self._flights.add(flight := _Flight(origin, self._model, self._around))
            try:
                self._answers[index], self.started = self._values(await self._fly(flight, part), part), True
            finally:
                self._flights.remove(flight)
                self.failovers += flight.placement.failovers
                flight.placement.release()

    async def _fly(self, flight: "_Flight", part: PoolRequest) -> TokenEvent:
        placement, quarantine, fingerprint = flight.placement, self._around.quarantine, self._model.card.fingerprint
        placement.crashes = quarantine.recall(fingerprint, part)
        while flight.event is None:
            if self._error:
                raise copy.copy(self._error)
            flight.wake.clear()
            if placement.pending:
                self._check_losses(placement, part)
                await self._place(flight, part)
            else:
                await flight.wake.wait()
        if placement.lost_at:
            self._metrics.pause.observe(time.monotonic() - placement.lost_at)
        if placement.crashes.suspect and flight.event.error is None:
            placement.gain(0, 0)
            quarantine.note(fingerprint, part, placement.crashes)
        return flight.event

    def _check_losses(self, placement: Placement, part: PoolRequest) -> None:
        crashes = placement.crashes
        if crashes.suspect:
            self._around.quarantine.note(self._model.card.fingerprint, part, crashes)
        if crashes.count >= MAX_CRASHES or crashes.silences >= MAX_SILENCES:
            self._metrics.gave_up("poison")
            lost = crashes.count + crashes.silences
            raise UnavailableError(f"{lost} workers in a row were lost while they had this request")

    async def _place(self, flight: "_Flight", part: PoolRequest) -> None:
        """Ends in line."""
        fleet, card, placement, since = self._around.fleet, self._model.card, flight.placement, time.monotonic()
        while not placement.enter_pooling(self._model, part, flight, self._metrics):
            if fleet.models[card.name].pools and not fleet.pool_of(card):
                raise VersionGone
            try:
                await fleet.wait(card.name, since)
            except UnavailableError as error:
                if not placement.lost_at:
                    raise
                self._metrics.gave_up("no_worker")
                raise UnavailableError(f"its worker was lost, and {error}") from None

    def _values(self, event: TokenEvent, part: PoolRequest) -> bytes:
        if event.error is not None:
            raise refusal(event.error, event.param, event.code) if event.refused else InternalError(event.error)
        if len(event.pooled) != (expected := _FLOAT_BYTES * self._packer.dimensions * len(part.lengths)):
            raise InternalError(f"a worker answered with {len(event.pooled)} bytes in place of {expected}")
        return event.pooled


class _Flight:
    """Hears what becomes of one part."""

    def __init__(self, origin: Origin, model: ServedModel, around: Surroundings) -> None:
        self.event: TokenEvent | None = None
        self.wake = asyncio.Event()
        self.placement = Placement(origin, around.fleet, self.wake.set)
        self._card = model.card

    def on_event(self, event: TokenEvent) -> None:
        self.event = event
        self.wake.set()

    def on_lost(self, loss: Loss) -> None:
        # As for a running stream, one crash says little: every part on that worker has it.
        self.placement.lose(loss, started=True)
        self.wake.set()

    def on_hand_over(self) -> None:
        if self.placement.can_move(self._card):
            self.on_lost(Loss.ORDERLY)
