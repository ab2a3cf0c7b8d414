"""From JSON Schemas to grammars and checks. The oracles are Pydantic and Python's `jsonschema` and `re`.

`zod_schemas.json` holds what zod 4.6.7 and zod-to-json-schema 3.25.2 write for an object with one property, `v`.
"""

import asyncio
import datetime
import decimal
import enum
import functools
import json
import random
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from tests.support.tool_templates import card_with
from tokenloom.errors import InvalidArgumentError, SchemaViolationError
from tokenloom.protocol.request import ChoiceDelta, ToolCall
from tokenloom.protocol.tokens import FinishReason
from tokenloom_router.pipeline.constraints import Grammars
from tokenloom_router.text.grammars.compiler import compile_constraint
from tokenloom_router.text.grammars.constraint import Constraint, NamedSchema
from tokenloom_router.text.grammars.patterns import FORMAT_PATTERNS, integer_range
from tokenloom_router.text.grammars.validation import fault_in
from tokenloom_worker.grammars.vocabulary import open_vocabulary

BIG = 1234567890123456789
CARD = card_with("tagged", special=False)
VOCABULARY, TOKENIZER = open_vocabulary(CARD), Tokenizer.from_str(CARD.tokenizer)
CLOSERS = {TOKENIZER.token_to_id(each) for each in '"]},z'}
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())


class Shape:
    def __init__(self, schema):
        self.compiled = compile_constraint(Constraint.of("json_schema", json.dumps(schema)))
        assert not self.compiled.fault
        self.start = LLMatcher(VOCABULARY, self.compiled.grammar, log_level=0)

    def allows(self, value):
        matcher, text = self.start.deep_copy(), json.dumps(value, ensure_ascii=False)
        return matcher.consume_tokens(TOKENIZER.encode(text, add_special_tokens=False).ids) and matcher.is_accepting()

    def passes(self, text):
        return not any(fault_in(text, each.text) for each in self.compiled.checks)

    def answers(self, count=12):
        """Random walks through the grammar that end and pass the check, as a client would get them."""
        texts = [text for seed in range(count) if (text := self._walk(random.Random(seed))) and self.passes(text)]
        assert texts
        return texts

    def _walk(self, draw):
        matcher, tokens = self.start.deep_copy(), []
        while not matcher.is_stopped() and len(tokens) < 400:
            bits = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not matcher.is_error(), matcher.get_error()
            allowed = [token for token in range(CARD.vocab_size) if bits >> token & 1]
            closing = [token for token in allowed if token in CLOSERS] if draw.random() < 0.2 else []
            tokens.append(draw.choice(closing or allowed))
            matcher.consume_token(tokens[-1])
        return TOKENIZER.decode(tokens) if matcher.is_stopped() else None


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: bool = True


class Pack(BaseModel):
    kind: Literal["pack"] = "pack"
    members: "list[Pet]" = Field([], max_length=1)


class Node(BaseModel):
    id: Literal[BIG]
    label: bool | None = None
    next: "Node | None" = None


Pet = Annotated[Cat | Pack, Field(discriminator="kind")]
LIMIT = sys.float_info.max


def matching(pattern):
    return Annotated[str, Field(pattern=re.compile(pattern))]


# A type, and a value of it that the grammar must allow.
PYDANTIC = {
    "set": (set[str], ["b", "a"]),
    "set of an enum": (Annotated[set[Colour], Field(min_length=1)], ["blue", "red"]),
    "UUID4": (pydantic.UUID4, "9f1c2a6e-5b7d-4c3a-8e21-0123456789ab"),
    "Path": (Path, "/etc/hosts"),
    "bytes": (bytes, "abc"),
    "Base64Bytes": (pydantic.Base64Bytes, "YQ=="),
    "SecretStr": (pydantic.SecretStr, "x"),
    "dict by enum": (dict[Colour, int], {"blue": 1}),
    "dict by literal": (dict[Literal["a", "b"], bool], {"a": True, "b": False}),
    "dict by date": (dict[datetime.date, bool], {"2024-02-29": True}),
    "dict by pattern": (dict[Annotated[str, Field(pattern="^k[0-9]$")], bool], {"k1": True}),
    "dict by length": (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"ab": True}),
    "tagged union": (Pet, {"kind": "pack", "members": [{"kind": "cat"}]}),
    "limits of a double": (Annotated[float, Field(ge=-LIMIT, le=LIMIT)], 6.02e23),
    "tiny bound": (Annotated[float, Field(gt=5e-324, lt=1)], 0.5),
    "uint64": (Annotated[int, Field(ge=0, lt=2**64)], 2**64 - 1),
    "narrow and large": (Annotated[int, Field(gt=BIG, le=BIG + 3)] | None, BIG + 1),
    "large literals": (tuple[Literal[BIG, -BIG - 2], bool], [-BIG - 2, True]),
    "large in a map": (dict[str, list[Literal[BIG]]], {"a": [BIG, BIG], "b": []}),
    "large and recursive": (Node, {"id": BIG, "next": {"id": BIG, "label": None}}),
    "a decimal's pattern": (matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "1.50"),
    "datetime": (datetime.datetime, "2000-02-29T23:59:59.5+01:00"),
    "word boundaries": (Annotated[matching(r"\b(cat|dog)\b"), Field(max_length=6)], "a cat!"),
    "anchored boundaries": (matching(r"^\b[a-z]{2}\b \b[0-9]\b\Z"), "ab 1"),
    "look-ahead": (matching(r"^(?=.*[A-Z])(?=.*[0-9])[A-Za-z0-9]{4,8}$"), "ab1C"),
    "negative look-ahead": (matching(r"^(?!a)[ab]{,2}c(?<!bbc)$"), "bac"),
    "backreference": (matching(r"^(a?)b\1$"), "aba"),
}


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_takes_every_answer_to_its_own_schema(name):
    kind, example = PYDANTIC[name]
    model = pydantic.create_model("Answer", v=(kind, ...))
    shape = Shape(schema := model.model_json_schema())
    assert shape.allows({"v": example})
    assert shape.passes(json.dumps({"v": example}))
    for text in shape.answers(60 if name == "backreference" else 12):
        model.model_validate_json(text)
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("name", ZOD)
def test_every_answer_to_a_schema_from_zod_fits_it(name, monkeypatch):
    monkeypatch.setattr(jsonschema._keywords, "re", regex)  # it has JavaScript's \p{...}
    exactly = functools.partial(json.loads, parse_float=decimal.Decimal if "step" in name else float)
    schema = exactly(json.dumps(ZOD[name]))
    kind = jsonschema.Draft4Validator if "OpenAPI" in name else jsonschema.validators.validator_for(schema)
    for text in Shape(ZOD[name]).answers(6):
        kind(schema).validate(exactly(text))


