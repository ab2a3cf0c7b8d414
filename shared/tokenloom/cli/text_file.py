"""The texts in a file for `tokenloom embed` and `rerank`: one in each line, or in each JSON record."""

import json
from typing import Any, NamedTuple

from tokenloom.cli.input_file import read_records
from tokenloom.errors import StartupError, quote


class Text(NamedTuple):
    place: str
    text: str
    record: dict[str, Any]  # the answer repeats it


def read_texts(file: str, encoding: str | None, key: str) -> list[Text]:
    """All are checked first, so that a mistake in the last line does not cost a long run."""
    found = read_records(file, encoding, "text")
    return [_text(record if isinstance(record, dict) else {key: record}, key, place) for place, record in found]


def _text(record: dict[str, Any], key: str, place: str) -> Text:
    if key not in record:
        raise StartupError(f"{place} has no {key}; its keys are {quote(', '.join(record))}, so give --text-key")
    if not isinstance(text := record[key], str):
        raise StartupError(f"the {key} at {place} is {quote(json.dumps(text))}, not a string")
    return Text(place, text.encode(errors="replace").decode(), record)  # JSON can spell half a surrogate pair
