"""Reads sampling parameters, under vLLM's names, into the fields of a `Request`.

Triton's clients send numbers and switches as strings, and lists and objects as strings of JSON, so all forms are taken.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.dialects import ALIASES, UNSUPPORTED
from tokenloom_router.pipeline.constraints import regex_for_any_of
from tokenloom_router.pipeline.validate import MAX_LISTED_TOKENS

_DEFAULT_MAX_TOKENS = 16  # vLLM's
_MAX_JSON_CHARACTERS = 1 << 20
_ANY_OBJECT = '{"type": "object"}'


def _decoded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if len(value) > _MAX_JSON_CHARACTERS:
        raise ValueError(f"at most {_MAX_JSON_CHARACTERS} characters")
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _integer(value: Any, bits: int = 32) -> int:
    value = _decoded(value)
    if type(value) not in (int, float) or not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1) or value % 1:
        raise ValueError(f"a whole number of {bits} bits")
    return int(value)


def _number(value: Any) -> float:
    value = _decoded(value)
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise ValueError("a finite number")
    return float(value)


def _switch(value: Any) -> bool:
    value = _decoded(value.lower() if isinstance(value, str) else value)
    if value not in (False, True):
        raise ValueError("true or false")
    return bool(value)


def _text(value: Any) -> str:
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):  # JSON can spell half a character
        raise ValueError("a string of Unicode")
    return value


def _list(read: Callable[[Any], Any], value: Any) -> list[Any]:
    if not isinstance(value := _decoded(value), list) or len(value) > MAX_LISTED_TOKENS:
        raise ValueError(f"a list of up to {MAX_LISTED_TOKENS} items")
    try:
        return [read(item) for item in value]
    except ValueError as error:
        raise ValueError(f"a list in which each item is {error}") from None


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value := _decoded(value), dict) or len(value) > MAX_LISTED_TOKENS:
        raise ValueError(f"a JSON object of up to {MAX_LISTED_TOKENS} entries")
    return value


def _bias(value: Any) -> dict[int, float]:
    entries = _object(value)
    try:
        return {_integer(token): _number(bias) for token, bias in entries.items()}
    except ValueError:
        raise ValueError("an object from token ids to numbers") from None


def _choice(value: Any) -> str:
    if not (choices := _list(_text, value)):
        raise ValueError("a list of at least one string")
    return regex_for_any_of(choices)


def _schema(value: Any) -> str:
    return _text(value) if isinstance(value, str) else json.dumps(value)


# By name: the field, and what reads it. None from that leaves the field unset.
_Readers = Mapping[str, tuple[str, Callable[[Any], Any]]]
_INTEGERS = ("n", "max_tokens", "min_tokens", "logprobs", "truncate_prompt_tokens")
_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_CONSTRAINTS: _Readers = {
    "json": ("json_schema", _schema),
    "json_object": ("json_schema", lambda value: _ANY_OBJECT if _switch(value) else None),
    "regex": ("regex", _text),
    "choice": ("regex", _choice),
    "grammar": ("grammar", _text),
}
_PARAMETERS: _Readers = {
    **{name: (name, _integer) for name in _INTEGERS},
    **{name: (name, _number) for name in _NUMBERS},
    **{name: (name, _text) for name in ("cache_salt", "regex", "grammar")},
    **{f"guided_{name}": reader for name, reader in _CONSTRAINTS.items()},
    "json_schema": ("json_schema", _schema),
    "top_k": ("top_k", lambda value: 0 if (count := _integer(value)) == -1 else count),
    "seed": ("seed", lambda value: None if (seed := _integer(value, 64)) == -1 else seed),
    "stop": ("stop", lambda value: _list(_text, value) if isinstance(_decoded(value), list) else [_text(value)]),
    "stop_token_ids": ("stop_token_ids", partial(_list, _integer)),
    "allowed_token_ids": ("allowed_token_ids", partial(_list, _integer)),
    "bad_words": ("bad_words", partial(_list, _text)),
    **{name: (name, _switch) for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output")},
    "logit_bias": ("logit_bias", _bias),
    "lora_name": ("adapter", _text),
    "priority": ("priority", _integer),
}
_PARAMETERS = {**_PARAMETERS, **{alias: _PARAMETERS[name] for alias, name in ALIASES.items()}}
_CONSTRAINT_GROUPS = ("structured_outputs", "guided_decoding")
# Taken only at the value at which they do nothing.
_NEUTRAL: Mapping[str, tuple[Callable[[Any], Any], Any]] = {
    "best_of": (_integer, 1),
    "length_penalty": (_number, 1),
    **dict.fromkeys(("spaces_between_special_tokens", "detokenize"), (_switch, True)),
    **dict.fromkeys(("use_beam_search", "early_stopping"), (_switch, False)),
}


def read_parameters(given: str | Mapping[str, Any], beside: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A `max_tokens` of null means up to the context's end. Any other null is as if it were left out.

    `beside` is the request's own map of parameters. Those of ours in it count too, unless `given` has them.
    """
    ours = {*_PARAMETERS, *_NEUTRAL, *_CONSTRAINT_GROUPS, *UNSUPPORTED}
    parameters = {name: value for name, value in (beside or {}).items() if name in ours}
    parameters |= _read("sampling_parameters", _object, given)
    fields: dict[str, Any] = {} if "max_tokens" in parameters else {"default_max_tokens": _DEFAULT_MAX_TOKENS}
    sources: dict[str, str] = {}

    def take(readers: _Readers, name: str, value: Any, group: str = "") -> None:
        if name not in readers:
            known = f"it has {', '.join(readers)}" if group else "docs/reference/kserve.md lists those that are"
            raise InvalidArgumentError(
                f"sampling parameter {quote(group + name)} is not supported; {known}", param=group + name
            )
        field, reader = readers[name]
        if (value := _read(group + name, reader, value)) is not None:
            slot = "constraint" if field in ("json_schema", "regex", "grammar") else field
            if slot in sources:
                raise InvalidArgumentError(
                    f"{sources[slot]} and {group + name} are both set; at most one may be", param=group + name
                )
            fields[field], sources[slot] = value, group + name

    for name, value in _given(parameters):
        if name in _CONSTRAINT_GROUPS:
            for part, constraint in _given(_read(name, _object, value)):
                take(_CONSTRAINTS, part, constraint, f"{name}.")
        elif name not in _NEUTRAL:
            take(_PARAMETERS, name, value)
        elif _read(name, _NEUTRAL[name][0], value) != (neutral := _NEUTRAL[name][1]):
            raise InvalidArgumentError(
                f"{name} is {_shown(value)}; only {json.dumps(neutral)} is supported", param=name
            )
    return fields


def read_timeout(value: Any) -> float | None:
    """In seconds, from Triton's microseconds."""
    if (microseconds := _read("timeout", partial(_integer, bits=64), value)) < 0:
        raise InvalidArgumentError(
            f"timeout is {microseconds}; it must be a number of microseconds, from 0 up", param="timeout"
        )
    return float(microseconds / 1e6) or None


def _given(parameters: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in parameters.items() if value is not None]


def _read(name: str, reader: Callable[[Any], Any], value: Any) -> Any:
    try:
        return reader(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{name} is {_shown(value)}; it must be {error}", param=name) from None
    except RecursionError:
        raise InvalidArgumentError(f"{name} is nested too deeply", param=name) from None


def _shown(value: Any) -> str:
    try:
        return quote(value if isinstance(value, str) else json.dumps(value))
    except RecursionError:
        return "nested too deeply"
