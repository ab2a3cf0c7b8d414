"""The chunk that nearly every token becomes: more text for one choice, encoded once with gaps for what changes."""

import random
from collections.abc import Callable
from typing import Any, cast

from msgspec.json import encode

from tokenloom.protocol.request import ChoiceDelta
from tokenloom_router.frontends.http.exchange import encode_events
from tokenloom_router.frontends.http.json_body import Json

_TEXT, _TOKENS = (random.randbytes(16).hex() for _ in range(2))  # they mark the gaps, and no name can hold one


class TextChunks:
    """For a stream whose chunks carry neither scores nor usage."""

    def __init__(self, events_of: Callable[[ChoiceDelta], list[Json]]) -> None:
        self._events_of = events_of
        self._parts: dict[int, list[bytes]] = {}  # around the gaps, for each choice that has begun

    def encode(self, delta: ChoiceDelta) -> bytes:
        parts = self._parts.get(delta.index)
        if parts and not (delta.finish_reason or delta.reasoning or delta.tool_calls):
            if len(parts) == 2:
                return encode(delta.text).join(parts)
            return b"".join((parts[0], encode(delta.text), parts[1], encode(delta.token_ids), parts[2]))
        events = encode_events(self._events_of(delta))
        if not parts:  # only now, since a choice's first chunk may hold more
            marked = encode_events(self._events_of(ChoiceDelta(delta.index, _TEXT, cast(Any, _TOKENS), (), None)))
            self._parts[delta.index] = marked.replace(encode(_TOKENS), encode(_TEXT)).split(encode(_TEXT))
        return events
