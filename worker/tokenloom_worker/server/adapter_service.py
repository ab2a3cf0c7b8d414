"""Answers routers' questions about adapters. Those may read files, so they run beside the event loop."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from tokenloom.protocol import wire
from tokenloom.protocol.tokens import AdapterCard, AdapterUse
from tokenloom.worker.v1 import worker_pb2 as pb

_THREADS = 32


class AdapterCatalog(Protocol):
    """Safe to use from any thread. Only `use` never blocks."""

    @property
    def use(self) -> AdapterUse: ...

    def names(self) -> list[str]: ...

    def recall(self, name: str) -> AdapterCard | None: ...

    def describe(self, name: str) -> AdapterCard: ...


class AdapterService:
    def __init__(self, catalog: AdapterCatalog) -> None:
        self.catalog = catalog
        self._threads = ThreadPoolExecutor(_THREADS, "adapter lookups")
        self._readers = ThreadPoolExecutor(_THREADS, "adapter reads")  # apart, so that new ones delay no known one
        # However many requests want a slow adapter, it takes up one thread.
        self._describing: dict[str, asyncio.Future[AdapterCard]] = {}

    async def describe(self, request: pb.DescribeAdapterRequest) -> pb.AdapterCard:
        name = request.name
        if name not in self._describing:
            self._describing[name] = asyncio.create_task(self._look_up(name))
            self._describing[name].add_done_callback(lambda _: self._describing.pop(name).exception())
        card = await asyncio.shield(self._describing[name])
        if not (request.with_text and card.text_digest):
            card = replace(card, model=wire.without_text(card.model))
        return wire.encode_adapter_card(card)

    async def _look_up(self, name: str) -> AdapterCard:
        run, catalog = asyncio.get_running_loop().run_in_executor, self.catalog
        return await run(self._threads, catalog.recall, name) or await run(self._readers, catalog.describe, name)

    async def list(self, request: pb.ListAdaptersRequest) -> pb.ListAdaptersResponse:
        def answer() -> pb.ListAdaptersResponse:
            names = self.catalog.names()
            digest = hashlib.sha256("\0".join(names).encode()).digest()
            sent = () if digest == request.known_digest else names[: request.limit or None]
            return pb.ListAdaptersResponse(names=sent, total=len(names), digest=digest)

        return await asyncio.wrap_future(self._threads.submit(answer))
