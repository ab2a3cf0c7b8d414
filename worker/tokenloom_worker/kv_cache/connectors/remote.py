"""Moves a sequence's blocks from one worker to another: which are on their way, and how far they have come.

The sender runs the sequence as a request of its own, so it computes only what it lacks. Both ends list the same parts
in the same order, and the network carries just their bytes. Another thread does that; each field that the two threads
share has one writer, or is a deque.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.protocol.tokens import TokenRequest

STATE = 1 << 30  # in place of a cache group: the state of the recurrent layers


class Span(NamedTuple):
    """Block boundaries. The receiver has the tokens before `cached`, and will go on from `until`."""

    cached: int
    until: int


class Part(NamedTuple):
    entry: int  # in the block table; for the state, that of the last block before it
    group: int


class Piece(NamedTuple):
    """The content of the next so many parts, which are blocks, or the one state."""

    parts: int
    data: bytes
    release: Callable[[], object] = lambda: None  # tells the network's thread that its memory is free


@dataclass(eq=False)
class Export:
    """The sender's end."""

    span: Span
    notify: Callable[[], object]  # after any change that the network's thread must see
    missing: deque[Part] = field(default_factory=deque)  # yet to be computed
    pinned: deque[tuple[Part, int]] = field(default_factory=deque)  # each with its block or slot; yet to be read
    pieces: deque[Piece] = field(default_factory=deque)  # each leaves once it has been sent
    is_read: bool = False  # no more pieces will come
    failure: str = ""


@dataclass(eq=False)
class Import:
    """The receiver's end."""

    request: TokenRequest  # with the one choice
    span: Span
    places: deque[tuple[Part, int]]  # each part that is yet to be written, with its block or slot
    pieces: deque[Piece] = field(default_factory=deque)
    has_failed: bool = False
    is_closed: bool = False
    cancel: Callable[[], object] = lambda: None

    def add(self, piece: Piece) -> None:
        """From the network's thread."""
        self.pieces.append(piece)
        if self.is_closed:
            self._drop_pieces()

    def close(self) -> None:
        self.is_closed = True
        self.cancel()
        self._drop_pieces()

    def _drop_pieces(self) -> None:
        try:
            while True:
                self.pieces.popleft().release()
        except IndexError:  # either thread may take the last one
            return


@dataclass
class TransferTotals:
    received_tokens: int = 0
    sent_tokens: int = 0
    failures: int = 0  # of imports, whose tokens were then computed here


def take_alike(parts: deque[tuple[Part, int]], most: int) -> tuple[bool, Sequence[int]]:
    """The places of the next piece's parts, and whether that is the state."""
    if parts[0][0].group == STATE:
        return True, [parts.popleft()[1]]
    places: list[int] = []
    while parts and len(places) < most and parts[0][0].group != STATE:
        places.append(parts.popleft()[1])
    return False, places
