"""Answers another worker's `Pull`: runs its sequence here, and streams the blocks as each chunk is computed."""

from __future__ import annotations

import asyncio
import contextlib
import time
import zlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import grpc

from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom_worker.kv_cache.connectors.remote import Export, Piece, Span

if TYPE_CHECKING:
    from tokenloom_worker.server.transfers.nixl import Nixl

HEARTBEAT = 0.5  # seconds between messages while there is nothing to send
_PATIENCE = 10.0  # seconds for a receiver to take a message
_EXPECTED_WITHIN = 5.0  # seconds for the pull of a sequence that was handed over to come


class Guests(Protocol):
    def guest(
        self, submit: pb.Submit, export: Export, due: asyncio.Event
    ) -> contextlib.AbstractContextManager[Callable[[], str]]:
        """Runs the request while the block lasts. It sets `due` on any news, and gives a way to ask for its error."""


class BlockSender:
    def __init__(
        self, guests: Guests, identity: pb.TransferIdentity, wake: Callable[[], None], nixl: Nixl | None
    ) -> None:
        """`wake` tells the step loop that there is room for more pieces."""
        self.identity = identity
        self._guests, self._wake, self._nixl = guests, wake, nixl
        self._open = self._expected = 0
        self._expected_until = 0.0

    @property
    def is_busy(self) -> bool:
        return self._open > 0 or (self._expected > 0 and time.monotonic() < self._expected_until)

    def expect(self, pulls: int) -> None:
        """A draining worker stays for the pulls of the sequences that it has handed over."""
        self._expected, self._expected_until = self._expected + pulls, time.monotonic() + _EXPECTED_WITHIN

    async def serve(self, commands: AsyncIterator[pb.PullCommand], context: Any) -> None:
        asked = await anext(commands)
        if asked.sender != self.identity:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is not the worker that the router meant")
        due = asyncio.Event()
        export = Export(
            Span(asked.cached, asked.until), partial(asyncio.get_running_loop().call_soon_threadsafe, due.set)
        )
        self._open, self._expected = self._open + 1, max(self._expected - 1, 0)
        try:
            with self._guests.guest(asked.submit, export, due) as error:
                while not (failure := export.failure or error()):
                    is_last = export.is_read
                    while export.pieces:
                        async with asyncio.timeout(_PATIENCE):
                            await self._send(export.pieces[0], asked.has_nixl, commands, context)
                        export.pieces.popleft()
                        self._wake()
                    if is_last:
                        return
                    await _wait_or_beat(due, context)
        except TimeoutError:
            failure = "the receiver took too long to read"
        finally:
            self._open -= 1
        await context.abort(grpc.StatusCode.ABORTED, failure[:200])

    async def _send(self, piece: Piece, has_nixl: bool, commands: AsyncIterator[pb.PullCommand], context: Any) -> None:
        message = pb.Blocks(parts=piece.parts, crc32=await asyncio.to_thread(zlib.crc32, piece.data))
        if not (has_nixl and self._nixl):
            message.data = piece.data
            await context.write(message)
            return
        async with self._nixl.offer(piece.data) as region:
            message.region.CopyFrom(region)
            await context.write(message)
            await anext(commands, None)  # the receiver has read it


async def _wait_or_beat(due: asyncio.Event, context: Any) -> None:
    try:
        await asyncio.wait_for(due.wait(), HEARTBEAT)
    except TimeoutError:
        await asyncio.wait_for(context.write(pb.Blocks()), _PATIENCE)
    due.clear()
