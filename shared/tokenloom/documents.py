"""Reads a person's file of text or of JSON records, however it was saved."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenloom.errors import StartupError, quote
from tokenloom.protocol.request import Message
from tokenloom.text_files import decode_text

Content = str | tuple[Message, ...]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def encoding_name(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise ValueError("expected the name of an encoding, such as cp1252 or gbk") from None
    return text


def read_text(file: str, flag: str, encoding: str | None = None, encoding_flag: str = "") -> str:
    """`-` is standard input. Errors name the two flags."""
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).expanduser().read_bytes()
        text = decode_text(content, encoding)
    except OSError as error:
        raise StartupError(f"{flag} is {file!r}, which cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        advice = f"name its encoding with {encoding_flag}" if encoding_flag else "save it as UTF-8"
        raise StartupError(
            f"{flag} is {file!r}, which cannot be decoded ({error}); unpack it if it is compressed, or {advice}"
        ) from None
    if "\0" in text:
        raise StartupError(f"{flag} is {file!r}, which is not text; give plain text or JSON Lines")
    return text


def holds_json(text: str, file: str) -> bool:
    return file.lower().endswith(_JSON_SUFFIXES) or bool(_JSON_START.match(text))


def records(text: str, file: str) -> Iterator[tuple[str, object]]:
    """JSON values one after another, so a record may span lines. An array counts as its items."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    content = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
    while found := content.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise StartupError(f"the record at line {line} of {file} is nested too deeply") from None
        except json.JSONDecodeError as error:
            raise StartupError(
                f"the record at line {line} of {file} is not valid JSON: {error.msg} at line {error.lineno}"
            ) from None
        if isinstance(value, list):
            yield from ((f"item {index} at line {line} of {file}", item) for index, item in enumerate(value, 1))
        else:
            yield f"line {line} of {file}", value


def content_of(record: object, place: str, with_completion: bool) -> Content:
    if isinstance(record, str):
        return _text(record, place)
    if not isinstance(record, dict):
        raise StartupError(f"{place} is {quote(json.dumps(record))}, not an object with text, prompt or messages")
    key = next((key for key in ("messages", "text", "prompt") if record.get(key) is not None), None)
    if key is None:
        keys = ", ".join(f"{name} (null)" if value is None else name for name, value in record.items())
        raise StartupError(f"{place} has none of text, prompt and messages; its keys are {quote(keys)}")
    parts = [
        record[key],
        *([record["completion"]] if with_completion and key == "prompt" and record.get("completion") else []),
    ]
    if key == "text" or (key == "prompt" and isinstance(record[key], str)):
        return "".join(_text(part, f"the {key} at {place}") for part in parts)
    if not all(isinstance(part, list) for part in parts):
        raise StartupError(f"the {key} at {place} must be a list of objects, each with a role and a content")
    return tuple(_message(message, place) for part in parts for message in part)


def _message(message: object, place: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise StartupError(f"a message at {place} is {quote(json.dumps(message))}, which has no role")
    if "content" not in message and "tool_calls" not in message:
        raise StartupError(f"a message at {place} has no content; its keys are {quote(', '.join(message))}")
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text", "") if isinstance(part, dict) else part for part in parts)
    name = _text(message.get("name") or "", f"a message's name at {place}")
    reasoning = _text(message.get("reasoning_content") or message.get("reasoning") or "", f"a reasoning at {place}")
    said = "".join(_text(text, f"a content at {place}") for text in texts)
    return Message(message["role"], said, name=name, reasoning=reasoning)


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise StartupError(f"{what} is {quote(json.dumps(value))}, not a string")
    return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes
