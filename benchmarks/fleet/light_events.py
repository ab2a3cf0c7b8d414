"""Reads the token ids in one stream of server-sent events, for a small part of an HTTP client's CPU time."""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from typing import cast

_TOKEN_IDS = re.compile(rb'"token_ids":\[([\d,]+)\]')


class LightEvents(asyncio.Protocol):
    def __init__(self, prompt: Sequence[int], on_tokens: Callable[[Sequence[int]], None]) -> None:
        self.ended = 0
        self._prompt, self._on_tokens = prompt, on_tokens
        self._unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        asked = {"prompt": self._prompt, "max_tokens": 60_000, "ignore_eos": True, "stream": True}
        body = json.dumps(asked | {"return_token_ids": True}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
        cast(asyncio.Transport, transport).write(head + body)

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended = 1

    def data_received(self, data: bytes) -> None:
        whole, _, self._unread = (self._unread + data).rpartition(b"\n\n")
        for ids in _TOKEN_IDS.findall(whole):
            self._on_tokens([*map(int, ids.split(b","))])
        self.ended |= b"data: [DONE]" in whole
