"""Compiles a constraint with llguidance. That may take any time or crash, so only `helper_process.py` calls it."""

import json
import re
from typing import Any

from llguidance import LLMatcher, grammar_from
from msgspec.structs import replace

from tokenloom.errors import quote
from tokenloom_router.text.grammars.approximation import approximate, close_objects
from tokenloom_router.text.grammars.constraint import Compiled, Constraint, NamedSchema
from tokenloom_router.text.grammars.json_layout import LAYOUT
from tokenloom_router.text.grammars.lark import Rules, for_llguidance
from tokenloom_router.text.grammars.notations import ArgumentRules
from tokenloom_router.text.grammars.schema import Path, Schema, SchemaError, children, name_in, nodes, normalize, parse
from tokenloom_router.text.grammars.validation import check_schema
from tokenloom_router.text.tools.layouts import Notation

_EXACT = {"lenient": False, "coerce_one_of": False}
_COUNTING = {"uniqueItems", "minProperties"}  # a grammar cannot tell that an item or a key comes twice
_CONDITIONAL = {"if", "not", "dependentRequired", "dependentSchemas"}  # they may ask for a property that is not listed
_EXCERPT = re.compile(r"^(?: {3,}| *\d+ \| ).*", re.MULTILINE)  # llguidance quotes the grammar, indented or numbered


def compile_constraint(constraint: Constraint) -> Compiled:
    lines, checks = [constraint.source], []
    for index, named in enumerate(constraint.schemas):
        try:
            rules, check = _translate(named, constraint)
        except SchemaError as error:
            if not named.lenient:
                return Compiled(fault=str(error), culprit=index)
            rules, check = _translate(named.relaxed(), constraint)
        lines += rules
        checks += [check] if check else []
    try:
        if constraint.field == "regex":
            grammar = LLMatcher.grammar_from_regex(constraint.source)
        elif constraint.field != "grammar":
            grammar = LLMatcher.grammar_from_lark("\n".join(lines))
        else:
            grammar = grammar_from("grammar", constraint.source)
    except ValueError as error:
        return Compiled(fault=_reason(str(error)))
    if fault := _fault(grammar):
        return Compiled(fault=fault)
    if constraint.outer:
        inner = json.loads(grammar)["grammars"][0] if grammar.startswith("{") else {"lark_grammar": grammar}
        grammar = json.dumps({"grammars": [{"lark_grammar": constraint.outer}, inner | {"name": "answer"}]})
    return Compiled(grammar, tuple(checks))


def _translate(named: NamedSchema, constraint: Constraint) -> tuple[list[str], NamedSchema | None]:
    """The rules, and the schema to check the answer against if they are not enough."""
    given = parse(named.text)
    options = given.get("x-guidance") if constraint.field == "json_schema" else None
    layout = LAYOUT | (options if isinstance(options, dict) else {}) | _EXACT
    exact = normalize(given)
    check_schema(exact)
    for coarse, own_rules in ((False, True), (True, True), (True, False)):  # each leaves more to the check
        near = approximate(exact, coarse)
        enforced = near == exact and not any(node.keys() & _COUNTING for node in nodes(near))
        if not any(node.keys() & _CONDITIONAL for node in nodes(exact)):
            close_objects(near)
        if named.tool and constraint.layout and constraint.layout.notation is not Notation.JSON:
            rules: Rules = ArgumentRules(named.rule, near, layout, own_rules, constraint.layout, constraint.markers)
            enforced = False
        else:
            rules = Rules(named.rule, near, layout, own_rules)
        if not (fault := _fault(LLMatcher.grammar_from_lark("\n".join([f"start: {named.rule}", *rules.lines])))):
            return rules.lines, None if enforced and own_rules and not rules.has_own_rules else replace(
                named, text=json.dumps(exact)
            )
    raise _located(near) or SchemaError(fault)


def _located(schema: dict[str, Any]) -> SchemaError | None:
    """The fault of the innermost part that fails by itself."""
    definitions = schema["$defs"]
    node: Schema = {key: value for key, value in schema.items() if key != "$defs"}
    path: Path = ()
    seen: set[str] = set()

    def fault_of(part: Schema) -> str:
        return _fault(LLMatcher.grammar_from_json_schema(json.dumps(for_llguidance(part, definitions))))

    fault = fault_of(node)
    while fault:
        parts = [(child, (*path, *steps)) for child, steps in children(node) if isinstance(child, dict)]
        if "$ref" in node and (name := name_in(node["$ref"])) not in seen and isinstance(definitions[name], dict):
            seen.add(name)
            parts.append((definitions[name], ("$defs", name)))
        inner = next(((part, place, why) for part, place in parts if (why := fault_of(part))), None)
        if inner is None:
            return SchemaError(fault, path)
        node, path, fault = inner
    return None


def _fault(grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return _reason(messages[0]) if failed else ""


def _reason(message: str) -> str:
    return quote(" ".join(_EXCERPT.sub("", message).split()), 300)
