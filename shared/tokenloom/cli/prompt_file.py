"""The prompts in a file for `tokenloom generate --input`: one in each line of text, or in each JSON record."""

import contextlib
import json
import math
from dataclasses import dataclass, field, fields
from typing import Any

from tokenloom.cli.asking import Settings
from tokenloom.documents import Content, content_of, holds_json, read_text, records
from tokenloom.errors import StartupError, quote
from tokenloom.v1.inference_pb2 import GenerateRequest

_SETTINGS = (*(each.name for each in fields(Settings)), "json_schema", "regex", "grammar")
_NUMBERS = ("max_tokens", "temperature", "top_p", "top_k", "seed")
_LABELS = ("id", "custom_id")


@dataclass(frozen=True)
class Entry:
    place: str
    content: Content
    settings: dict[str, Any] = field(default_factory=dict)  # they win over the flags
    labels: dict[str, Any] = field(default_factory=dict)  # the answer repeats them


def read_prompts(file: str, encoding: str | None) -> list[Entry]:
    """All are checked first, so that a mistake in the last line does not cost a long run."""
    if file.lower().endswith((".csv", ".tsv")):
        raise StartupError(f"--input is {file!r}, a table; save the prompts as text, one a line, or as JSON Lines")
    text = read_text(file, "--input", encoding, "--input-encoding")
    name = "standard input" if file == "-" else file
    if holds_json(text, file):
        entries = [_entry(record, place) for place, record in records(text, name)]
    else:
        lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
        entries = [Entry(f"line {number} of {name}", line) for number, line in enumerate(lines, 1) if line]
    if not entries:
        raise StartupError(f"--input is {file!r}, which holds no prompt")
    return entries


def _entry(record: object, place: str) -> Entry:
    content = content_of(record, place, with_completion=False)
    if not isinstance(record, dict):
        return Entry(place, content)
    if not isinstance(content, str):
        _check_only_text(record, place)
    settings = {name: _setting(name, record[name], place) for name in _SETTINGS if _is_set(record.get(name))}
    return Entry(place, content, settings, {name: record[name] for name in _LABELS if name in record})


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))  # NaN is pandas' empty cell


def _check_only_text(record: dict[str, Any], place: str) -> None:
    messages = record.get("messages") or record.get("prompt") or []
    parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    if (
        record.get("tools")
        or any(each.get("tool_calls") or each.get("images") for each in messages)
        or any(isinstance(part, dict) and "text" not in part for part in parts)
    ):
        raise StartupError(f"{place} has tools or images, and --input sends only text; use a client for those")


def _setting(name: str, value: Any, place: str) -> Any:
    if name in _NUMBERS and isinstance(value, str):  # as from a spreadsheet
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if name == "json_schema" and not isinstance(value, str):
        value = json.dumps(value)
    elif name == "stop" and isinstance(value, str):
        value = [value]
    elif isinstance(value, float) and value.is_integer():  # as pandas writes a column of whole numbers with gaps
        value = int(value)
    try:
        GenerateRequest(**{name: value})
    except (TypeError, ValueError, OverflowError):
        shown = quote(json.dumps(value))
        raise StartupError(f"{name} at {place} is {shown}, which is the wrong type or too large for it") from None
    return value
