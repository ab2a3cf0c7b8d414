"""The Lark grammar that holds an answer to calls of the offered tools, with arguments that fit their schemas."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Request, Tool
from tokenloom_router.text.grammars.constraint import Constraint, NamedSchema
from tokenloom_router.text.tools import forms
from tokenloom_router.text.tools.checks import MODES, is_forced, parameters_of, read_object
from tokenloom_router.text.tools.forms import CallForm, Syntax

_OPEN_ENDED = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"),
    *(
        "$ref",
        "allOf",
        "anyOf",
        "oneOf",
        "if",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
        "const",
        "enum",
    ),
}
_ANYTHING = r"(.|\n)*"
_ID = "/[A-Za-z0-9]{9}/"


def call_grammar(request: Request, form: CallForm) -> Constraint | None:
    """None if the model is free. That takes a choice of `auto`, no strict tool, and no schema for its text."""
    for field in ("regex", "grammar"):
        if getattr(request, field) is not None:
            raise InvalidArgumentError(f"{field} is set beside tools; only json_schema can go with them", param=field)
    forced, named = is_forced(request), is_forced(request) and request.tool_choice not in MODES
    tools = {index: tool for index, tool in enumerate(request.tools) if not named or tool.name == request.tool_choice}
    if not (forced or request.json_schema is not None or any(tool.strict for tool in tools.values())):
        return None
    schemas = [
        NamedSchema(f"arguments{index}", _schema(tool, forced or tool.strict), f"tools[{index}].parameters", tool.name)
        for index, tool in tools.items()
    ]
    rules = _call_rules(schemas, form, several=request.parallel_tool_calls and not named)
    opening = _marker(form.opening, form)
    calls = f"{opening} calls" if form.needs_opening else '" "? calls'
    spelled = re.sub(r"[\[\]|]", r"\\\g<0>", form.opening)
    no_opening = f"& ~/{_ANYTHING}{spelled}{_ANYTHING}/"  # the parser takes one that is spelled out, too
    if forced:
        start = [f"start: {calls}"]
    elif request.json_schema is not None:
        start = [f"start: answer | {calls}"]
        schemas.append(NamedSchema("answer", json.dumps(_answer_schema(request.json_schema, form))))
    elif form.syntax is Syntax.PYTHON:
        start = [f"start: {calls} | TEXT ({opening} {calls})?", rf"TEXT: / ?\n{_ANYTHING}/ {no_opening}"]
    elif form.syntax is Syntax.BARE:
        lead = f"{opening}? " if form.special else ""
        start = [f"start: {lead}{calls} | TEXT", rf"TEXT: /\s*[^\s{{]{_ANYTHING}/ {no_opening}"]
    elif form.opening in form.special:
        start = [f"start: TEXT ({calls})?", f"TEXT: /{_ANYTHING}/ {no_opening}"]
    else:
        start = ["start: TEXT | opened calls", f"opened[lazy]: TEXT {opening}", f"TEXT: /{_ANYTHING}/"]
    return Constraint("tools", "\n".join((*start, *rules)), tuple(schemas))


def _answer_schema(text: str, form: CallForm) -> dict[str, Any]:
    """Where no marker comes before a call, only its key `parameters` tells it from an answer."""
    schema = read_object(text, "json_schema")
    if form.syntax is not Syntax.BARE or not isinstance(known := schema.get("properties", {}), dict):
        return schema
    if "parameters" in known:
        raise InvalidArgumentError(
            "json_schema has the property parameters, so this model's calls would look like it", param="json_schema"
        )
    return schema | {"properties": known | {"parameters": False}}


def _call_rules(schemas: Sequence[NamedSchema], form: CallForm, several: bool) -> list[str]:
    """`calls` is all that follows the first opening."""
    opening, syntax = _marker(form.opening, form), form.syntax
    if syntax is Syntax.TAGGED:
        one = f'"\\n" call "}}\\n" {_marker(forms.CLOSE_TAG, form)}'
        first, more, last = one, f'"\\n" {opening} {one}', ""
    elif syntax is Syntax.LISTED:
        one = r'call (", \"id\": \"" ' + _ID + r' "\"")? "}"'
        first, more, last = f'" "? "[" {one}', f'", " {one}', '"]"'
    elif syntax is Syntax.NAMED:
        first, more, last = "call", f"{opening} call", ""
    else:  # these models are trained on one call at a time
        first, more, last = f"call {_literal('}' if syntax is Syntax.BARE else forms.PYTHON_CLOSE)}", "", ""
    heads = (f"{_head(each.tool, form)} {each.rule}" for each in schemas)
    return [
        f"calls: {first} {f'({more})*' if more and several else ''} {last}",
        f"call: {' | '.join(heads)}",
    ]


def _head(name: str, form: CallForm) -> str:
    """What comes before a call's arguments."""
    if form.syntax is Syntax.NAMED:
        labelled = f"({_marker(forms.CALL_ID, form)} {_ID})?" if forms.CALL_ID in form.special else ""
        return f"{_literal(name)} {labelled} {_marker(forms.ARGUMENTS, form)}"
    if form.syntax is Syntax.PYTHON:
        return _literal(f"{name}\n{forms.PYTHON_OPEN}**")  # a schema can hold JSON, and not keyword arguments
    # In JSON's own lexemes. The lexer never goes back, and an answer under a schema may begin as a call does.
    key = "parameters" if form.syntax is Syntax.BARE else "arguments"
    return " ".join(map(_literal, ("{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": ")))


def _schema(tool: Tool, exact: bool) -> str:
    if not exact:
        return '{"type": "object"}'
    schema = {**parameters_of(tool), "type": "object"}
    known, required = schema.get("properties") or {}, schema.get("required") or []
    # A function takes no argument that it does not list, even if its schema forgets to say so.
    if isinstance(known, dict) and isinstance(required, list) and not schema.keys() & _OPEN_ENDED:
        schema["additionalProperties"] = not all(isinstance(name, str) and name in known for name in required)
    return json.dumps(schema)


def _marker(marker: str, form: CallForm) -> str:
    return f"<[{form.special[marker]}]>" if marker in form.special else _literal(marker)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
