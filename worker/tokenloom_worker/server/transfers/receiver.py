"""Pulls a sequence's blocks from the worker that the router named. After any failure they are computed here."""

import asyncio
import logging
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from tokenloom.config.process import ProcessOptions
from tokenloom.config.worker import WorkerOptions
from tokenloom.protocol import wire
from tokenloom.protocol.tokens import BlockSource
from tokenloom.protocol.transport import WORKER_CHANNEL_OPTIONS
from tokenloom.tls import ClientTls
from tokenloom.worker.v1 import worker_pb2 as pb
from tokenloom.worker.v1.worker_pb2_grpc import WorkerStub
from tokenloom_worker.kv_cache.connectors.remote import Import, Piece
from tokenloom_worker.server.access import peer_tls
from tokenloom_worker.server.transfers.nixl import Nixl

log = logging.getLogger(__name__)


class _BadTransfer(Exception):
    pass


class BlockReceiver:
    def __init__(
        self,
        process: ProcessOptions,
        worker: WorkerOptions,
        most_pieces: int,
        wake: Callable[[], None],
        nixl: Nixl | None,
    ) -> None:
        """`wake` tells the step loop that there is news."""
        self._tls, self._timeout, self._wake, self._nixl = (
            peer_tls(process, worker),
            worker.transfer_timeout,
            wake,
            nixl,
        )
        self._metadata = [("authorization", f"Bearer {token}") for token in process.worker_token[:1]]
        self._loop, self._room = asyncio.get_running_loop(), asyncio.Semaphore(most_pieces)

    def pull(self, transfer: Import) -> None:
        """From the step loop's thread."""
        transfer.cancel = asyncio.run_coroutine_threadsafe(self._pull(transfer), self._loop).cancel

    async def _pull(self, transfer: Import) -> None:
        source = transfer.request.source
        assert source
        try:
            async with self._dial(source) as channel:
                await self._receive(WorkerStub(channel).Pull(metadata=self._metadata), source, transfer)
            return
        except grpc.aio.AioRpcError as error:
            reason = error.details() or error.code().name
        except TimeoutError:
            reason = f"it has said nothing for {self._timeout:g} s"
        except Exception as error:
            reason = str(error)
        log.warning("cannot get blocks from worker %s, so their tokens are computed here: %s", source.address, reason)
        transfer.has_failed = True
        self._wake()

    def _dial(self, source: BlockSource) -> grpc.aio.Channel:
        if not self._tls:
            return grpc.aio.insecure_channel(source.address, WORKER_CHANNEL_OPTIONS)
        options = [*WORKER_CHANNEL_OPTIONS, *ClientTls(name=source.tls_name).options]
        return grpc.aio.secure_channel(source.address, self._tls.credentials(), options)

    async def _receive(self, call: Any, source: BlockSource, transfer: Import) -> None:
        missing, in_time = len(transfer.places), partial(asyncio.wait_for, timeout=self._timeout)
        asked = pb.PullCommand(
            submit=wire.encode_request(0, transfer.request),
            sender=pb.TransferIdentity(worker=source.worker, layout=source.layout),
            cached=transfer.span.cached,
            until=transfer.span.until,
            has_nixl=self._nixl is not None,
        )
        asked.submit.ClearField("source")
        asked.submit.marks.extend(source.marks)
        await in_time(call.write(asked))
        while (message := await in_time(call.read())) is not grpc.aio.EOF:
            if not message.parts:
                continue
            data = message.data
            if self._nixl and message.HasField("region"):
                data = await in_time(self._nixl.read(message.region))
                await in_time(call.write(pb.PullCommand()))
            if await asyncio.to_thread(zlib.crc32, data) != message.crc32:
                raise _BadTransfer("a checksum is wrong")
            await self._room.acquire()
            transfer.add(Piece(message.parts, data, partial(self._loop.call_soon_threadsafe, self._room.release)))
            missing -= message.parts
            self._wake()
        if missing > 0:
            raise _BadTransfer("it ended early")
