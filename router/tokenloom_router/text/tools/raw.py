"""A raw tool takes one text. Models know only functions, so they see one whose single argument is that text."""

import json
from dataclasses import replace

from tokenloom.protocol.request import Message, Tool, ToolCall

INPUT = "input"


def as_function(tool: Tool, pattern: str = "") -> Tool:
    """`pattern` is a regular expression for the whole text."""
    if not tool.raw:
        return tool
    text = {"type": "string", **({"pattern": f"^(?:{pattern})$"} if pattern else {})}
    schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    kind, rules = ("grammar", tool.grammar) if tool.grammar else ("regular expression", tool.regex)
    note = f"\n\nIts {INPUT} must follow this {kind}:\n{rules}" if rules else ""
    return Tool(tool.name, tool.description + note, json.dumps(schema))


def as_json(call: ToolCall) -> ToolCall:
    return replace(call, arguments=json.dumps({INPUT: call.arguments}), raw=False) if call.raw else call


def with_json_calls(message: Message) -> Message:
    if not any(call.raw for call in message.tool_calls):
        return message
    return replace(message, tool_calls=[*map(as_json, message.tool_calls)])


def text_in(arguments: str) -> str:
    """Of a call that may have been cut off. Arguments of any other shape are given as they are."""
    for ending in ("", "}", '"}', '\\"}'):
        try:
            return str(json.loads(arguments + ending)[INPUT]).encode(errors="replace").decode()
        except (ValueError, LookupError, TypeError, RecursionError):
            continue
    return arguments
