"""The Lark grammar that holds an answer to calls of the offered tools, with arguments that fit their schemas."""

import json
from collections.abc import Sequence
from typing import Any

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Request, Tool
from tokenloom_router.text.grammars.answer import after_reasoning, harmony_rules, with_free_text
from tokenloom_router.text.grammars.as_regex import as_regex
from tokenloom_router.text.grammars.constraint import Constraint, NamedSchema
from tokenloom_router.text.grammars.terms import ANYTHING, escaped, fixed, literal
from tokenloom_router.text.tools import forms
from tokenloom_router.text.tools.checks import MODES, callable_tools, is_forced, parameters_of, read_object
from tokenloom_router.text.tools.forms import CallForm, Syntax
from tokenloom_router.text.tools.raw import as_function
from tokenloom_router.text.tools.reasoning import CHANNEL, CONSTRAIN, MESSAGE, ReasoningRules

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
_ID = "/[A-Za-z0-9]{9}/"
_SPACE = r"/\n{1,2}/"


def call_grammar(
    request: Request, form: CallForm, reasoning: ReasoningRules | None = None, space: Sequence[int] = ()
) -> Constraint:
    """Where the model may choose, its text is free until it begins a call. `space` has tokens of white space."""
    for field in ("regex", "grammar"):
        if getattr(request, field) is not None:
            raise InvalidArgumentError(f"{field} is set beside tools; only json_schema can go with them", param=field)
    forced, named = is_forced(request), is_forced(request) and request.tool_choice not in MODES
    schemas = [_arguments(index, tool, forced) for index, tool in callable_tools(request).items()]
    shaped = request.json_schema is not None and not forced
    free, several = not (forced or shaped), request.parallel_tool_calls and not named
    if form.syntax is Syntax.HARMONY:
        assert reasoning
        rules = harmony_rules(reasoning, None if forced else "answer" if shaped else "", calls=True)
        rules += _harmony_call(schemas, reasoning)
    elif free:
        rules = [*with_free_text(reasoning, form, space), *_call_rules(schemas, form, several, free)]
    else:
        opening = fixed(form.opening, form.markers) if form.needs_opening else '" "?'
        rules = [f"start: {'answer | ' * shaped}{opening} calls", *_call_rules(schemas, form, several, free)]
    if request.json_schema is not None and shaped:
        schemas.append(NamedSchema("answer", json.dumps(_answer_schema(request.json_schema, form))))
    constraint = Constraint("tools", "\n".join(rules), tuple(schemas), form.layout, tuple(form.markers))
    return constraint if free or form.syntax is Syntax.HARMONY else after_reasoning(constraint, reasoning)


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


def _call_rules(schemas: Sequence[NamedSchema], form: CallForm, several: bool, free: bool) -> list[str]:
    """`calls` is all that follows the first opening."""
    opening, syntax, layout = fixed(form.opening, form.markers), form.syntax, form.layout
    if layout:
        one = f"{fixed(layout.before_name, form.markers)} call {fixed(layout.end, form.markers)}"
        between = fixed(layout.between, form.markers) if layout.closing else f"{_SPACE}? {opening}"
        first, more, last = one, f"{between} {one}", fixed(layout.closing, form.markers)
    elif syntax is Syntax.TAGGED:
        one = f'"\\n" call "}}\\n" {fixed(forms.CLOSE_TAG, form.markers)}'
        first, more, last = one, f"{_SPACE} {opening} {one}", ""
    elif syntax is Syntax.LISTED:
        one = r'call (", \"id\": \"" ' + _ID + r' "\"")? "}"'
        first, more, last = f'" "? "[" {one}', f'", " {one}', '"]"'
    elif syntax is Syntax.NAMED:
        first, more, last = "call", f"{opening} call", ""
    else:  # these models are trained on one call at a time
        first, more, last = f"call {literal('}' if syntax is Syntax.BARE else forms.PYTHON_CLOSE)}", "", ""
    if _SPACE in more and several:  # or a model that ends its answer with a line break would have to call again
        last = f"{_SPACE}?"
    heads = (f"{_head(each.tool, form, free)} {each.rule}" for each in schemas)
    rules = [f"calls: {first} {f'({more})*' if more and several else ''} {last}", f"call: {' | '.join(heads)}"]
    if syntax is Syntax.BARE and free:  # other JSON is text
        names = "|".join(escaped(each.tool) for each in schemas)
        rules.append(rf'LIKE_A_CALL: /\s*\{{{ANYTHING}"name"\s*:\s*"({names})"{ANYTHING}/')
    return rules


def _head(name: str, form: CallForm, free: bool) -> str:
    """What comes before a call's arguments."""
    if form.layout:
        return f"{literal(name)} {'/:[0-9]{1,4}/' * form.layout.numbered} {fixed(form.layout.after_name, form.markers)}"
    if form.syntax is Syntax.NAMED:
        has_ids = any(marker.text == forms.CALL_ID for marker in form.markers)
        labelled = f"({fixed(forms.CALL_ID, form.markers)} {_ID})?" if has_ids else ""
        return f"{literal(name)} {labelled} {fixed(forms.ARGUMENTS, form.markers)}"
    if form.syntax is Syntax.PYTHON:
        return literal(f"{name}\n{forms.PYTHON_OPEN}**")  # a schema can hold JSON, and not keyword arguments
    # The lexer never goes back. So beside free text this is one lexeme, and beside a schema it is in JSON's own.
    if form.syntax is Syntax.BARE and free:
        return rf'/\s*\{{\s*("type": ?"function",\s*)?"name": ?"{escaped(name)}", "parameters": /'
    key = "parameters" if form.syntax is Syntax.BARE else "arguments"
    return " ".join(map(literal, ("{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": ")))


def _harmony_call(schemas: Sequence[NamedSchema], reasoning: ReasoningRules) -> list[str]:
    """The recipient may stand before or behind the channel. An answer has one call."""
    channel, constrain, message = (
        fixed(text, reasoning.form.markers) for text in (f"{CHANNEL}commentary", CONSTRAIN, MESSAGE)
    )
    calls = []
    for each in schemas:
        recipient = literal(f" {forms.RECIPIENT}{each.tool}")
        calls.append(f"({channel} {recipient} | {recipient} {channel}) kind {each.rule}")
    return [f"calls: {' | '.join(calls)}", f'kind: (" "? {constrain}? "json")? {message}']


def _arguments(index: int, tool: Tool, forced: bool) -> NamedSchema:
    field = f"tools[{index}].{'grammar' if tool.grammar else 'regex' if tool.regex else 'parameters'}"
    try:
        function = as_function(tool, as_regex(tool.grammar) if tool.grammar else tool.regex)
    except ValueError as error:
        raise InvalidArgumentError(f"{field} cannot be enforced: {error}", param=field) from None
    lenient = not (forced or tool.strict or tool.raw)
    schema = {**parameters_of(function), "type": "object"}
    known, required = schema.get("properties") or {}, schema.get("required") or []
    # A function takes no argument that it does not list, even if its schema forgets to say so.
    closed = not schema.keys() & _OPEN_ENDED and ("properties" in schema or not lenient)
    if closed and isinstance(known, dict) and isinstance(required, list):
        schema["additionalProperties"] = not all(isinstance(name, str) and name in known for name in required)
    return NamedSchema(f"arguments{index}", json.dumps(schema), field, tool.name, lenient)
