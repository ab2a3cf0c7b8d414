"""Writes an approximated schema as Lark rules.

Nearly always that is one `%json` rule, which llguidance expands. But `%json` rounds numbers to doubles and cannot keep
items distinct. So such a value gets a rule of its own, and so do the objects, arrays and unions on the way to it.
Each definition then becomes a rule too, since every `%json` would else need its own copy.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from tokenloom_router.text.grammars.approximation import MAX_EXACT_INTEGER
from tokenloom_router.text.grammars.patterns import integer_range
from tokenloom_router.text.grammars.schema import Schema, SchemaError, follow, map_children, name_in, nodes, standalone

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_COMMA, _COLON = "/, ?/", "/: ?/"
MAX_DISTINCT = 64  # the bits in a rule's parameter
_MAX_DIGITS = 15  # that any double holds


class Rules:
    def __init__(self, name: str, schema: dict[str, Any], layout: Mapping[str, Any], own_rules: bool) -> None:
        """The first rule is called `name`, and the others start with it. Without `own_rules`, it is all `%json`."""
        self.lines: list[str] = []
        self._name, self._layout = name, layout
        self._definitions: dict[str, Schema] = schema["$defs"]
        self._references: dict[str, str] = {}
        self._pending: list[str] = []  # definitions that have a name, and no rule yet
        self._count = 0
        self.has_own_rules = own_rules and any(map(self._is_special, nodes(schema)))
        root = {key: value for key, value in schema.items() if key != "$defs"}
        self.lines.insert(0, f"{name}: {self._root(root)}")
        while self._pending:
            definition = self._pending.pop()
            self.lines.append(f"{self._references[definition]}: {self._body(self._definitions[definition])}")

    def _root(self, node: dict[str, Any]) -> str:
        return self._body(node)

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._name}_{self._count}"

    def _define(self, body: str) -> str:
        self.lines.append(f"{(name := self._new_name())}: {body}")
        return name

    def _rule(self, schema: Schema) -> str:
        return self._define(self._body(schema))

    def _body(self, node: Schema) -> str:
        if not (self.has_own_rules and any("$ref" in each or self._is_special(each) for each in nodes(node))):
            return self._json(node)
        if (values := listed_values(node)) is not None:
            return " | ".join(map(_literal, values))
        if "$ref" in node and node.keys() <= {"$ref", "type"}:
            return self._reference(name_in(node["$ref"]))
        if len(node.get("allOf", ())) == 1 and node.keys() <= {"allOf", "type"}:
            return self._body(node["allOf"][0])
        if "anyOf" in node and node.keys() <= {"anyOf", "type"}:
            return " | ".join(self._rule(each) for each in node["anyOf"] if each is not False)
        if node.keys() & {"$ref", "allOf", "anyOf"}:
            return self._json(node)  # an intersection: llguidance gets near, and the answer's check has the last word
        kind = node.get("type") or ("object" if "properties" in node else "array" if "items" in node else "number")
        if isinstance(kind, list):
            return " | ".join(self._rule(node | {"type": each}) for each in kind)
        if kind == "object":
            return self._object(node)
        if kind == "array":
            return self._set(node) if self._choices(node) else self._array(node)
        return _integers(node) if kind in ("integer", "number") and _has_big_bound(node) else self._json(node)

    def _json(self, node: Schema) -> str:
        return f"%json {json.dumps(for_llguidance(node, self._definitions) | {'x-guidance': self._layout})}"

    def _is_special(self, node: dict[str, Any]) -> bool:
        return _has_big_bound(node) or _is_rounded(listed_values(node)) or bool(self._choices(node))

    def _choices(self, node: dict[str, Any]) -> list[Any]:
        """Of an array of distinct items, if those come from a short list."""
        if not node.get("uniqueItems") or "prefixItems" in node:
            return []
        item = follow(node.get("items", True), self._definitions)
        values = [True, False] if item == {"type": "boolean"} else listed_values(item) or []
        return [*{json.dumps(each): each for each in values}.values()] if len(values) <= MAX_DISTINCT else []

    def _reference(self, name: str) -> str:
        if name not in self._references:
            self._references[name] = self._new_name()
            self._pending.append(name)
        return self._references[name]

    def _object(self, node: dict[str, Any]) -> str:
        """The listed properties come in the schema's order, and any others after them."""
        required, other = node.get("required", []), node.get("additionalProperties", True)
        listed = node.get("properties", {})
        listed = listed | {name: other for name in required if name not in listed}
        keyed = [({"pattern": key}, value) for key, value in node.get("patternProperties", {}).items()]
        pairs = [
            f"{self._rule({'type': 'string', **key})} {_COLON} {self._rule(value)}"
            for key, value in keyed or [({}, other)]
            if value is not False
        ]
        # All properties from here on: with none before them, and with some.
        first = rest = self._define('""')
        if pairs:
            unlisted = self._define(" | ".join(pairs))
            counts = (0, None) if listed else (node.get("minProperties", 0), node.get("maxProperties"))
            first, rest = self._define(_repeated(unlisted, *counts) or '""'), self._define(f"({_COMMA} {unlisted})*")
        for name, value in reversed(listed.items()):
            if value is False and name not in required:
                continue
            pair = f"{_literal(name)} {_COLON} {self._rule(value)} {rest}"
            first = self._define(pair if name in required else f"{pair} | {first}")
            rest = self._define(f"{_COMMA} {pair}" if name in required else f"{_COMMA} {pair} | {rest}")
        return f'"{{" {first} "}}"'

    def _array(self, node: dict[str, Any]) -> str:
        least, most, item = node.get("minItems", 0), node.get("maxItems"), node.get("items", True)
        prefix = node.get("prefixItems", [])[:most]
        most = len(prefix) if item is False else most
        rest = ""
        if most != len(prefix):
            rest = _repeated(self._rule(item), max(least - len(prefix), 1), most and most - len(prefix))
        for position in reversed(range(len(prefix))):
            more = f"({_COMMA} {rest}){'' if position + 1 < least else '?'}" if rest else ""
            rest = self._define(f"{self._rule(prefix[position])} {more}")
        return f'"[" ({rest}){"" if least else "?"} "]"' if rest else '"[" "]"'

    def _set(self, node: dict[str, Any]) -> str:
        """The rule's parameter has a bit for each item that is already there."""
        values, least, rest = self._choices(node), node.get("minItems", 0), self._new_name()
        most = min(node.get("maxItems", len(values)), len(values))
        if least > most:
            raise SchemaError(f"no value fits it: an array needs {least} distinct items, and may have only {most}")
        items = [f"{_literal(value)} {rest}::" for value in values]
        more = [
            f"{_COMMA} {item}set_bit({bit}) %if and(bit_clear({bit}), bit_count_lt(_, {most}))"
            for bit, item in enumerate(items)
        ]
        self.lines.append(f'{rest}::_ : "]" %if bit_count_ge(_, {least}) | {" | ".join(more)}')
        starts = [f'"[" {item}{1 << bit:#x}' for bit, item in enumerate(items) if most]
        return " | ".join(starts if least else [*starts, '"[" "]"'])


