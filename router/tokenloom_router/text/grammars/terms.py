"""Writes fixed texts, tokens and free text in Lark."""

import json
import re
from collections.abc import Iterable, Sequence

from tokenloom_router.text.tools.markers import Marker, split

ANYTHING = r"(.|\n)*"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def fixed(text: str, markers: Sequence[Marker]) -> str:
    """With these markers as their tokens."""
    pieces = split(text, markers)
    return " ".join(literal(each) if isinstance(each, str) else f"<[{each.token}]>" for each in pieces)


def escaped(text: str) -> str:
    """For a regular expression, in a spelling that every dialect takes."""
    return re.sub(r"[\\^$.*+?()[\]{}|/]", r"\\\g<0>", text).replace("\n", r"\n")


def without(text: str) -> str:
    """Goes behind a terminal, which then cannot hold this text."""
    return f"& ~/{ANYTHING}{escaped(text)}{ANYTHING}/"


def any_token_but(tokens: Iterable[int]) -> str:
    """Its mask takes no walk through the vocabulary. Terms that may stand at one place must share no token."""
    listed = ",".join(map(str, sorted(set(tokens))))
    return f"<[^{listed}]>" if listed else "<[*]>"
