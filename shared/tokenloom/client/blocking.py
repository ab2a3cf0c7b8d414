"""The client whose calls block."""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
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


class Client:
    """Safe to share between threads. `timeout` is a deadline for the whole call, in seconds.

    If its router is lost, an answer goes on at any router that the address leads to within `resume_timeout` seconds.
    """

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
            grpc.secure_channel(address, tls.credentials(), options) if tls else grpc.insecure_channel(address, options)
        )
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> pb.GenerateResponse:
        answer = Resumption(generate_request(prompt, options), timeout, self._resume_timeout)
        return self._call(self._stub.Generate, answer.request, answer)

    def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Yields deltas. Closing or dropping the generator cancels the request."""
        answer = Resumption(generate_request(prompt, options), timeout, self._resume_timeout)
        on_main_thread = threading.current_thread() is threading.main_thread()
        with typed_errors():
            while not answer.is_complete:
                call = self._stub.StreamGenerate(answer.request, timeout=answer.timeout, metadata=self._metadata)
                try:
                    for response in _read_aside(call) if on_main_thread else call:
                        yield answer.record(response)
                    return
                except grpc.RpcError as error:
                    time.sleep(answer.pause_after(error))
                finally:
                    call.cancel()

    def embed(
        self, texts: str | Iterable[str], *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> pb.EmbedResponse:
        request = pb.EmbedRequest(**with_texts("texts", texts, options))
        return self._call(self._stub.Embed, request, Retries(timeout, self._resume_timeout))

    def rerank(
        self, query: str, documents: Iterable[str], *, timeout: float | None = None, **options: Unpack[RerankOptions]
    ) -> pb.RerankResponse:
        request = pb.RerankRequest(query=query, **with_texts("documents", documents, options))
        return self._call(self._stub.Rerank, request, Retries(timeout, self._resume_timeout))

    def tokenize(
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
            return list(self._stub.Tokenize(request, timeout=timeout, metadata=self._metadata).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, model: str = "", adapter: str = "", timeout: float | None = None
    ) -> str:
        with typed_errors():
            request = pb.DetokenizeRequest(model=model, adapter=adapter, token_ids=token_ids)
            return self._stub.Detokenize(request, timeout=timeout, metadata=self._metadata).text

    def list_models(self, *, timeout: float | None = None) -> list[pb.Model]:
        with typed_errors():
            return list(self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout, metadata=self._metadata).models)

    def _call(self, method: Callable[..., T], request: object, retries: Retries) -> T:
        with typed_errors():
            while True:
                try:
                    return method(request, timeout=retries.timeout, metadata=self._metadata)
                except grpc.RpcError as error:
                    time.sleep(retries.pause_after(error))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read_aside(call: Iterator[pb.GenerateResponse]) -> Iterator[pb.GenerateResponse]:
    """Reads each message on another thread, where Ctrl-C is not raised.

    Raised inside gRPC's iterator, it can leave a lock held, and every later stream on the channel then hangs.
    """
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
    results: queue.SimpleQueue[pb.GenerateResponse | Exception | None] = queue.SimpleQueue()

    def read() -> None:
        try:
            while wanted.get():
                results.put(next(call, None))
        except Exception as error:
            results.put(error)

    try:
        threading.Thread(target=read, daemon=True).start()
        while True:
            wanted.put(True)
            if isinstance(result := results.get(), Exception):
                raise result
            if result is None:
                return
            yield result
    finally:
        wanted.put(False)
