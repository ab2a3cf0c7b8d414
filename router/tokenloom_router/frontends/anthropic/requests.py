"""Turns a body of /v1/messages into the pipeline's request."""

import re
from collections.abc import Sequence

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol import wire
from tokenloom.protocol.request import Message, Request, Tool, ToolCall
from tokenloom_router.frontends.anthropic import bodies
from tokenloom_router.frontends.http.conversation import Conversation
from tokenloom_router.frontends.http.json_body import Json, base64_bytes, data_url_bytes, json_text
from tokenloom_router.text.tools.checks import MODES

# Claude Code opens its system prompt with a line that changes on every request, after which no prefix would be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def request(body: bodies.Create) -> Request:
    messages, form = _messages(body), body.output_config.format or body.output_format
    last = messages[-1]
    return Request(
        **body.settings(),
        **_reasoning(body),
        messages=messages,
        continue_final_message=last.role == "assistant" and not last.tool_calls,
        default_max_tokens=body.max_tokens,  # clients ask for what Claude allows, so the context may lower it
        stop=body.stop_sequences,
        tools=_tools(body.tools),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        json_schema=json_text(form.schema) if form else None,
    )


def _reasoning(body: bodies.Create) -> Json:
    """As on Anthropic's servers, it is off unless asked for: programs take the first block to be the text."""
    thinking, variables = body.thinking, body.chat_template_kwargs
    if thinking is None or thinking.type == "disabled":
        return {"reasoning_effort": "none", "chat_template_kwargs": json_text(variables) if variables else None}
    return {
        "reasoning_effort": body.output_config.effort,
        "reasoning_budget": thinking.budget_tokens,
        "chat_template_kwargs": json_text({"enable_thinking": True} | variables),
    }


def _tools(offers: Sequence[bodies.Offer]) -> Sequence[Tool]:
    for index, offer in enumerate(offers):
        if offer.type not in (None, "custom"):
            raise InvalidArgumentError(
                f"tools.{index}.type is {quote(offer.type or '')}, which only Anthropic's servers know; "
                "describe the tool with an input_schema, or leave it out"
            )
    return wire.Lazy(
        offers,
        lambda offer: Tool(offer.name, offer.description or "", json_text(offer.input_schema), bool(offer.strict)),
    )


def _tool_choice(choice: bodies.ToolChoice) -> str:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if not choice.name or choice.name in MODES:
        raise InvalidArgumentError(f"tool_choice.name is {choice.name!r}, and no tool of that name can be chosen")
    return choice.name


def _messages(body: bodies.Create) -> list[Message]:
    talk, system = Conversation("messages"), _blocks(body.system)
    talk.check_size(len(system) + len(body.messages))
    turns = [(turn.role, _blocks(turn.content)) for turn in body.messages]
    blocks = [block for _, content in turns for block in content]
    talk.check_size(len(blocks) + sum(len(each.content) for each in blocks if isinstance(each.content, list)))
    for number, block in enumerate(system):
        _add(talk, "system", block, f"system.{number}")
    for index, (role, content) in enumerate(turns):
        # A template wants the results right after their calls.
        for number, block in sorted(enumerate(content), key=lambda each: each[1].type != "tool_result"):
            _add(talk, role, block, f"messages.{index}.content.{number}")
    return talk.messages()


def _blocks(content: str | list[bodies.Block]) -> list[bodies.Block]:
    return [bodies.Block("text", content)] if isinstance(content, str) else content


def _add(talk: Conversation, role: str, block: bodies.Block, field: str) -> None:
    match role, block.type:
        case "assistant", "thinking":
            talk.turn(role).reasoning.append(block.thinking or "")
        case "assistant", "redacted_thinking":
            pass
        case "assistant", "tool_use":
            talk.turn(role).calls.append(ToolCall(block.id or "", block.name or "", json_text(block.input or {})))
        case "user", "tool_result":
            result = talk.result(block.tool_use_id or "")
            result.parts += ["Error:"] if block.is_error else []
            if isinstance(block.content, str):
                result.parts.append(block.content)
            else:
                result.parts += (_part(each, f"{field}.content.{at}") for at, each in enumerate(block.content or ()))
        case _:
            part = _part(block, field)
            if role == "system" and isinstance(part, str):
                part = _BILLING_LINE.sub("", part)
            if part or role == "user":
                talk.turn(role).parts.append(part)


def _part(block: bodies.Content, field: str) -> str | bytes:
    match block:
        case bodies.Content(type="text", text=str(text)):
            return text
        case bodies.Content(type="image", source=bodies.Source(type="base64", data=str(data))):
            return base64_bytes(data, f"{field}.source.data")
        case bodies.Content(type="image", source=bodies.Source(type="url", url=str(url))):
            return data_url_bytes(url, f"{field}.source.url")
        case bodies.Content(type="document", source=bodies.Source(type="text", data=str(text))):
            return f"{block.title}\n\n{text}" if block.title else text
        case bodies.Content(type="tool_reference", tool_name=str(name)):  # every tool is in the prompt already
            return name
    raise InvalidArgumentError(
        f"{field} has the type {quote(block.type)}, and cannot be read there; this server takes text, "
        "images in base64, documents of plain text, a user's tool_result, and an assistant's thinking and tool_use"
    )