@pytest.mark.parametrize("number", [BIG, -BIG, 2**53 + 1, 10**40 + 1, 0.30000000000000004, 1e22, 2.5e-9])
def test_a_number_in_a_schema_comes_out_as_it_went_in(number):
    for schema, value in (
        ({"const": number}, number),
        ({"type": "array", "items": {"enum": [number]}, "minItems": 1, "maxItems": 1}, [number]),
        ({"const": {"a": [number, "é"]}}, {"a": [number, "é"]}),
    ):
        assert [json.loads(text) for text in Shape(schema).answers(2)] == [value, value]


def test_a_large_number_among_many_definitions_does_not_multiply_the_grammar():
    def links(start):
        return {f"p{step}": {"$ref": f"#/$defs/d{(start + step) % 300}"} for step in (1, 2, 3)}

    definitions = {f"d{n}": {"type": "object", "properties": links(n)} for n in range(300)}
    schema = {"properties": {"id": {"const": BIG}, **links(0)}, "additionalProperties": True, "$defs": definitions}
    shape = Shape(schema)
    assert len(shape.compiled.grammar) < 10 * len(json.dumps(schema))
    assert shape.allows({"id": BIG, "p2": {"p1": {}}, "more": 1})


bounds = st.none() | st.integers(-(10**25), 10**25) | st.integers(-150, 150)


@given(low=bounds, high=bounds, probe=st.integers(-(10**26), 10**26))
def test_an_integer_range_matches_its_members_and_no_others(low, high, probe):
    pattern = integer_range(low, high)
    for number in (probe, *(centre + step for centre in (low or 0, high or 0, 0) for step in range(-11, 12))):
        inside = (low is None or low <= number) and (high is None or number <= high)
        assert bool(re.fullmatch(pattern, str(number))) == inside


def test_the_pattern_for_dates_knows_the_calendar():
    for year in (0, 1, 4, 1900, 2000, 2023, 2024, 9999):
        for text in (f"{year:04}-{month:02}-{day:02}" for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)):
            try:
                real = bool(datetime.date.fromisoformat(text))
            except ValueError:
                real = False
            assert bool(re.match(FORMAT_PATTERNS["date"], text)) == real


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"not": {"const": 1}}, 2, 1),
        ({"oneOf": [{"type": "integer"}, {"minimum": 5}]}, 1, 7),
        ({"if": {"type": "string"}, "then": {"const": "a"}}, "a", "b"),
        ({"contains": {"const": 1}}, [2, 1], [2]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, {"a": 1, "c": 2}, {"a": 1}),
        ({"patternProperties": {"^a": {"type": "integer"}, "b$": {"minimum": 3}}}, {"ab": 3}, {"ab": 1}),
        ({"type": "integer", "multipleOf": 2**40}, 2**41, 2**40 + 1),
        ({"type": "integer", "maximum": 2**64, "multipleOf": 3}, 2**64 - 1, 2**64),
        ({"type": "string", "format": "json-pointer"}, "/a", "a"),
        ({"allOf": [{"maximum": BIG}, {"type": "integer"}]}, BIG, BIG + 1),
        ({"anyOf": [{"type": "integer", "maximum": BIG}, {"allOf": [False]}]}, BIG, BIG + 1),
        ({"type": "array", "items": {"$ref": "#", "maxItems": 1}}, [[], [[]]], [[[], []]]),
    ],
)
def test_what_a_grammar_cannot_enforce_is_checked_afterwards(schema, good, bad):
    shape = Shape(schema)
    assert shape.allows(good)
    assert shape.passes(json.dumps(good))
    assert not shape.passes(json.dumps(bad))