def for_llguidance(schema: Schema, definitions: dict[str, Schema]) -> dict[str, Any]:
    """Without what only the rules here can enforce."""

    def rewrite(node: Schema, _: object = None) -> Schema:
        if not isinstance(node, dict):
            return node
        big = [key for key in _BOUNDS if abs(node.get(key, 0)) > MAX_EXACT_INTEGER]
        return map_children({key: value for key, value in node.items() if key not in ("uniqueItems", *big)}, rewrite)

    return dict(rewrite(standalone(schema, definitions)))


def listed_values(node: Schema) -> list[Any] | None:
    if not isinstance(node, dict):
        return None
    return [node["const"]] if "const" in node else node.get("enum")


def _is_rounded(value: object) -> bool:
    """Whether it holds a number that llguidance would change, or write without its exponent."""
    if isinstance(value, list | dict):
        return any(map(_is_rounded, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        return "e" in repr(value) or len(repr(abs(value))) > _MAX_DIGITS + 1
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


def _has_big_bound(node: dict[str, Any]) -> bool:
    return any(abs(node.get(key, 0)) > MAX_EXACT_INTEGER for key in _BOUNDS)


def _integers(node: dict[str, Any]) -> str:
    lows = [math.ceil(node["minimum"])] if "minimum" in node else []
    lows += [math.floor(node["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in node else []
    highs = [math.floor(node["maximum"])] if "maximum" in node else []
    highs += [math.ceil(node["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in node else []
    low, high = max(lows, default=None), min(highs, default=None)
    if not (pattern := integer_range(low, high)):
        raise SchemaError(f"no value fits it: there is no integer from {low} to {high}")
    return f"/{pattern}/"


def _repeated(rule: str, least: int, most: int | None) -> str:
    """With commas between."""
    if most == 0:
        return ""
    more = "" if most == 1 else f"({_COMMA} {rule}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    return f"({rule} {more}){'' if least else '?'}"


def _literal(value: object) -> str:
    """In JSON's own lexemes, since the lexer never goes back, and another branch of a union may begin alike."""
    if isinstance(value, list):
        return f'"[" {f" {_COMMA} ".join(map(_literal, value))} "]"'
    if isinstance(value, dict):
        pairs = (f"{_literal(name)} {_COLON} {_literal(each)}" for name, each in value.items())
        return f'"{{" {f" {_COMMA} ".join(pairs)} "}}"'
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False)
