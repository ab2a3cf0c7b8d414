"""The JSON that clients send, checked for its types. A null is a field that was left out."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenloom.protocol import dialects
from tokenloom_router.frontends.http import json_body
from tokenloom_router.frontends.http.json_body import Body, Int32, Settings

# Fields that would change the answer, each with the values that change nothing. A route that has one takes it.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dialects.UNSUPPORTED,
    **dict.fromkeys(("audio", "reasoning", "thinking", "think"), ()),
    **dict.fromkeys(("tools", "messages", "images", "image_data"), ([],)),
    **dict.fromkeys(("prompt", "suffix", "system", "system_prompt", "instructions", "template", "format"), ("",)),
    **dict.fromkeys(("options", "parameters"), ({},)),
    "modalities": (["text"],),
    "raw": (False,),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
}

Schema = dict[str, Any]


class ImageUrl(Struct):
    url: str


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class CustomCalled(Struct):
    name: str
    input: str


class Call(Struct):
    function: Called | None = None
    custom: CustomCalled | None = None
    id: str | None = None


class Turn(Struct):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None  # vLLM's name
    reasoning_content: str | None = None  # DeepSeek's
    function_call: None = None
    audio: None = None
    prefix: Literal[False] | None = None  # this and the next ask to continue the message
    partial: Literal[False] | None = None
    images: Annotated[list[Any], Meta(max_length=0)] | None = None  # they are parts of the content here


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    input_schema: None = None  # Anthropic's name for the parameters


class Grammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(Struct):
    grammar: Grammar | None = None


class Custom(Struct):
    """A tool that takes one text."""

    name: str
    description: str | None = None
    format: CustomFormat | None = None


class Offer(Struct):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    parameters: None = None  # these two belong in `function`
    strict: Literal[False] | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Offer], Meta(min_length=1)]


class ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # llama.cpp's place for it


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's."""

    json: Schema | str | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Addressed(Struct, kw_only=True):
    model: str = ""
    adapter: str = ""


class Generating(Settings, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    stop: str | list[str] = []
    n: Int32 = 1
    truncate_prompt_tokens: Int32 | None = None
    prompt_logprobs: Int32 | None = None
    best_of: Int32 | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = msgspec.field(default_factory=StructuredOutputs)
    json_schema: Schema | str | None = None
    regex: str | None = None
    grammar: str | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: list[str] | None = None

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens


class Completion(Generating, kw_only=True):
    prompt: str | list[Int32 | str | list[Int32]]
    echo: bool = False
    logprobs: Int32 | None = None
    add_special_tokens: bool = True


class Chat(Generating, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Int32 | None = None
    tools: list[Offer] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool = True
    echo: bool = False
    add_special_tokens: bool = False
    reasoning_budget: Int32 | None = None
    thinking_token_budget: Int32 | None = None  # vLLM's name for it
    reasoning_effort: str | None = None
    chat_template_kwargs: Schema | None = None
    documents: list[Schema] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Tokenize(Addressed, kw_only=True):
    prompt: str | None = None
    messages: list[Turn] = []
    tools: list[Offer] = []
    add_special_tokens: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Schema | None = None
    documents: list[Schema] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Detokenize(Addressed, kw_only=True):
    tokens: list[Int32]
    skip_special_tokens: bool = False


def parse(data: bytes, kind: type[Body]) -> tuple[Body, Mapping[str, str]]:
    return json_body.parse(data, kind, _UNSUPPORTED)
