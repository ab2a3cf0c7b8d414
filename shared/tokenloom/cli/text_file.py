"""The texts in a file for `tokenloom embed` and `rerank`: one in each line, or in each JSON record."""

import json
from typing import Any, NamedTuple

from tokenloom.documents import holds_json, read_text, records
from tokenloom.errors import StartupError, quote


class Text(NamedTuple):
    place: str
    text: str
    record: dict[str, Any]  # the answer repeats it


def read_texts(file: str, encoding: str | None, key: str) -> list[Text]:
    """All are checked first, so that a mistake in the last line does not cost a long run."""
    if file.lower().endswith((".csv", ".tsv")):
        raise StartupError(f"--input is {file!r}, a table; save the texts one a line, or as JSON Lines")
    content = read_text(file, "--input", encoding, "--input-encoding")
    name = "standard input" if file == "-" else file
    if holds_json(content, file):
        found = list(records(content, name))
    else:
        lines = (line.lstrip("\ufeff").strip() for line in content.split("\n"))
        found = [(f"line {number} of {name}", line) for number, line in enumerate(lines, 1) if line]
    if not found:
        raise StartupError(f"--input is {file!r}, which holds no text")
    return [_text(record if isinstance(record, dict) else {key: record}, key, place) for place, record in found]


def _text(record: dict[str, Any], key: str, place: str) -> Text:
    if key not in record:
        raise StartupError(f"{place} has no {key}; its keys are {quote(', '.join(record))}, so give --text-key")
    if not isinstance(text := record[key], str):
        raise StartupError(f"the {key} at {place} is {quote(json.dumps(text))}, not a string")
    return Text(place, text.encode(errors="replace").decode(), record)  # JSON can spell half a surrogate pair
