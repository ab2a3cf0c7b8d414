"""Sends an answer as a series of blocks (reasoning, text, calls), which is the shape of Responses and of Messages."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenloom.errors import TokenloomError
from tokenloom.protocol.request import ChoiceDelta, Request, ToolCall, Usage
from tokenloom.protocol.tokens import FinishReason
from tokenloom_router.frontends.grpc.calls import for_client
from tokenloom_router.frontends.http.exchange import Exchange, encode_named_events
from tokenloom_router.frontends.http.json_body import Json
from tokenloom_router.pipeline.generation import Outlet
from tokenloom_router.pipeline.pipeline import Pipeline

KEEP_ALIVE_SECONDS = 10.0  # an agent's prompt can take minutes, and its client gives up on a silent stream

_NO_CALL = ToolCall("", "", "")


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int  # among the blocks of its answer
    call: ToolCall = _NO_CALL  # its first piece
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # by the limit on tokens

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(ABC):
    """One answer, whole or as events. A subclass says how its API spells each."""

    def __init__(self, pipeline: Pipeline, exchange: Exchange, request: Request, stream: bool) -> None:
        self.pipeline = pipeline
        self.exchange = exchange
        self.request = request
        self.model = request.model  # then the name of what really answers, which may differ from an alias
        self.usage = Usage(0, 0, 0)
        self.blocks: list[Block] = []
        self.last: ChoiceDelta | None = None  # with the finish reason
        self._stream = stream
        self._begun = self._ended = False
        self._writing = asyncio.Lock()

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def on_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_silence(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def on_piece(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def on_close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def on_end(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_error(self, error: TokenloomError) -> Iterator[Json]: ...

    async def reword(self, error: TokenloomError) -> TokenloomError:
        """The pipeline's error as this API's clients know it."""
        return error

    def is_event(self, error: TokenloomError) -> bool:
        """Whether a stream reports it as an event even when it could still be an HTTP status."""
        return False

    async def send(self) -> None:
        try:
            async with self._kept_alive():
                await self._generate()
        except Exception as raised:
            error = await self.reword(for_client(raised))
            if not (self._begun or (self._stream and self.is_event(error))):
                raise error from None
            await self._write(self.on_error(error), last=True)
        else:
            await (self._write(self.on_end(), last=True) if self._stream else self.exchange.json(self.whole()))

    async def _generate(self) -> None:
        async with self.pipeline.generate(self.request, self.exchange.caller) as answer:
            outlet = None  # until the first delta has begun the stream
            while True:
                delta = await (answer.next_delta(outlet) if self._stream else answer.whole())
                served = answer.prepared.model
                self.model, self.usage = served.adapter.name if served.adapter else served.card.name, answer.usage
                events = (event for choice in delta.choices for event in self._take(choice))
                if self._stream:
                    await self._write(events)
                else:
                    list(events)  # which fills the blocks
                if delta.usage:
                    return
                outlet = Outlet(self._has_room, self._write_at_once)

    def _has_room(self) -> bool:
        return not self._writing.locked() and self.exchange.connection.has_room()

    def _write_at_once(self, news: Sequence[ChoiceDelta]) -> None:
        self.exchange.connection.write_chunk(encode_named_events(event for each in news for event in self._take(each)))

    def _take(self, delta: ChoiceDelta) -> Iterator[Json]:
        """Only the last block is open, so the rest of a call goes before anything new."""
        for call in delta.tool_calls:
            if not call.id:
                yield from self._extend(call.arguments)
        if delta.reasoning:
            yield from self._open("reasoning")
            yield from self._extend(delta.reasoning)
        if delta.text:
            yield from self._open("text")
            yield from self._extend(delta.text)
        for call in delta.tool_calls:
            if call.id:
                yield from self._open("call", call)
                yield from self._extend(call.arguments)
        if delta.finish_reason:
            self.last = delta
            if not self.blocks:  # programs take the first block without looking
                yield from self._open("text")
            self.blocks[-1].cut = delta.finish_reason is FinishReason.LENGTH
            yield from self.on_close(self.blocks[-1])

    def _open(self, kind: Literal["reasoning", "text", "call"], call: ToolCall = _NO_CALL) -> Iterator[Json]:
        if self.blocks:
            if self.blocks[-1].kind == kind != "call":
                return
            yield from self.on_close(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), call))
        yield from self.on_open(self.blocks[-1])

    def _extend(self, piece: str) -> Iterator[Json]:
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from self.on_piece(self.blocks[-1], piece)

    async def _write(self, events: Iterator[Json], last: bool = False) -> None:
        """The events are made under the lock, so they leave in the order of their numbers."""
        async with self._writing:
            if self._ended and not last:  # a keep-alive that came too late
                return
            made = [*(() if self._begun else self.on_start()), *events]
            self._begun = True
            if made:
                await self.exchange.named_events(made, last)

    @contextlib.asynccontextmanager
    async def _kept_alive(self) -> AsyncIterator[None]:
        async def keep_alive() -> None:
            while self._stream:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await asyncio.shield(self._write(self.on_silence()))  # half a write would break the response

        task = asyncio.create_task(keep_alive())
        try:
            yield
        finally:
            self._ended = True
            task.cancel()
