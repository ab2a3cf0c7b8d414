"""Reads the user's file: plain text is one document, and JSON has one in each record."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenloom.errors import StartupError, quote
from tokenloom.request import Message

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class Document:
    place: str  # for errors
    content: str | tuple[Message, ...]


def read_documents(file: str, encoding: str | None = None) -> list[Document]:
    text = _decode(file, encoding)
    if not file.lower().endswith(_JSON_SUFFIXES) and not _JSON_START.match(text):
        documents = [Document(file, text.strip())]
    else:
        documents = [Document(place, _content(record, place)) for place, record in _records(text, file)]
    if not (documents := [each for each in documents if each.content]):
        raise StartupError(f"--text is {file!r}, which holds no text")
    return documents


def _decode(file: str, encoding: str | None) -> str:
    try:
        content = Path(file).expanduser().read_bytes()
        text = content.decode(encoding or json.detect_encoding(content))
    except OSError as error:
        raise StartupError(f"--text is {file!r}, which cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        raise StartupError(
            f"--text is {file!r}, which cannot be decoded ({error}); "
            "unpack it if it is compressed, or name its encoding with --text-encoding"
        ) from None
    if "\0" in text:
        raise StartupError(f"--text is {file!r}, which is not text; give plain text or JSON Lines")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _records(text: str, file: str) -> Iterator[tuple[str, object]]:
    """JSON values one after another, so a record may span lines. An array counts as its items."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    content = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
    while found := content.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise StartupError(
                f"the record at line {line} of {file} is not valid JSON: {error.msg} at line {error.lineno}"
            ) from None
        if isinstance(value, list):
            yield from ((f"item {index} at line {line} of {file}", item) for index, item in enumerate(value, 1))
        else:
            yield f"line {line} of {file}", value


def _content(record: object, place: str) -> str | tuple[Message, ...]:
    if isinstance(record, str):
        return _text(record, place)
    if not isinstance(record, dict):
        raise StartupError(f"{place} is {quote(json.dumps(record))}, not an object with text, prompt or messages")
    key = next((key for key in ("messages", "text", "prompt") if record.get(key) is not None), None)
    if key is None:
        raise StartupError(f"{place} has none of text, prompt and messages; its keys are {quote(', '.join(record))}")
    parts = [record[key], *([record["completion"]] if key == "prompt" and record.get("completion") else [])]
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
    return Message(message["role"], "".join(_text(text, f"a content at {place}") for text in texts))


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise StartupError(f"{what} is {quote(json.dumps(value))}, not a string")
    return value.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes
