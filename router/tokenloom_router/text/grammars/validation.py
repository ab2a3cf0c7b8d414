"""Checks a schema, and an answer against it, with the `jsonschema_rs` library."""

import functools
import json
from decimal import Decimal
from typing import Any

import jsonschema_rs

from tokenloom.errors import quote
from tokenloom_router.text.grammars.schema import SchemaError

_MAX_REASON_CHARACTERS = 300


def check_schema(schema: dict[str, Any]) -> None:
    try:
        _validator(json.dumps(schema))
    except jsonschema_rs.ValidationError as error:
        raise SchemaError(_reason(error), error.instance_path) from None


def fault_in(answer: str, schema: str) -> str:
    """`schema` is the JSON of one that passed `check_schema`. Empty if the answer fits it."""
    try:
        _validator(schema).validate(json.loads(answer, parse_float=Decimal))
    except jsonschema_rs.ValidationError as error:
        return f"at {quote('/'.join(['#', *map(str, error.instance_path)]), 200)}, {_reason(error)}"
    except ValueError as error:
        return f"it cannot be read: {error}"
    return ""


@functools.lru_cache(16)
def _validator(schema: str) -> jsonschema_rs.Validator:
    """The standard's patterns are JavaScript's. Pydantic's are Rust's, which take a few more spellings."""
    build = functools.partial(jsonschema_rs.Draft202012Validator, schema, validate_formats=True, offline=True)
    try:
        return build()
    except jsonschema_rs.ValidationError:
        return build(pattern_options=jsonschema_rs.FancyRegexOptions(syntax="engine"))


def _reason(error: jsonschema_rs.ValidationError) -> str:
    """The library starts with the value, which may be long, and ends with the rule."""
    text, half = error.message, _MAX_REASON_CHARACTERS // 2
    return text if len(text) <= _MAX_REASON_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
