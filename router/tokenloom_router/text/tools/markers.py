"""The markers in an answer that a tokenizer has as single tokens."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokenloom_router.text.tokenizers.tokenizer import Tokenizer

_LOOKS_LIKE_ONE = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]|◁[^▷]+▷|\uff5cDSML\uff5c")


class Marker(NamedTuple):
    text: str
    token: int
    hidden: bool = True  # it is a special token, which adds nothing to the text


def find_markers(texts: Iterable[str], tokenizer: Tokenizer) -> tuple[Marker, ...]:
    added, found = {token.id for token in tokenizer.added}, []
    for text in sorted(set(_LOOKS_LIKE_ONE.findall(" ".join(texts)))):
        for token in tokenizer.encode(text, False)[-1:]:
            hidden = not tokenizer.token_bytes(token)
            if (hidden or token in added) and tokenizer.decode([token], False).strip() == text:
                found.append(Marker(text, token, hidden))
    return tuple(found)


def split(text: str, markers: Sequence[Marker]) -> list[str | Marker]:
    """Into these markers, and the texts between them."""
    by_text = {marker.text: marker for marker in markers}
    pieces = re.split(f"({'|'.join(map(re.escape, by_text)) or '(?!)'})", text)
    return [by_text.get(piece, piece) for piece in pieces if piece]


def first_marker(text: str, markers: Sequence[Marker]) -> Marker | None:
    return next((piece for piece in split(text, markers) if isinstance(piece, Marker)), None)
