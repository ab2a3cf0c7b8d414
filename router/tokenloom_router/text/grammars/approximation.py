"""Rewrites a schema into the closest one that a grammar can enforce. The finished answer is checked for the rest."""

import functools
import json
import math
from typing import Any

from llguidance import LLMatcher

from tokenloom_router.text.grammars import patterns
from tokenloom_router.text.grammars.schema import Schema, follow, map_children, nodes

MAX_EXACT_INTEGER = 2**53  # in a double, which is what llguidance keeps a schema's numbers in
_MAX_COUNT = 2**31 - 1
_MIN_BOUND = 1e-30  # a bound is spelled out digit by digit
_ONLY_CHECKED = {
    *("not", "if", "then", "else", "dependentRequired", "dependentSchemas"),
    *("contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_OF_OBJECTS = {"properties", "required", "minProperties"}


def approximate(schema: dict[str, Any], coarse: bool = False) -> dict[str, Any]:
    """`coarse` also leaves out the keywords that llguidance takes only in some combinations."""

    def rewrite(node: Schema, _: object = None) -> Schema:
        if not isinstance(node, dict):
            return node
        node = dict(node)
        if node.get("unevaluatedProperties") is False and not node.keys() & _COMBINERS:
            node.setdefault("additionalProperties", False)
        _spell_out_keys(node, schema["$defs"])
        node = map_children({key: value for key, value in node.items() if key not in _ONLY_CHECKED}, rewrite)
        _fit_strings(node)
        _fit_numbers(node)
        if coarse:
            _simplify(node)
        return node

    result: dict[str, Any] = rewrite(schema)
    unions = [node for node in nodes(result) if "oneOf" in node]
    for node in unions:
        _require_tags(node["oneOf"], result["$defs"])
    for node in unions:
        if "anyOf" in node:
            node["allOf"] = [*node.get("allOf", ()), {"anyOf": node.pop("anyOf")}]
        node["anyOf"] = node.pop("oneOf")
    return result


def close_objects(schema: dict[str, Any]) -> None:
    """An object gets only the properties that it lists, unless it allows others in so many words.

    The standard allows any others, and Pydantic's schemas do not forbid them, so a model would make them up until it
    runs out of tokens. A schema that describes one object in several places is left as it is.
    """
    for node in nodes(schema):
        parts = [each for each in node.get("allOf", ()) if isinstance(each, dict) and each.keys() != {"pattern"}]
        if len(parts) + len(node.keys() & _COMBINERS - {"allOf"}) + bool(node.keys() & _OF_OBJECTS) > 1:
            return
    for node in nodes(schema):
        listed = node.get("properties", {})
        open_ended = node.keys() & {"patternProperties", "minProperties"} or set(node.get("required", ())) - set(listed)
        if any(each is not False for each in listed.values()) and not open_ended:
            node.setdefault("additionalProperties", False)


def _spell_out_keys(node: dict[str, Any], definitions: dict[str, Schema]) -> None:
    """Turns `propertyNames` into the properties, or the pattern of properties, that it allows."""
    names, value = follow(node.pop("propertyNames", True), definitions), node.get("additionalProperties", True)
    if "patternProperties" in node:
        if "properties" not in node:  # Pydantic's form for a dict whose keys have a pattern, and it takes no others
            node.setdefault("additionalProperties", False)
    elif names is False:
        node |= {"properties": {}, "additionalProperties": False}
    elif names is True:
        return
    elif "enum" in names or "const" in names:
        known, allowed = node.get("properties", {}), names["enum"] if "enum" in names else [names["const"]]
        node["properties"] = {name: known.get(name, value) for name in allowed if isinstance(name, str)}
        node["additionalProperties"] = False
    elif (pattern := _key_pattern(names)) and "properties" not in node:  # a pattern would apply to those too
        node |= {"patternProperties": {pattern: value}, "additionalProperties": False}


def _key_pattern(names: dict[str, Any]) -> str | None:
    if "pattern" in names:
        return str(names["pattern"])
    if names.get("format") in patterns.FORMAT_PATTERNS:
        return patterns.FORMAT_PATTERNS[names["format"]]
    if names.keys() & {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _fit_strings(node: dict[str, Any]) -> None:
    wanted = _enforceable(node.pop("pattern")) if "pattern" in node else []
    form = node.pop("format", None)
    if node.pop("contentEncoding", None) == "base64":
        form = "base64"
    if form in patterns.NATIVE_FORMATS:
        node["format"] = form
    elif form in patterns.FORMAT_PATTERNS:
        wanted.append(patterns.FORMAT_PATTERNS[form])
    if wanted:
        node["pattern"] = wanted[0]
    if wanted[1:]:
        node["allOf"] = [*node.get("allOf", ()), *({"pattern": each} for each in wanted[1:])]
    if keyed := node.get("patternProperties"):
        node["patternProperties"] = {(_enforceable(key) or [""])[0]: value for key, value in keyed.items()}


def _enforceable(pattern: str) -> list[str]:
    options = [pattern] if _compiles("string", "pattern", pattern) else patterns.approximate(pattern)
    return [each for each in options if _compiles("string", "pattern", each)]


def _fit_numbers(node: dict[str, Any]) -> None:
    """An integer keeps any bound, since `lark.py` spells out those that llguidance would round."""
    for key in ("maxLength", "maxItems", "maxProperties"):
        if node.get(key, 0) > _MAX_COUNT:
            del node[key]
    if "multipleOf" in node and not _compiles("number", "multipleOf", node["multipleOf"]):
        del node["multipleOf"]
    for key, inward in (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)):
        bound = node.get(key, 0)
        if 0 < abs(bound) < _MIN_BOUND:
            node[key] = math.copysign(_MIN_BOUND, bound) if bound * inward > 0 else 0
        elif bound * -inward > MAX_EXACT_INTEGER and (abs(bound) > 2**128 or not is_integer(node)):
            del node[key]  # a limit of the type, such as 1.797e308, that no answer comes near


def is_integer(node: dict[str, Any]) -> bool:
    kinds = node.get("type", [])
    return bool(kinds == "integer" or ("integer" in kinds and "number" not in kinds))


def _simplify(node: dict[str, Any]) -> None:
    for key in ("minProperties", "maxProperties", "multipleOf"):
        node.pop(key, None)
    if len(keyed := node.get("patternProperties", {})) > 1:  # they may overlap
        node["patternProperties"] = {"|".join(f"(?:{key})" for key in keyed): {"anyOf": [*keyed.values()]}}
    # llguidance cannot intersect a recursive reference with anything.
    reference = next((each["$ref"] for each in (node, *node.get("allOf", ())) if _refers(each)), None)
    if reference and "properties" not in node:
        for key in node.keys() - {"$defs"}:
            del node[key]
        node["$ref"] = reference


def _refers(schema: Schema) -> bool:
    return isinstance(schema, dict) and "$ref" in schema


def _require_tags(branches: list[Schema], definitions: dict[str, Schema]) -> None:
    """A tag with a default is optional in its schema, but an object without it belongs to no one branch."""
    objects = [each for each in (follow(each, definitions) for each in branches) if isinstance(each, dict)]
    tags = [
        {name: follow(value, definitions) for name, value in each["properties"].items()}
        for each in objects
        if "properties" in each
    ]
    for name in {name: None for each in tags for name in each}:
        values = [each[name] for each in tags if name in each]
        fixed = all(isinstance(value, dict) and value.keys() & {"const", "enum"} for value in values)
        if fixed and len(values) == len(tags) and (len(tags) == 1 or values.count(values[0]) < len(values)):
            for each in objects:
                if name in each.get("properties", ()) and name not in each.get("required", ()):
                    each["required"] = [*each.get("required", ()), name]


@functools.lru_cache(1024)
def _compiles(kind: str, keyword: str, value: object) -> bool:
    grammar = LLMatcher.grammar_from_json_schema(json.dumps({"type": kind, keyword: value}))
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]
