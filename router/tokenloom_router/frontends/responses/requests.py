"""Turns a body of /v1/responses into the pipeline's request."""

from collections.abc import Iterator

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.request import Message, Request, ToolCall
from tokenloom_router.frontends.http.conversation import Conversation
from tokenloom_router.frontends.http.json_body import data_url_bytes, json_text
from tokenloom_router.frontends.responses import bodies
from tokenloom_router.frontends.responses.tools import HOSTED, Toolbox, choice_fields, flat_name

STATELESS = "this server stores no responses; send the whole conversation in input"


def request(body: bodies.Create, toolbox: Toolbox) -> Request:
    for field in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(body, field):
            raise InvalidArgumentError(f"{field} is set, but {STATELESS}, and leave {field} out", param=field)
    if "message.output_text.logprobs" in body.include:
        raise InvalidArgumentError("include asks for logprobs; /v1/chat/completions has them", param="include")
    return Request(
        **body.settings(),
        **choice_fields(body.tool_choice),
        messages=_messages(body),
        default_max_tokens=body.max_output_tokens,
        stop=([body.stop] if body.stop else []) if isinstance(body.stop, str) else body.stop,
        tools=toolbox.tools,
        parallel_tool_calls=body.parallel_tool_calls,
        json_schema=_schema(body.text.format),
        reasoning_effort=body.reasoning.effort,
        reasoning_budget=body.reasoning_budget,
        chat_template_kwargs=json_text(body.chat_template_kwargs) or None,
    )


def _schema(form: bodies.Format | None) -> str | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return '{"type":"object"}'
    if form.schema is None:
        raise InvalidArgumentError("text.format has no schema", param="text.format")
    form.name = form.name or "response"  # a response must have one
    return json_text(form.schema)


def _messages(body: bodies.Create) -> list[Message]:
    talk = Conversation("input")
    items = [bodies.Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    lists = (each for item in items for each in (item.content, item.summary, item.output) if isinstance(each, list))
    talk.check_size(len(items) + sum(map(len, lists)))
    if body.instructions:
        talk.turn("system").parts.append(body.instructions)
    for index, item in enumerate(items):
        _add(talk, item, f"input[{index}]")
    return talk.messages()


def _add(talk: Conversation, item: bodies.Item, field: str) -> None:
    match item.type:
        case "message" | None if item.role:
            role = "system" if item.role == "developer" else item.role
            talk.turn(role).parts += _parts(item.content, f"{field}.content")
        case "reasoning":
            parts = _parts(item.content or item.summary, f"{field}.content")
            if texts := [part for part in parts if isinstance(part, str)]:  # another server's may be encrypted
                talk.turn("assistant").reasoning += texts
        case "function_call" | "custom_tool_call":
            raw, name = item.type == "custom_tool_call", flat_name(item.namespace, item.name or "")
            arguments = json_text(item.input if raw else item.arguments)
            talk.turn("assistant").calls.append(ToolCall(item.call_id or "", name, arguments, raw=raw))
        case "function_call_output" | "custom_tool_call_output":
            talk.result(item.call_id or "").parts += _parts(item.output, f"{field}.output")
        case "message":
            raise InvalidArgumentError(f"{field} is a message with no role", param=f"{field}.role")
        case "item_reference" | None:
            raise InvalidArgumentError(f"{field} only refers to an item, but {STATELESS}", param=field)
        case other if not other.startswith(HOSTED):
            raise InvalidArgumentError(
                f"{field}.type is {quote(other)}; it must be message, reasoning, function_call, custom_tool_call, "
                "or the output of such a call",
                param=f"{field}.type",
            )


def _parts(content: str | list[bodies.Part] | None, field: str) -> Iterator[str | bytes]:
    if isinstance(content, str):
        yield content
        return
    for index, part in enumerate(content or ()):
        if part.type.endswith("text") and part.text is not None:
            yield part.text
        elif part.type == "refusal" and part.refusal is not None:
            yield part.refusal
        elif part.type == "input_image" and part.image_url is not None:
            yield data_url_bytes(part.image_url, f"{field}[{index}].image_url")
        else:
            raise InvalidArgumentError(
                f"{field}[{index}] has the type {quote(part.type)}; "
                "a part must be input_text or output_text with a text, or input_image with an image_url",
                param=f"{field}[{index}]",
            )
