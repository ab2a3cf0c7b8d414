"""The JSON of a request to /v1/responses, checked for its types."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenloom_router.frontends.http.json_body import CHAT_ONLY, Int32, Json, Settings

# Mostly chat's names for what has another name here.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **CHAT_ONLY,
    **dict.fromkeys(("messages", "system", "max_tokens", "thinking"), ()),
}


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


class TextFormat(Struct, omit_defaults=True):
    """Of a custom tool's input."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Member(Struct, omit_defaults=True):
    """A tool that a namespace can hold."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: TextFormat | None = None
    function: None = None  # chat's wrapper


class Offer(Member, omit_defaults=True):
    tools: list[Member] | None = None


class Item(Struct):
    """The fields of every type of item."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[Part] | None = None
    tool_calls: None = None  # chat's; calls are items here


class Named(Struct, omit_defaults=True):
    type: Literal["function", "custom"]
    name: Annotated[str, Meta(min_length=1)]
    namespace: str | None = None


class ToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[Named] | None = None


class Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class Text(Struct):
    format: Format | None = None


class Reasoning(Struct):
    effort: str | None = None


class Create(Settings, kw_only=True):
    input: str | list[Item] = []
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    stop: str | list[str] = []
    tools: list[Offer] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = msgspec.field(default_factory=Text)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    reasoning_budget: Int32 | None = None
    chat_template_kwargs: Json | None = None
    include: list[str] = []
    metadata: dict[str, str] = {}
    # These need a server that stores things.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
