"""Carries the bytes of blocks over NIXL, which uses RDMA where there is any. The gRPC stream says where they lie."""

import asyncio
import contextlib
import ctypes
import importlib
import importlib.util
import os
from collections.abc import AsyncIterator
from typing import Any, Self

from tokenloom.config.process import ProcessOptions
from tokenloom.config.worker import WorkerOptions
from tokenloom.serving.ports import is_loopback
from tokenloom.worker.v1 import worker_pb2 as pb

_BUFFERS = 4  # pieces on their way at once
_POLL = 0.0005  # seconds


class Nixl:
    def __init__(self, name: str, largest_piece: int) -> None:
        self._agent: Any = importlib.import_module("nixl").nixl_agent(name)
        self._size, self._memory = largest_piece, ctypes.create_string_buffer(_BUFFERS * largest_piece)
        first = ctypes.addressof(self._memory)
        self._agent.register_memory([(first, len(self._memory), 0, "")], "DRAM")
        self._metadata = self._agent.get_agent_metadata()
        self._peers: dict[bytes, str] = {}  # their names, by metadata
        self._free: asyncio.Queue[int] = asyncio.Queue()  # the buffers' addresses
        for index in range(_BUFFERS):
            self._free.put_nowait(first + index * largest_piece)

    @classmethod
    def open(cls, name: str, largest_piece: int, process: ProcessOptions, worker: WorkerOptions) -> Self | None:
        """NIXL's own ports take no credentials and encrypt nothing, so it runs only where the network is trusted."""
        if worker.role == "both" or process.tls_cert or not importlib.util.find_spec("nixl"):
            return None
        if is_loopback(process.host):
            os.environ["UCX_NET_DEVICES"] = "lo"
        elif not worker.trust_network:
            return None
        return cls(name, largest_piece)

    @contextlib.asynccontextmanager
    async def offer(self, data: bytes) -> AsyncIterator[pb.NixlRegion]:
        """Another worker may read them while the block lasts."""
        async with self._buffer() as buffer:
            ctypes.memmove(buffer, data, len(data))
            yield pb.NixlRegion(agent=self._metadata, address=buffer, length=len(data))

    async def read(self, region: pb.NixlRegion) -> bytes:
        agent = self._agent
        if region.agent not in self._peers:
            self._peers[region.agent] = agent.add_remote_agent(region.agent)
        async with self._buffer() as buffer:
            if region.length > self._size:
                raise ValueError(f"a piece of {region.length} bytes is too large")
            here, there = (
                agent.get_xfer_descs([(address, region.length, 0)], "DRAM") for address in (buffer, region.address)
            )
            handle = agent.initialize_xfer("READ", here, there, self._peers[region.agent])
            try:
                state = agent.transfer(handle)
                while state == "PROC":
                    await asyncio.sleep(_POLL)
                    state = agent.check_xfer_state(handle)
            finally:
                agent.release_xfer_handle(handle)
            if state != "DONE":
                raise ConnectionError("NIXL could not read them")
            return ctypes.string_at(buffer, region.length)

    @contextlib.asynccontextmanager
    async def _buffer(self) -> AsyncIterator[int]:
        buffer = await self._free.get()
        try:
            yield buffer
        finally:
            self._free.put_nowait(buffer)
