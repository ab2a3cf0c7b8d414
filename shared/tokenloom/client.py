"""A typed client for a router, in a blocking and an asyncio form.

Results are the protobuf messages of `tokenloom.v1`. Failures are the errors of `tokenloom.errors`.
"""

import asyncio
import contextlib
import json
import queue
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NotRequired, Self, TypedDict, TypeVar, Unpack

import grpc

from tokenloom.errors import InvalidArgumentError, ResourceExhaustedError, RouterShutDownError, TokenloomError, refusal
from tokenloom.protocol.transport import CHANNEL_OPTIONS, CODE_KEY, PARAM_KEY, RETRY_HINT_KEY, GrpcOptions
from tokenloom.resumption import Resumption, Retries
from tokenloom.tls import ClientTls
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1.inference_pb2_grpc import InferenceStub

T = TypeVar("T")

DEFAULT_ADDRESS = "localhost:50051"
# A router that is frozen or cut off closes no connection. These pings find it, and are sent only during a call.
_KEEPALIVE: GrpcOptions = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Message(TypedDict):
    role: str
    content: str | Sequence[str | bytes]  # a text, or texts and images in their order
    images: NotRequired[Sequence[bytes]]  # PNG, JPEG or WebP files, which go before the content
    tool_calls: NotRequired[Iterable[pb.ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    reasoning: NotRequired[str]


class Tool(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Mapping[str, Any] | str]  # a JSON Schema
    strict: NotRequired[bool]
    raw: NotRequired[bool]  # it takes one text, which one of the next two may constrain
    grammar: NotRequired[str]
    regex: NotRequired[str]


class PromptOptions(TypedDict, total=False):
    """What shapes the prompt of a chat, beside its messages."""

    tools: Sequence[Tool | pb.Tool] | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    documents: Sequence[Mapping[str, Any] | str] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class GenerateOptions(PromptOptions, total=False):
    """The fields of `GenerateRequest`. None leaves a field unset."""

    model: str | None
    adapter: str | None
    prompt_token_ids: Sequence[int] | None
    messages: Sequence[Message | pb.Message] | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    n: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: str | Sequence[str] | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    allowed_tools: Sequence[str] | None
    reasoning_budget: int | None
    priority: int | None
    cache_salt: str | None
    request_id: str | None
    resume: pb.Resume | None


class _RetrievalOptions(TypedDict, total=False):
    model: str | None
    prompt_name: str | None
    prompt: str | None
    truncate: bool | None
    priority: int | None
    request_id: str | None


class EmbedOptions(_RetrievalOptions, total=False):
    """The fields of `EmbedRequest`."""

    dimensions: int | None


class RerankOptions(_RetrievalOptions, total=False):
    """The fields of `RerankRequest`."""

    top_n: int | None
    max_tokens_per_doc: int | None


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
        self._metadata, options = _metadata(api_key), _channel_options(address, tls)
        self._channel = (
            grpc.secure_channel(address, tls.credentials(), options) if tls else grpc.insecure_channel(address, options)
        )
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> pb.GenerateResponse:
        answer = Resumption(_generate_request(prompt, options), timeout, self._resume_timeout)
        return self._call(self._stub.Generate, answer.request, answer)

    def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Yields deltas. Closing or dropping the generator cancels the request."""
        answer = Resumption(_generate_request(prompt, options), timeout, self._resume_timeout)
        on_main_thread = threading.current_thread() is threading.main_thread()
        with _typed_errors():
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
        request = pb.EmbedRequest(**_with_texts("texts", texts, options))
        return self._call(self._stub.Embed, request, Retries(timeout, self._resume_timeout))

    def rerank(
        self, query: str, documents: Iterable[str], *, timeout: float | None = None, **options: Unpack[RerankOptions]
    ) -> pb.RerankResponse:
        request = pb.RerankRequest(query=query, **_with_texts("documents", documents, options))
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
        with _typed_errors():
            request = _tokenize_request(prompt, model, adapter, options)
            return list(self._stub.Tokenize(request, timeout=timeout, metadata=self._metadata).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, model: str = "", adapter: str = "", timeout: float | None = None
    ) -> str:
        with _typed_errors():
            request = pb.DetokenizeRequest(model=model, adapter=adapter, token_ids=token_ids)
            return self._stub.Detokenize(request, timeout=timeout, metadata=self._metadata).text

    def list_models(self, *, timeout: float | None = None) -> list[pb.Model]:
        with _typed_errors():
            return list(self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout, metadata=self._metadata).models)

    def _call(self, method: Callable[..., T], request: object, retries: Retries) -> T:
        with _typed_errors():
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
        self._metadata, options = _metadata(api_key), _channel_options(address, tls)
        self._channel = (
            grpc.aio.secure_channel(address, tls.credentials(), options)
            if tls
            else grpc.aio.insecure_channel(address, options)
        )
        self._stub = InferenceStub(self._channel)

    async def generate(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> pb.GenerateResponse:
        answer = Resumption(_generate_request(prompt, options), timeout, self._resume_timeout)
        return await self._call(self._stub.Generate, answer.request, answer)

    async def stream(
        self, prompt: str | None = None, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Yields deltas. Closing the generator, or cancelling its task, cancels the request."""
        answer = Resumption(_generate_request(prompt, options), timeout, self._resume_timeout)
        with _typed_errors():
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
        request = pb.EmbedRequest(**_with_texts("texts", texts, options))
        return await self._call(self._stub.Embed, request, Retries(timeout, self._resume_timeout))

    async def rerank(
        self, query: str, documents: Iterable[str], *, timeout: float | None = None, **options: Unpack[RerankOptions]
    ) -> pb.RerankResponse:
        request = pb.RerankRequest(query=query, **_with_texts("documents", documents, options))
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
        with _typed_errors():
            request = _tokenize_request(prompt, model, adapter, options)
            return list((await self._stub.Tokenize(request, timeout=timeout, metadata=self._metadata)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, model: str = "", adapter: str = "", timeout: float | None = None
    ) -> str:
        with _typed_errors():
            request = pb.DetokenizeRequest(model=model, adapter=adapter, token_ids=token_ids)
            return (await self._stub.Detokenize(request, timeout=timeout, metadata=self._metadata)).text

    async def list_models(self, *, timeout: float | None = None) -> list[pb.Model]:
        with _typed_errors():
            return list(
                (await self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout, metadata=self._metadata)).models
            )

    async def _call(self, method: Callable[..., Awaitable[T]], request: object, retries: Retries) -> T:
        with _typed_errors():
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


def join_tool_calls(responses: Iterable[pb.GenerateResponse], choice: int = 0) -> list[pb.ToolCall]:
    """The whole calls of one choice, from the pieces in a stream."""
    calls: dict[int, list[pb.ToolCall]] = {}
    own = (each for response in responses for each in response.choices if each.index == choice)
    for piece in (piece for each in own for piece in each.tool_calls):
        calls.setdefault(piece.index, []).append(piece)
    # Joined once, since a message keeps the memory of every value that a field has had.
    return [
        pb.ToolCall(
            id=first.id,
            name=first.name,
            raw=first.raw,
            index=index,
            arguments="".join(p.arguments for p in (first, *rest)),
        )
        for index, (first, *rest) in calls.items()
    ]


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidArgumentError("the API key has characters other than printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


def _channel_options(address: str, tls: ClientTls | None) -> GrpcOptions:
    """gRPC would send even a call to this machine through $https_proxy."""
    local = address.removeprefix("dns:///").startswith(("localhost:", "127.", "[::1]:"))
    return [*CHANNEL_OPTIONS, *_KEEPALIVE, ("grpc.enable_http_proxy", int(not local)), *(tls.options if tls else ())]


def _generate_request(prompt: str | None, options: GenerateOptions) -> pb.GenerateRequest:
    fields: dict[str, Any] = {"prompt": prompt, **options}
    for name in ("stop", "bad_words"):
        if isinstance(fields.get(name), str):  # protobuf would take each of its characters as an entry
            fields[name] = [fields[name]]
    fields["json_schema"] = _json(fields.get("json_schema"))
    return pb.GenerateRequest(**_with_chat_encoded(fields))


def _with_texts(field: str, texts: str | Iterable[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Protobuf would take each character of a lone text as an entry."""
    return {field: [texts] if isinstance(texts, str) else list(texts), **options}


def _with_chat_encoded(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {
        "messages": [*map(_message, fields.get("messages") or ())],
        "tools": _tools(fields.get("tools") or ()),
        "chat_template_kwargs": _json(fields.get("chat_template_kwargs")),
        "documents": [*map(_json, fields.get("documents") or ())],
    }


def _message(message: Message | pb.Message) -> pb.Message:
    if isinstance(message, pb.Message):
        return message
    fields: dict[str, Any] = {**message}
    if isinstance(fields.get("content"), list | tuple):
        parts = (*(fields.pop("images", None) or ()), *fields.pop("content"))
        fields["parts"] = [{"text" if isinstance(part, str) else "image": part} for part in parts]
    return pb.Message(**fields)


def _json(schema: Mapping[str, Any] | str | None) -> str | None:
    return json.dumps(dict(schema), ensure_ascii=False) if isinstance(schema, Mapping) else schema


def _tools(tools: Sequence[Any]) -> list[pb.Tool]:
    return [
        tool if isinstance(tool, pb.Tool) else pb.Tool(**{**tool, "parameters": _json(tool.get("parameters"))})
        for tool in tools
    ]


def _tokenize_request(
    prompt: str | Sequence[Message], model: str, adapter: str, options: PromptOptions
) -> pb.TokenizeRequest:
    fields: dict[str, Any] = {"prompt" if isinstance(prompt, str) else "messages": prompt, **options}
    return pb.TokenizeRequest(model=model, adapter=adapter, **_with_chat_encoded(fields))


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


@contextlib.contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        call: Any = error  # both forms of the library raise an object that describes the call
        status, details = call.code().name, call.details() or ""
        trailers = {key: value for key, value in call.trailing_metadata() or ()}  # noqa: C416 (asyncio's is no mapping)
        param = trailers.get(PARAM_KEY)
        if status == InvalidArgumentError.status:
            raise refusal(details, param, trailers.get(CODE_KEY, "")) from error
        if trailers.get(CODE_KEY) == RouterShutDownError.code:
            raise RouterShutDownError(details) from error
        if status == ResourceExhaustedError.status:
            # In gRPC a negative or unreadable hint, which a proxy may set, means "do not retry".
            hint = trailers.get(RETRY_HINT_KEY, "")
            raise ResourceExhaustedError(details, int(hint) / 1000 if hint.isdecimal() else None) from error
        kind = next((kind for kind in TokenloomError.__subclasses__() if kind.status == status != "UNKNOWN"), None)
        raise (kind(details, param=param) if kind else TokenloomError(f"{status}: {details}")) from error
