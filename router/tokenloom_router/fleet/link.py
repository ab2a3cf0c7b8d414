"""The connection to one worker: a single stream that carries all of this router's requests to it."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import grpc

from tokenloom import wire
from tokenloom.tokens import Load, ModelCard, TokenEvent, TokenRequest
from tokenloom.transport import CHANNEL_OPTIONS
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom.worker.v1.worker_pb2_grpc import WorkerStub
from tokenloom_router.text.model_text import ModelText

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_OPTIONS = [
    *CHANNEL_OPTIONS,
    # Pings notice a worker that is frozen or cut off, and so never closes its connection.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),  # workers are never behind the proxy that a host uses for downloads
]


class Listener(Protocol):
    """Called from the link's reader, so it must neither block nor raise."""

    def on_event(self, event: TokenEvent) -> None: ...

    def on_lost(self) -> None: ...


@dataclass(frozen=True)
class ServedModel:
    card: ModelCard
    text: ModelText


class WorkerLink:
    def __init__(
        self, address: str, text_for: Callable[[ModelCard], Awaitable[ModelText]], on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.model: ServedModel | None = None  # set while the worker takes new requests
        self.load = Load()
        self._text_for = text_for
        self._on_change = on_change
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._stub = WorkerStub(self._channel)
        self._keys = itertools.count()
        self._open: dict[int, tuple[Listener, set[int]]] = {}  # with the unfinished choices
        self._own = self._others = 0
        self._outbox = pb.Commands()
        self._due = asyncio.Event()

    @property
    def choices(self) -> int:
        """This router's as of now, and other routers' as of the worker's last word."""
        return self._own + self._others

    def submit(self, request: TokenRequest, listener: Listener) -> int:
        key = next(self._keys)
        self._outbox.submit.append(wire.encode_request(key, request))
        self._due.set()
        self._open[key] = (listener, set(request.choices))
        self._own += len(request.choices)
        return key

    def abort(self, key: int, choice: int | None = None) -> None:
        if self._forget(key, choice):
            self._outbox.abort.add(key=key, choice=choice)
            self._due.set()

    async def scrape(self) -> str:
        return (await self._stub.GetMetrics(pb.GetMetricsRequest(), timeout=2)).text

    async def run(self) -> None:
        """Connects, and connects again, until cancelled."""
        async with self._channel:
            while True:
                reason = "it closed the session"
                try:
                    await self._session()
                except grpc.aio.AioRpcError as error:
                    reason = error.details() or error.code().name
                except Exception:
                    log.exception("the session with worker %s failed", self.address)
                log.log(logging.WARNING if self.model else logging.DEBUG, "lost worker %s: %s", self.address, reason)
                self._set_model(None)
                orphans, self._open, self._own, self._outbox = self._open, {}, 0, pb.Commands()
                for listener, _ in orphans.values():
                    listener.on_lost()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _session(self) -> None:
        call = self._stub.Session(wait_for_ready=True)
        writer = asyncio.create_task(self._write(call))
        try:
            async for update in call:
                if update.HasField("model"):
                    card = wire.decode_card(update.model)
                    slim = replace(card, tokenizer="", sentencepiece=None)
                    self._set_model(ServedModel(slim, await self._text_for(card)))
                if update.draining and self.model:
                    log.info("worker %s is draining", self.address)
                    self._set_model(None)
                for message in update.events:
                    self._dispatch(wire.decode_event(message))
                self.load = wire.decode_load(update.load)
                self._others = max(0, self.load.running + self.load.waiting - self._own)
        finally:
            call.cancel()
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)  # the reader has seen the same failure

    async def _write(self, call: Any) -> None:
        while await self._due.wait():
            self._due.clear()
            commands, self._outbox = self._outbox, pb.Commands()
            await call.write(commands)

    def _dispatch(self, event: TokenEvent) -> None:
        if event.key not in self._open:
            return  # aborted while its step ran
        listener, choices = self._open[event.key]
        if event.error is not None:
            self._forget(event.key, None)
        elif event.choice not in choices:
            return
        elif event.finish_reason:
            self._forget(event.key, event.choice)
        listener.on_event(event)

    def _forget(self, key: int, choice: int | None) -> bool:
        """Whether there was anything to forget."""
        if key not in self._open:
            return False
        _, choices = self._open[key]
        ended = set(choices) if choice is None else choices & {choice}
        choices -= ended
        self._own -= len(ended)
        if not choices:
            del self._open[key]
        return bool(ended)

    def _set_model(self, model: ServedModel | None) -> None:
        self.model = model
        self._on_change()
