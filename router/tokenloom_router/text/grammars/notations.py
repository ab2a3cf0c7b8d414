"""Writes the schema of a tool's arguments as Lark rules, for the notations other than JSON.

Arguments may come in any order, as they do in training. What these rules leave out, the finished call is checked for.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenloom_router.text.grammars.lark import MAX_DISTINCT, Rules, listed_values
from tokenloom_router.text.grammars.patterns import for_whole_text
from tokenloom_router.text.grammars.schema import Schema, follow, name_in
from tokenloom_router.text.grammars.terms import ANYTHING, fixed, literal, without
from tokenloom_router.text.tools.layouts import GEMMA_QUOTE, Layout, Notation
from tokenloom_router.text.tools.markers import Marker, split
from tokenloom_router.text.tools.spelling import gemma_value
from tokenloom_router.text.tools.value_types import type_of

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_ANY_TEXT = f"/{ANYTHING}/"
_OTHER_KEY = r"/[\w.-]+/"


class ArgumentRules(Rules):
    def __init__(
        self,
        name: str,
        schema: dict[str, Any],
        options: Mapping[str, Any],
        own_rules: bool,
        layout: Layout,
        markers: Sequence[Marker],
    ) -> None:
        self._call = layout
        self._markers = markers
        self._any_value = ""
        super().__init__(name, schema, options, own_rules)

    def _root(self, node: dict[str, Any]) -> str:
        """The root's own properties count, or else those of what it refers to or combines."""
        objects = [node] if "properties" in node else self._alternatives(node)
        if self._call.notation is Notation.GEMMA:
            return " | ".join(map(self._gemma_object, objects))
        if self._call.notation is Notation.PYTHON:
            return " | ".join(self._in_any_order(each, self._keyword, "/, ?/") for each in objects)
        empty = [literal("\n")] * any(not each.get("required") for each in objects)  # some templates leave a blank line
        return " | ".join([*(self._in_any_order(each, self._pair, "") for each in objects), *empty])

    def _body(self, node: Schema) -> str:
        if self._call.notation is not Notation.GEMMA:
            return super()._body(node)
        if isinstance(node, dict) and "$ref" in node:
            return self._reference(name_in(node["$ref"]))
        if node is True or node == {}:
            if not self._any_value:  # it is recursive, so it needs its name first
                self._any_value = self._new_name()
                self.lines.append(f"{self._any_value}: {self._body({'type': list(_TYPES)})}")
            return self._any_value
        return " | ".join(map(self._gemma_value, self._alternatives(node)))

    def _alternatives(self, schema: Schema, seen: frozenset[str] = frozenset()) -> list[dict[str, Any]]:
        """Each has one type, and combines no others."""
        if not isinstance(schema, dict):
            return self._alternatives({}) if schema else []
        rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "allOf")}
        if "$ref" in schema:
            name = name_in(schema["$ref"])
            parts, seen = [] if name in seen else [self._definitions[name]], seen | {name}
        elif "anyOf" in schema:
            parts = schema["anyOf"]
        elif "allOf" in schema:
            parts = schema["allOf"][:1]
        elif (values := listed_values(schema)) is not None:
            kinds = dict.fromkeys(map(type_of, values))
            return [{"type": kind, "enum": [each for each in values if type_of(each) == kind]} for kind in kinds]
        else:
            given = schema.get("type", _TYPES)
            return [schema | {"type": kind} for kind in ([given] if isinstance(given, str) else given)]
        merged = [rest | part if isinstance(part, dict) else part and rest for part in parts]
        return [each for part in merged for each in self._alternatives(part, seen)]

    def _in_any_order(self, node: dict[str, Any], member: Callable[[str, Schema], str], separator: str) -> str:
        """A rule's parameter has a bit for each listed key that is already there, the required ones first."""
        required, other = list(dict.fromkeys(node.get("required", []))), node.get("additionalProperties", True)
        listed = dict.fromkeys(required, other) | node.get("properties", {})
        members = [
            self._define(member(literal(key), value))
            for key, value in listed.items()
            if follow(value, self._definitions) is not False
        ]
        once, repeatable, rest = members[:MAX_DISTINCT], members[MAX_DISTINCT:], self._new_name()
        if other is not False or "patternProperties" in node:
            key = f"{_OTHER_KEY} & ~({' | '.join(map(literal, listed))})" if listed else _OTHER_KEY
            repeatable.append(self._define(member(self._terminal(key), other or True)))
        if not once and not repeatable:
            return '""'
        more = [f"{separator} {each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(once)]
        more += [f"{separator} {each} {rest}::_" for each in repeatable]
        first = [f"{each} {rest}::{1 << bit:#x}" for bit, each in enumerate(once)]
        first += [f"{each} {rest}::0x0" for each in repeatable]
        end = f'"" %if is_ones([0:{min(len(required), MAX_DISTINCT)}])' if required else '""'
        self.lines.append(f"{rest}::_ : {' | '.join([end, *more])}")
        return self._define(" | ".join(first if required else [*first, '""']))

    def _pair(self, key: str, schema: Schema) -> str:
        pairs, alternatives = self._call.pairs, self._alternatives(schema)
        assert pairs
        strings = [each for each in alternatives if each["type"] == "string"]
        others = [self._python_or_json(each) for each in alternatives if each["type"] != "string"]
        values = [self._unquoted(pairs.before_text, strings, pairs.after_value)] if strings else []
        # Where any text may stand, it covers the other values too.
        if others and (pairs.before_json or _ANY_TEXT not in map(_text_of, strings)):
            before, after = self._fixed(pairs.before_json or pairs.before_text), self._fixed(pairs.after_value)
            values.append(f"{before} ({' | '.join(others)}) {after}")
        return f"{self._fixed(pairs.before_key)} {key} ({' | '.join(values)})"

    def _keyword(self, key: str, schema: Schema) -> str:
        values = []
        for each in self._alternatives(schema):
            values.append(self._python_or_json(each))
            if each["type"] == "string" and "enum" in each:
                values += (literal(repr(text)) for text in each["enum"])
            elif each["type"] == "string" and _text_of(each) == _ANY_TEXT:
                values.append(r"/'([^'\\\n\r\x00]|\\[\\'\x22nrt])*'/")
            elif each["type"] == "string":
                values.append(self._terminal(rf""" "'" ({_text_of(each)} & /[^'\\\n\r\x00]*/) "'" """))
        return f'{key} "=" ({" | ".join(values)})'

    def _python_or_json(self, node: dict[str, Any]) -> str:
        """Templates print a lone boolean or null as Python does."""
        in_python = _PYTHON_CONSTANTS.get(node["type"]) if "enum" not in node else None
        return f"{self._rule(node)} | {in_python}" if in_python else self._rule(node)

    def _gemma_object(self, node: dict[str, Any]) -> str:
        members = self._in_any_order(node, lambda key, value: f'{key} ":" {self._rule(value)}', "/, ?/")
        return f'"{{" {members} "}}"'

    def _gemma_value(self, node: dict[str, Any]) -> str:
        if node["type"] == "string":
            return self._unquoted(GEMMA_QUOTE, [node], GEMMA_QUOTE)
        if "enum" in node:
            return " | ".join(self._fixed(gemma_value(value)) for value in node["enum"])
        if node["type"] == "object":
            return self._gemma_object(node)
        return self._array(node) if node["type"] == "array" else self._json(node)

    def _unquoted(self, before: str, strings: Sequence[dict[str, Any]], after: str) -> str:
        """A string that is written as it is, and ends at the first `after`."""
        closing, texts = after.strip(), [f"({_text_of(each)})" for each in strings]
        text = self._terminal(f"({' | '.join(texts)}) {without(closing)}")
        lead, tail = after.split(closing)
        if f"({_ANY_TEXT})" in texts:
            lead = ""  # any text may end in it, so the model is free to leave it out
        first, *others = split(lead + closing, self._markers)
        if isinstance(first, Marker):
            return f"{self._fixed(before)} {text} {self._fixed(after)}"
        # The lexer never goes back, so the text and what there is of the closing before a token are one lexeme.
        value, lexeme = self._new_name(), self._terminal(f"{text} {literal(first)}")
        self.lines.append(f"{value}{'' if others else '[lazy]'}: {lexeme}")
        return f"{self._fixed(before)} {value} {self._fixed((lead + closing).removeprefix(first) + tail)}"

    def _terminal(self, body: str) -> str:
        self.lines.append(f"{(name := self._new_name().upper())}: {body}")
        return name

    def _fixed(self, text: str) -> str:
        return fixed(text, self._markers)


def _text_of(node: dict[str, Any]) -> str:
    """The terminal for a string's own characters."""
    if "enum" in node:
        return " | ".join(map(literal, node["enum"]))
    parts = []
    if "pattern" in node and (pattern := for_whole_text(node["pattern"])):
        parts.append(re.sub(r"\\.|[/\n]", lambda match: {"/": r"\/", "\n": r"\n"}.get(match[0], match[0]), pattern))
    if node.keys() & {"minLength", "maxLength"}:
        parts.append(rf"(.|\n){{{node.get('minLength', 0)},{node.get('maxLength', '')}}}")
    return " & ".join(f"/{part}/" for part in parts) or _ANY_TEXT
