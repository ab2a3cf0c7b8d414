"""One ModelStreamInfer call: a task for each of its requests, and one writer for them all."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from tokenloom.errors import UnauthenticatedError
from tokenloom.kserve.v2 import kserve_pb2 as pb
from tokenloom.protocol.transport import status_details
from tokenloom_router.frontends.grpc.calls import caller_of, for_client, write
from tokenloom_router.frontends.kserve.inference import infer, reply_to
from tokenloom_router.pipeline.pipeline import Pipeline

# With this many in progress the stream is not read, so a client that sends a whole data set waits, and is not refused.
MAX_OPEN_REQUESTS = 512
_MAX_OPEN_BYTES = 32 << 20

_Outgoing = tuple[pb.ModelStreamInferResponse, asyncio.Future[None]]


class RequestStream:
    def __init__(self, pipeline: Pipeline, context: Any) -> None:
        self._pipeline = pipeline
        self._context = context
        self._errors_end_it = dict(context.invocation_metadata()).get("triton_grpc_error", "").lower() == "true"
        # An exception or None ends the call. A request waits for each of its writes, which bounds the queue.
        self._outbox: asyncio.Queue[_Outgoing | Exception | None] = asyncio.Queue()
        self._open: dict[asyncio.Task[None], int] = {}  # with the size of each request
        self._open_bytes = 0
        self._ended = asyncio.Event()  # one of them has

    async def serve(self, requests: AsyncIterator[pb.ModelInferRequest]) -> None:
        """Only this task writes, so a request that times out never interrupts a write."""
        reader = asyncio.create_task(self._read(requests))
        try:
            while item := await self._outbox.get():
                if isinstance(item, Exception):
                    raise item
                response, sent = item
                await write(self._context, response)
                if not sent.done():
                    sent.set_result(None)
        finally:
            for task in (reader, *self._open):
                task.cancel()

    async def _read(self, requests: AsyncIterator[pb.ModelInferRequest]) -> None:
        try:
            async for request in requests:
                task = asyncio.create_task(self._answer(request))
                self._open[task] = size = request.ByteSize()
                self._open_bytes += size
                task.add_done_callback(self._forget)
                while len(self._open) >= MAX_OPEN_REQUESTS or self._open_bytes >= _MAX_OPEN_BYTES:
                    await self._one_ended()
            while self._open:  # the client has no more to ask, and still wants its answers
                await self._one_ended()
            self._outbox.put_nowait(None)
        except Exception as error:
            self._outbox.put_nowait(error)

    async def _one_ended(self) -> None:
        self._ended.clear()
        await self._ended.wait()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._open_bytes -= self._open.pop(task)
        self._ended.set()

    async def _answer(self, request: pb.ModelInferRequest) -> None:
        try:
            return await infer(self._pipeline, request, caller_of(self._context), self._send, can_stream=True)
        except Exception as raised:
            error = for_client(raised)
        # A key belongs to the call, so every later request would fail too.
        if self._errors_end_it or isinstance(error, UnauthenticatedError):
            return self._outbox.put_nowait(error)
        return await self._send(reply_to(request, final=True), status_details(error))

    async def _send(self, response: pb.ModelInferResponse, error: str = "") -> None:
        sent = asyncio.get_running_loop().create_future()
        self._outbox.put_nowait((pb.ModelStreamInferResponse(error_message=error, infer_response=response), sent))
        await sent
