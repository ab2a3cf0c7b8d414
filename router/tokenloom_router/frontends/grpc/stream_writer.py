"""Writes to a gRPC stream without waiting, since waking a task for each write costs more than making its message."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import grpc
from google.protobuf.message import Message

from tokenloom_router.frontends.grpc.calls import write


class StreamWriter:
    """gRPC takes one write at a time, as a coroutine. `start` runs it up to its wait, and the next call finishes it."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._write: Coroutine[Any, None, None] | None = None  # the one that was started
        self._sent: asyncio.Future[None] | None = None  # what it waits for
        self._broken = False  # the client has gone

    def has_room(self) -> bool:
        if self._sent and self._sent.done():
            self._advance()
        return not (self._sent or self._broken)

    def start(self, message: Message) -> None:
        """If there is room."""
        self._write = self._context.write(message)
        self._advance()

    async def flush(self) -> None:
        while self._sent:
            if not self._sent.done():
                await asyncio.wait([self._sent])  # which leaves it alone if this task is cancelled
            self._advance()

    async def write(self, message: Message) -> None:
        await self.flush()
        if self._broken:
            raise asyncio.CancelledError  # gRPC has not cancelled this task yet
        await write(self._context, message)

    def close(self, *_: object) -> None:
        """gRPC frees a message only when its write has run to the end."""
        if not self.has_room() and self._sent:
            self._sent.add_done_callback(self.close)

    def _advance(self) -> None:
        assert self._write
        self._sent = None
        try:
            self._sent = self._write.send(None)
        except StopIteration:
            return
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            self._broken = True
