"""The keyword arguments of the clients' calls."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from tokenloom.v1 import inference_pb2 as pb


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
