"""Writes an earlier call as its model would have, and reads the one form of arguments that is not JSON."""

import ast
import json
import warnings
from typing import Any

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import ToolCall
from tokenloom_router.text.tools.checks import read_object
from tokenloom_router.text.tools.forms import CLOSE_TAG, OPEN_TAG, PYTHON_CLOSE, PYTHON_OPEN

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def arguments_of(call: ToolCall) -> dict[str, Any] | str:
    """Faulty ones stay text. A model may have written them, and is about to be told what was wrong."""
    try:
        return read_object(call.arguments.strip() or "{}", "arguments")
    except InvalidArgumentError:
        return call.arguments


def tagged_call(call: ToolCall) -> str:
    body = json.dumps({"name": call.name, "arguments": arguments_of(call)}, ensure_ascii=False)
    return f"{OPEN_TAG}\n{body}\n{CLOSE_TAG}"


def python_call(call: ToolCall) -> str:
    arguments = arguments_of(call)
    if isinstance(arguments, dict):
        pairs = arguments.items()
        arguments = ", ".join(
            f"{key}={value!r}" if key.isidentifier() else f"**{ {key: value}!r}" for key, value in pairs
        )
    return PYTHON_OPEN + arguments + PYTHON_CLOSE


def python_arguments(inside: str) -> str | None:
    """As JSON, from what stands between a call's brackets. Nothing is run: None unless all are literals."""
    try:
        if inside.startswith("**") and isinstance(arguments_of(ToolCall("", "", inside[2:])), dict):
            return inside[2:].strip() or None
        with warnings.catch_warnings(action="ignore"):
            call = _Constants().visit(ast.parse(f"f({inside})", mode="eval").body)
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            return None
        arguments: dict[str, Any] = {}
        for keyword in call.keywords:
            value = ast.literal_eval(keyword.value)
            arguments |= {keyword.arg: value} if keyword.arg else value
        return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


class _Constants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
