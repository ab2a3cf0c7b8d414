"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from typing import Self, TypeVar, Unpack

import grpc

from tokenloom.client.channel import DEFAULT_ADDRESS, call_metadata, channel_options, typed_errors
from tokenloom.client.options import EmbedOptions, GenerateOptions, Message, PromptOptions, RerankOptions
from tokenloom.client.requests import generate_request, tokenize_request, with_texts
from tokenloom.client.resumption import Resumption, Retries
from tokenloom.tls import ClientTls
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1.inference_pb2_grpc import InferenceStub

T = TypeVar("T")


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that uses it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: ClientTls | None = None,
        resume_timeout: float = 10,
    ) -> None:
        self._resume_timeout = resume_timeout
        self._metadata, options = call_metadata(api_key), channel_options(address, tls)
        self._channel = (
            grpc.aio.secure_channel(address, tls.credentials(), options)
            if tls
            else grpc.aio.insecure_channel(address, options)
        )
        self._stub = InferenceStub(self._channel)

    async def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> pb.GenerateResponse:
        answer = Resumption(generate_request(prompt, options), timeout, self._resume_timeout)
        return await self._call(self._stub.Generate, answer.request, answer)

    async def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Yields deltas. Closing the generator, or cancelling its task, cancels the request."""
        answer = Resumption(generate_request(prompt, options), timeout, self._resume_timeout)
        with typed_errors():
            while not answer.is_complete:
                call = self._stub.StreamGenerate(answer.request, timeout=answer.timeout, metadata=self._metadata)
                try:
                    async for response in call:
                        yield answer.record(response)
                    return
                except grpc.RpcError as error:
                    await asyncio.sleep(answer.pause_after(error))
                finally:
                    call.cancel()

    async def embed(
        self, texts: str | Iterable[str], *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> pb.EmbedResponse:
        request = pb.EmbedRequest(**with_texts("texts", texts, options))
        return await self._call(self._stub.Embed, request, Retries(timeout, self._resume_timeout))

    async def rerank(
        self, query: str, documents: Iterable[str], *, timeout: float | None = None, **options: Unpack[RerankOptions]
    ) -> pb.RerankResponse:
        request = pb.RerankRequest(query=query, **with_texts("documents", documents, options))
        return await self._call(self._stub.Rerank, request, Retries(timeout, self._resume_timeout))

    async def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        model: str = "",
        adapter: str = "",
        timeout: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> list[int]:
        with typed_errors():
            request = tokenize_request(prompt, model, adapter, options)
            return list((await self._stub.Tokenize(request, timeout=timeout, metadata=self._metadata)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, model: str = "", adapter: str = "", timeout: float | None = None
    ) -> str:
        with typed_errors():
            request = pb.DetokenizeRequest(model=model, adapter=adapter, token_ids=token_ids)
            return (await self._stub.Detokenize(request, timeout=timeout, metadata=self._metadata)).text

    async def list_models(self, *, timeout: float | None = None) -> list[pb.Model]:
        with typed_errors():
            return list(
                (await self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout, metadata=self._metadata)).models
            )

    async def _call(self, method: Callable[..., Awaitable[T]], request: object, retries: Retries) -> T:
        with typed_errors():
            while True:
                try:
                    return await method(request, timeout=retries.timeout, metadata=self._metadata)
                except grpc.RpcError as error:
                    await asyncio.sleep(retries.pause_after(error))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
