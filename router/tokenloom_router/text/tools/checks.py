"""Checks a request's tools and earlier calls, and reads the JSON in them."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenloom.errors import InvalidArgumentError, quote, some_of
from tokenloom.protocol.request import Message, Request, Tool

MODES = ("auto", "none", "required")
NAME_CHARACTER = re.compile(r"[\w.:/-]")
MAX_NAME_CHARACTERS = 128
_MAX_TOOLS = 512  # a coding agent with a few MCP servers offers hundreds
_MAX_TOOL_CHARACTERS = 1 << 20  # of all tools together
_MAX_CALLS = 4096  # in all messages together
_MAX_DEPTH = 64
_NAME = re.compile(f"{NAME_CHARACTER.pattern}{{1,{MAX_NAME_CHARACTERS}}}")


def check_offer(tools: Sequence[Tool], messages: Sequence[Message]) -> None:
    if tools and not messages:
        raise InvalidArgumentError("tools is set, which needs messages and not a prompt", param="tools")
    if len(tools) > _MAX_TOOLS:
        raise InvalidArgumentError(f"tools has {len(tools)} entries; at most {_MAX_TOOLS} are allowed", param="tools")
    if (
        size := sum(len(tool.description + tool.parameters + tool.grammar + tool.regex) for tool in tools)
    ) > _MAX_TOOL_CHARACTERS:
        raise InvalidArgumentError(
            f"tools has {size} characters; at most {_MAX_TOOL_CHARACTERS} are allowed", param="tools"
        )
    names: set[str] = set()
    for index, tool in enumerate(tools):
        _check_name(f"tools[{index}].name", tool.name)
        if tool.name in names:
            raise InvalidArgumentError(
                f"tools[{index}].name is {quote(tool.name)}, as is an earlier tool's", param=f"tools[{index}].name"
            )
        names.add(tool.name)
        given = [part for part in ("parameters", "grammar", "regex") if getattr(tool, part)]
        if given not in ([], *([["grammar"], ["regex"]] if tool.raw else [["parameters"]])):
            raise InvalidArgumentError(
                f"tools[{index}] has {' and '.join(given)}; a raw tool may have a grammar or a regex, "
                "and any other tool only parameters",
                param=f"tools[{index}].{given[-1]}",
            )


def is_forced(request: Request) -> bool:
    return request.tool_choice not in (None, "", "auto", "none")


def callable_tools(request: Request) -> dict[int, Tool]:
    """By their places among the request's tools."""
    named = is_forced(request) and request.tool_choice not in MODES
    names = {request.tool_choice} if named else set(request.allowed_tools)
    return {index: tool for index, tool in enumerate(request.tools) if not names or tool.name in names}


def check_choice(request: Request) -> None:
    offered = [tool.name for tool in request.tools]
    if len(request.allowed_tools) > _MAX_TOOLS:
        raise InvalidArgumentError(f"allowed_tools has more than {_MAX_TOOLS} names", param="allowed_tools")
    for name in request.allowed_tools:
        if name not in offered:
            raise InvalidArgumentError(f"allowed_tools has {quote(name)}, which is not in tools", param="allowed_tools")
    if not is_forced(request):
        return
    choice, names = request.tool_choice or "", request.allowed_tools[:] or offered
    if not names:
        raise InvalidArgumentError("tool_choice is set, and there are no tools", param="tool_choice")
    if choice not in (*MODES, *names):
        raise InvalidArgumentError(
            f"tool_choice is {quote(choice)}; it must be {', '.join(MODES)} or one of {some_of(names[:8], len(names))}",
            param="tool_choice",
        )


def check_history(messages: Sequence[Message]) -> None:
    if (count := sum(len(message.tool_calls) for message in messages)) > _MAX_CALLS:
        raise InvalidArgumentError(
            f"messages has {count} tool calls; at most {_MAX_CALLS} are allowed", param="messages"
        )
    for index, message in enumerate(messages):
        for part, role in (("tool_calls", "assistant"), ("reasoning", "assistant"), ("tool_call_id", "tool")):
            if getattr(message, part) and message.role != role:
                raise InvalidArgumentError(
                    f"messages[{index}].{part} is set, which needs the role {role}", param=f"messages[{index}].{part}"
                )
        for number, call in enumerate(message.tool_calls):
            _check_name(f"messages[{index}].tool_calls[{number}].name", call.name)


def parameters_of(tool: Tool) -> dict[str, Any]:
    field = f"the parameters of the tool {quote(tool.name)}"
    schema = (
        read_object(tool.parameters, "tools", field)
        if tool.parameters.strip()
        else {"type": "object", "properties": {}}
    )
    if schema.get("type", "object") != "object":
        raise InvalidArgumentError(f"{field} must be a schema of the type object", param="tools")
    return schema


def read_object(text: str, field: str, subject: str = "") -> dict[str, Any]:
    """`subject` is what a message calls the text, if not the field."""
    try:
        value = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"{subject or field} must be a JSON object: {error}", param=field) from None
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        inside = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return value
    raise InvalidArgumentError(f"{subject or field} must be nested at most {_MAX_DEPTH} deep", param=field)


def _check_name(field: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidArgumentError(
            f"{field} is {quote(name)}; it must be 1 to {MAX_NAME_CHARACTERS} letters, digits or any of _ - . : /",
            param=field,
        )
