"""Marks: hashes of a prompt's prefixes, by which workers tell routers what their caches hold.

A router computes them and sends them with the request. A worker remembers as many as its cache has room for. They only
steer requests: the cache itself has hashes of its own, so a wrong mark costs time and never changes an answer.
"""

import bisect
import hashlib
import struct
from collections.abc import Sequence

from tokenloom.protocol.request import Message
from tokenloom.protocol.tokens import TokenRequest

# Each is at most a third past the one before from 192 on, so a prompt of 1,024 tokens has 11 and one of a million 40.
PREFIX_LENGTHS = (32, 64, 128, 192, *(quarters << power for power in range(6, 24) for quarters in (4, 5, 6)))


def prefix_marks(request: TokenRequest) -> list[int]:
    """One for each of `PREFIX_LENGTHS` that the prompt reaches. What keeps cached blocks apart keeps these apart."""
    prompt, marks, start = request.prompt, [], 0
    if len(prompt) < PREFIX_LENGTHS[0]:
        return []
    tokens = memoryview(struct.pack(f"<{len(prompt)}i", *prompt))
    adapter = request.adapter.digest if request.adapter else ""
    state = hashlib.blake2b(f"{adapter} {request.cache_salt}\0".encode(), digest_size=8)
    for end in PREFIX_LENGTHS[: bisect.bisect(PREFIX_LENGTHS, len(prompt))]:
        state.update(tokens[4 * start : 4 * end])
        for image in request.images:
            if start <= image.tile_starts[0] < end:
                state.update(image.digest)
        marks.append(int.from_bytes(state.digest()))
        start = end
    return marks


def turn_marks(messages: Sequence[Message], cache_salt: str) -> tuple[int, int]:
    """Marks of a conversation as it is, and as it was before its last answer. The second is 0 if it has no answer.

    The marks of prefixes are too far apart to tell short conversations behind one long system prompt from each other.
    """
    state, previous, answering = hashlib.blake2b(f"{cache_salt}\0".encode(), digest_size=8), 0, False
    for message in messages:
        if message.role == "assistant" and not answering:
            previous = int.from_bytes(state.digest())
        answering = message.role == "assistant"
        state.update(f"{message.role} {message.tool_call_id} {message.as_text()}\0".encode(errors="replace"))
    return int.from_bytes(state.digest()), previous