@pytest.mark.parametrize(
    "idle",
    [
        {"uniqueItems": False, "deprecated": True, "examples": {}, "description": None, "maxLength": None},
        {"$schema": "https://example.com/own", "$id": "https://example.com/a#", "x-order": 1, "required": True},
        {"$defs": {"unused": {"type": "shoe"}}, "contentSchema": {"not": {}}, "discriminator": {"propertyName": "a"}},
        {"format": "shoe", "propertyNames": {"type": "string"}, "allOf": [], "if": {}, "minContains": 0},
        {"maxLength": 2**53, "maximum": LIMIT, "minItems": 0.0},
    ],
)
def test_keywords_that_constrain_nothing_are_not_refused(idle):
    shape = Shape({"type": "string", **idle})
    assert (shape.allows("a"), shape.allows(1), shape.passes('"a"')) == (True, False, True)


def test_an_object_gets_unlisted_properties_only_if_its_schema_asks_for_them():
    listed, more = {"type": "object", "properties": {"a": {}}}, {"a": 1, "b": 2}
    assert not Shape({"items": listed}).allows([more])
    for asking in ({"additionalProperties": True}, {"required": ["b"]}, {"allOf": [{"properties": {"b": {}}}]}):
        assert Shape(listed | asking).allows(more)
    assert Shape({"type": "object"}).allows(more)


def test_references_by_anchor_and_by_id_are_followed():
    parts = {"a": {"$anchor": "yes", "const": True}, "b": {"$id": "no.json", "const": False}}
    items = [{"$ref": "#yes"}, {"$ref": "no.json"}, {"$ref": "#/prefixItems/0"}]
    schema = {"type": "array", "$defs": parts, "prefixItems": items, "items": False, "minItems": 3}
    assert json.loads(Shape(schema | {"$id": "https://example.com/x.json"}).answers(1)[0]) == [True, False, True]


def tool_constraint(schema):
    return Constraint("tools", "start: a", (NamedSchema("a", json.dumps(schema), "tools[3].parameters", "save"),))


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        ({"type": "strin"}, "at '#/$defs/Pet/properties/age/type'"),
        ({"type": "string", "pattern": "(a"}, "at '#/$defs/Pet/properties/age/pattern'"),
        ({"$ref": "https://example.invalid/age"}, "at '#/$defs/Pet/properties/age', $ref is"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "at '#/$defs/Pet/properties/age', 'Unsatisfiable"),
    ],
)
def test_a_refusal_names_the_tool_and_the_place_and_shows_no_grammar(inner, reason):
    pet = {"type": "object", "properties": {"age": inner}, "required": ["age"]}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/Pet"}}, "required": ["a"], "$defs": {"Pet": pet}}
    with pytest.raises(InvalidArgumentError) as raised:
        asyncio.run(GRAMMARS.compile(tool_constraint(schema)))
    assert str(raised.value).startswith(f"the parameters of the tool 'save' cannot be enforced: {reason}")
    assert not re.search("%json|start:", str(raised.value))
    assert raised.value.param == "tools[3].parameters"


GRAMMARS = Grammars()


async def finish(schema, *arguments, reason=FinishReason.TOOL_CALLS):
    _, check = await GRAMMARS.compile(tool_constraint(schema))
    for number, text in enumerate(arguments):
        call = ToolCall("", "" if number else "save", text)
        await check.see([ChoiceDelta(0, "", [5], [], reason if number == len(arguments) - 1 else None, [call])])


def test_a_streamed_call_is_checked_whole_unless_it_was_cut_off():
    schema = {"properties": {"tags": {"uniqueItems": True}}}
    asyncio.run(finish(schema, '{"tags": [1, ', "2]}"))
    asyncio.run(finish(schema, '{"tags": [1, ', "1", reason=FinishReason.LENGTH))
    with pytest.raises(SchemaViolationError, match=r"the call of 'save' does not fit its schema: at '#/tags'"):
        asyncio.run(finish(schema, '{"tags": [1, ', "1]}"))


def test_endless_checks_are_stopped_and_hold_up_no_other():
    endless, answer = {"items": {"not": {"pattern": r"^(a+)+\1$"}}}, json.dumps(["a" * 18 + "!"] * 2000)

    async def run():
        await GRAMMARS.compile(tool_constraint(endless))
        await finish(innocent := {"uniqueItems": True}, "[1]")
        slow = [asyncio.create_task(finish(endless, answer)) for _ in range(40)]
        await asyncio.sleep(0)
        await finish(innocent, "[1]")
        assert sum(task.done() for task in slow) < 20
        with pytest.raises(InvalidArgumentError, match="checking the call of 'save' against its schema takes more"):
            await slow[0]
        for task in slow:
            task.cancel()

    asyncio.run(run())
