"""The prompts in a file for `tokenloom generate --input`: one in each line of text, or in each JSON record."""

import contextlib
import json
import math
from dataclasses import dataclass, field
from typing import Any

from tokenloom.cli.input_file import read_records
from tokenloom.cli.openai_batch import BatchRequest, is_batch, read_batch
from tokenloom.documents import Content, content_of
from tokenloom.errors import InvalidArgumentError, StartupError, quote
from tokenloom.protocol import dialects
from tokenloom.protocol.request import Message
from tokenloom.v1.inference_pb2 import GenerateRequest

_CONSTRAINTS = ("json_schema", "regex", "grammar")
_WHOLE_NUMBERS = (
    "max_tokens",
    "min_tokens",
    "n",
    "top_k",
    "seed",
    "priority",
    "reasoning_budget",
    "truncate_prompt_tokens",
)
_SWITCHES = (
    *("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"),
    *("add_generation_prompt", "continue_final_message"),
)
_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SETTINGS = (
    *(*_CONSTRAINTS, *_WHOLE_NUMBERS, *_NUMBERS, *_SWITCHES),
    *("model", "adapter", "stop", "stop_token_ids", "logit_bias", "cache_salt", "request_id"),
    *("allowed_token_ids", "bad_words", "reasoning_effort", "chat_template_kwargs", "documents"),
)
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "system_prompt": "system",
    "thinking_token_budget": "reasoning_budget",
    **{f"guided_{name.removesuffix('_schema')}": name for name in _CONSTRAINTS},
}
_KNOWN = frozenset((*_SETTINGS, *_RENAMED, "system", "response_format"))
_UNSUPPORTED = {
    **dialects.UNSUPPORTED,
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "echo"), (False,)),
    **dict.fromkeys(("guided_choice", "structured_outputs"), ([], {})),
    "best_of": (1,),
    "parallel_tool_calls": (True, False),  # there are no tools
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
}
_LABELS = ("id", "custom_id")
_NOT_TEXT = ("tools", "tool_calls", "image", "images", "image_url")


@dataclass(frozen=True)
class Entry:
    place: str
    content: Content
    settings: dict[str, Any] = field(default_factory=dict)  # they win over the flags
    labels: dict[str, Any] = field(default_factory=dict)  # the answer repeats them


def read_prompts(file: str, encoding: str | None) -> list[Entry] | list[BatchRequest]:
    """All are checked first, so that a mistake in the last line does not cost a long run."""
    found = read_records(file, encoding, "prompt")
    return read_batch(found) if is_batch(found[0][1]) else [_entry(record, place) for place, record in found]


def _entry(record: object, place: str) -> Entry:
    content = content_of(record, place, with_completion=False)
    if not isinstance(record, dict):
        return Entry(place, content)
    _check_only_text(record, content, place)
    _check_one_prompt(record, content, place)
    try:
        given, _ = dialects.translate(
            {key: each for key, each in record.items() if _is_set(each)}, _KNOWN, _UNSUPPORTED
        )
    except InvalidArgumentError as error:
        raise StartupError(f"at {place}, {error}") from None
    if (schema := _schema_of(given.pop("response_format", None), place)) is not None:
        _add(given, "json_schema", schema, "response_format", place)
    for other in _RENAMED.keys() & given.keys():
        _add(given, _RENAMED[other], given.pop(other), other, place)
    if "system" in given:
        content = _with_system(content, given.pop("system"), place)
    settings = {name: _setting(name, value, place) for name, value in given.items()}
    return Entry(place, content, settings, {name: record[name] for name in _LABELS if name in record})


def _add(given: dict[str, Any], name: str, value: object, source: str, place: str) -> None:
    if given.setdefault(name, value) != value:
        raise StartupError(f"at {place}, {source} and {name} differ; set only one")


def _schema_of(form: Any, place: str) -> object:
    """Of OpenAI's `response_format`, or llama.cpp's."""
    match form:
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case None | {"type": "text"}:
            return None
    raise StartupError(
        f"response_format at {place} is {quote(json.dumps(form))}; "
        "its type must be text, json_object, or json_schema with a json_schema.schema"
    )


def _with_system(content: Content, system: object, place: str) -> Content:
    if not isinstance(system, str):
        raise StartupError(f"system at {place} is {quote(json.dumps(system))}, not a string")
    if not system:
        return content
    opening = Message("system", system.encode(errors="replace").decode())
    messages = (Message("user", content),) if isinstance(content, str) else content
    if opening in messages:
        return messages
    if any(each.role == "system" for each in messages):
        raise StartupError(f"{place} has system, and another system message in its messages; keep only one")
    return (opening, *messages)


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))  # NaN is pandas' empty cell


def _check_only_text(record: dict[str, Any], content: Content, place: str) -> None:
    messages = [] if isinstance(content, str) else record.get("messages") or record.get("prompt") or []
    parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    if any(_is_set(each.get(key)) and each[key] for each in (record, *messages) for key in _NOT_TEXT) or any(
        isinstance(part, dict) and "text" not in part for part in parts
    ):
        raise StartupError(f"{place} has tools or images, and --input sends only text; use a client for those")


def _check_one_prompt(record: dict[str, Any], content: Content, place: str) -> None:
    """Data sets often repeat a conversation's question as `prompt`."""
    taken = [content] if isinstance(content, str) else [each.content for each in content]
    keys = [key for key in ("messages", "text", "prompt") if record.get(key)]
    for key in keys[1:]:
        if record[key] != record[keys[0]] and record[key] not in taken:
            raise StartupError(f"{place} has both {keys[0]} and {key}, and they differ; keep the one to send")


def _setting(name: str, value: Any, place: str) -> Any:
    if name in (*_WHOLE_NUMBERS, *_NUMBERS, *_SWITCHES) and isinstance(value, str):  # as from a spreadsheet
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    if name in ("json_schema", "chat_template_kwargs") and not isinstance(value, str):
        value = json.dumps(value)
    elif name == "documents":
        documents = value if isinstance(value, list) else [value]
        if not all(isinstance(each, dict) for each in documents):
            raise StartupError(f"documents at {place} must be objects, such as with a title and a text")
        value = [*map(json.dumps, documents)]
    elif name in ("stop", "bad_words") and isinstance(value, str):
        value = [value]
    elif isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:  # a larger one has lost digits
        value = int(value)  # as pandas writes a column of whole numbers with gaps
    try:
        if name == "logit_bias":
            value = {int(token): bias for token, bias in dict(value).items()}
        GenerateRequest(**{name: value})
    except (TypeError, ValueError, OverflowError):
        shown = quote(json.dumps(value))
        raise StartupError(f"{name} at {place} is {shown}, which is the wrong type or too large for it") from None
    return value
