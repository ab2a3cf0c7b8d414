"""Reads a JSON Schema of any draft into one plain form, which the other modules here take.

That form is draft 2020-12 without annotations. Every `$ref` names an entry of the `$defs` at the root, whose key is
the reference as the client wrote it.
"""

import json
import math
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import referencing
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from tokenloom.errors import quote
from tokenloom_router.text.grammars.patterns import without_python_syntax

Schema = Any  # a dict or a bool, or whatever the client put where one belongs
Path = tuple[str | int, ...]

_HOLDS_ONE = {
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
}
_HOLDS_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLDS_MAP = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_KEYWORDS = {
    *(_HOLDS_ONE | _HOLDS_LIST | _HOLDS_MAP | _COUNTS) - {"$defs"},
    *("$ref", "type", "const", "enum", "required", "dependentRequired", "uniqueItems"),
    *("pattern", "format", "contentEncoding"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class SchemaError(ValueError):
    def __init__(self, problem: str, path: Iterable[str | int] = ()) -> None:
        """`path` may go through the plain form's `$defs`. The message has the place as the client would write it."""
        steps = [*map(str, path)]
        place = "/".join(steps[1:] if steps[:1] == ["$defs"] and len(steps) > 1 else ["#", *steps])
        super().__init__(problem if place == "#" else f"at {quote(place, 200)}, {problem}")


def parse(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text, parse_constant=_not_json, parse_float=_finite)
        json.dumps(schema, ensure_ascii=False).encode()  # JSON can spell half a character, which is no text
    except ValueError as error:
        raise SchemaError(f"it is not JSON: {error}") from None
    if schema is not True and not isinstance(schema, dict):
        raise SchemaError("a schema must be a JSON object, or true")
    return {} if schema is True else schema


def normalize(root: dict[str, Any]) -> dict[str, Any]:
    dialect = specification_with(str(root.get("$schema")), DRAFT202012)
    definitions: dict[str, Schema] = {}
    names: dict[int, str] = {}  # by the identity of what a reference leads to
    pending: list[tuple[str, Any]] = []

    def name_of(reference: object, resolver: Any, path: Path) -> str:
        try:
            target = resolver.lookup(reference)  # the registry has this document alone, and fetches no other
        except (Unresolvable, AttributeError, TypeError, ValueError):
            raise SchemaError(f"$ref is {quote(str(reference))}, which is not in this schema", path) from None
        if id(target.contents) not in names:
            name = str(reference)
            while name in definitions:  # the same words, under another `$id`
                name += "'"
            names[id(target.contents)], definitions[name] = name, True
            pending.append((name, target))
        return names[id(target.contents)]

    def plain(schema: Schema, resolver: Any, path: Path, entered: bool = False) -> Schema:
        if not isinstance(schema, dict):
            return schema
        if isinstance(schema.get("$id"), str) and not entered:
            resolver = resolver.in_subresource(dialect.create_resource(schema))
        node = _modernized(schema)
        if node.get("not") in ({}, True):  # zod's way to write "never"
            return False
        node = map_children(node, lambda child, steps: plain(child, resolver, (*path, *steps)))
        if "$ref" in node:
            node["$ref"] = reference_to(name_of(node["$ref"], resolver, path))
        return node

    base = root["$id"] if isinstance(root.get("$id"), str) else ""
    registry: referencing.Registry[Any] = referencing.Registry().with_resource(base, dialect.create_resource(root))
    top = plain(root, registry.resolver(base), (), entered=True)
    while pending:
        name, target = pending.pop()
        definitions[name] = plain(target.contents, target.resolver, ("$defs", name), entered=True)
    if top is False:
        raise SchemaError("no value fits it")
    return {**top, "$defs": definitions}


def reference_to(name: str) -> str:
    return "#/$defs/" + urllib.parse.quote(name.replace("~", "~0").replace("/", "~1"), safe="")


def name_in(reference: str) -> str:
    return urllib.parse.unquote(reference.removeprefix("#/$defs/")).replace("~1", "/").replace("~0", "~")


def follow(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """What a schema stands for, if it is nothing but a reference."""
    for _ in definitions:  # references may form a loop
        if not isinstance(schema, dict) or schema.keys() != {"$ref"}:
            break
        schema = definitions[name_in(schema["$ref"])]
    return schema


def map_children(node: dict[str, Any], change: Callable[[Schema, Path], Schema]) -> dict[str, Any]:
    """A copy, in which each schema directly inside has gone through `change`."""
    copy = dict(node)
    for key, value in node.items():
        if key in _HOLDS_ONE:
            copy[key] = change(value, (key,))
        elif key in _HOLDS_LIST and isinstance(value, list):
            copy[key] = [change(each, (key, index)) for index, each in enumerate(value)]
        elif key in _HOLDS_MAP and isinstance(value, dict):
            copy[key] = {name: change(each, (key, name)) for name, each in value.items()}
    return copy


def children(schema: Schema) -> list[tuple[Schema, Path]]:
    found: list[tuple[Schema, Path]] = []
    if isinstance(schema, dict):
        map_children(schema, lambda child, steps: found.append((child, steps)))
    return found


def nodes(schema: Schema) -> Iterator[dict[str, Any]]:
    """A schema and all that are nested in it, but not those that it refers to."""
    if isinstance(schema, dict):
        yield schema
        for child, _ in children(schema):
            yield from nodes(child)


def standalone(schema: Schema, definitions: dict[str, Schema]) -> dict[str, Any]:
    """A part of a schema, with the definitions that it needs."""
    if not isinstance(schema, dict):
        return {"allOf": [schema]}
    needed: dict[str, Schema] = {}
    pending = [schema]
    while pending:
        for name in (name_in(node["$ref"]) for node in nodes(pending.pop()) if "$ref" in node):
            if name not in needed:
                needed[name] = definitions[name]
                pending.append(needed[name])
    return {**schema, "$defs": needed} if needed else schema


def _modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """One level, in today's keywords, without what constrains nothing."""
    node = {key: value for key, value in schema.items() if value is not None or key == "const"}
    for key in ("$dynamicRef", "$recursiveRef"):  # within one document, these lead where `$ref` does
        if key in node:
            node.setdefault("$ref", node[key])
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    if isinstance(node.get("dependencies"), dict):
        for name, need in node["dependencies"].items():
            key = "dependentRequired" if isinstance(need, list) else "dependentSchemas"
            node[key] = {**node.get(key, {}), name: need}
    if isinstance(required := node.get("required"), list) and all(isinstance(name, str) for name in required):
        node["required"] = [*dict.fromkeys(required)]
    for key in _COUNTS & node.keys():
        if isinstance(node[key], float) and node[key].is_integer():
            node[key] = int(node[key])
    if isinstance(node.get("pattern"), str):
        node["pattern"] = without_python_syntax(node["pattern"])
    return {key: value for key, value in node.items() if key in _KEYWORDS and not _is_idle(key, value)}


def _is_idle(key: str, value: object) -> bool:
    if key == "required":
        return isinstance(value, bool)  # as written on a property, which no draft since the third reads
    return value is False if key == "uniqueItems" else value == [] and key in ("allOf", "prefixItems")


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{quote(text)} is too large for a number with a point or an exponent")
    return number
