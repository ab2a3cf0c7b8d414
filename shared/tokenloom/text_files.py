"""Turns the bytes of a file that a person saved into text. Every reader of such a file goes through here."""

import io
import json


def decode_text(content: bytes, encoding: str | None = None, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Any line end becomes \\n. Raises UnicodeError."""
    return io.TextIOWrapper(io.BytesIO(content), encoding or json.detect_encoding(content), errors).read()
