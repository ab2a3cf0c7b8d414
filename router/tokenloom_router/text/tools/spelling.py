"""Writes an earlier call as its model would have, and reads arguments that are Python."""

import ast
import json
import warnings
from collections.abc import Sequence
from typing import Any

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import ToolCall
from tokenloom_router.text.tools.checks import read_object
from tokenloom_router.text.tools.forms import CLOSE_TAG, OPEN_TAG, PYTHON_CLOSE, PYTHON_OPEN, CallForm, Syntax
from tokenloom_router.text.tools.layouts import GEMMA_QUOTE, Layout, Notation

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def arguments_of(call: ToolCall) -> dict[str, Any] | str:
    """Faulty ones stay text. A model may have written them, and is about to be told what was wrong."""
    try:
        return read_object(call.arguments.strip() or "{}", "arguments")
    except InvalidArgumentError:
        return call.arguments


def spell_calls(calls: Sequence[ToolCall], form: CallForm) -> str:
    """In the model's own form if that is a layout or a list, and otherwise in tags."""
    if layout := form.layout:
        bodies = [_laid_out(call, number, layout) for number, call in enumerate(calls)]
        between = layout.between + ("" if layout.closing else layout.opening)
        return layout.opening + between.join(bodies) + layout.closing
    bodies = [_json({"name": call.name, "arguments": arguments_of(call)}) for call in calls]
    if form.syntax is Syntax.LISTED:
        return f"{form.opening}[{', '.join(bodies)}]"
    return "\n".join(f"{OPEN_TAG}\n{body}\n{CLOSE_TAG}" for body in bodies)


def _laid_out(call: ToolCall, number: int, layout: Layout) -> str:
    arguments = arguments_of(call)
    named = arguments if isinstance(arguments, dict) else {"arguments": arguments}
    if pairs := layout.pairs:
        inside = ""
        for key, value in named.items():
            text = (
                pairs.before_text + value
                if isinstance(value, str)
                else (pairs.before_json or pairs.before_text) + _json(value)
            )
            inside += pairs.before_key + key + text + pairs.after_value
    elif layout.notation is Notation.PYTHON:
        inside = ", ".join(f"{key}={_json(value) if isinstance(value, str) else value}" for key, value in named.items())
    else:
        inside = gemma_value(named) if layout.notation is Notation.GEMMA else _json(arguments)
    name = f"{call.name}:{number}" if layout.numbered else call.name
    return layout.before_name + name + layout.after_name + inside + layout.end


def gemma_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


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


def literal_value(text: str) -> Any:
    """In JSON or Python. Nothing is run: it raises ValueError unless the text is a literal."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(_Constants().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, MemoryError) as error:
        raise ValueError(error) from None


class _Constants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
