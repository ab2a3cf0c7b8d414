"""The JSON of a request to /v1/messages, checked for its types."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenloom_router.frontends.http.json_body import CHAT_ONLY, Int32, Json, Settings

# Mostly OpenAI's names for what has another name here.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **CHAT_ONLY,
    **dict.fromkeys(("prompt", "instructions", "reasoning"), ()),
    **dict.fromkeys(("mcp_servers", "stop"), ([],)),
    "parallel_tool_calls": (True,),
}


class Source(Struct):
    type: str
    data: str | None = None
    url: str | None = None


class Content(Struct):
    """The fields of every block that a tool's result can hold."""

    type: str
    text: str | None = None
    source: Source | str | None = None
    title: str | None = None
    tool_name: str | None = None


class Block(Content):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[Content] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]
    tool_calls: None = None  # OpenAI's; calls are blocks here


class Offer(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    parameters: None = None  # OpenAI's name for the schema


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Int32 | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None


class Create(Settings, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Block] = []
    stream: bool = False
    max_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    stop_sequences: list[str] = []
    tools: list[Offer] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: Format | None = None  # the beta's name for output_config.format
    chat_template_kwargs: dict[str, Any] = {}
