"""Reads an answer that is still arriving.

A reading is a generator that goes a character at a time and pauses when it runs out, so the result cannot depend on
how the text was split.
"""

from collections.abc import Generator
from typing import TypeVar

from tokenloom_router.text.tools.markers import Marker

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = (" ", "\t", "\r", "\n")


class Cursor:
    def __init__(self) -> None:
        self.units: list[str] = []  # each a character, or a whole marker that came as a special token
        self.at = 0  # the next unit to read
        self.ended = self.cut = False  # `cut` says that a limit ended the answer
        self.ran_out = False  # whether the reading has met the end of the answer
        self.marked: dict[int, Marker] = {}  # by the unit at which each begins

    def add(self, piece: str | Marker) -> None:
        if isinstance(piece, str):
            self.units += piece
        else:
            self.marked[len(self.units)] = piece
            self.units += [piece.text] if piece.hidden else piece.text

    def text(self, start: int) -> str:
        """From there to here."""
        return "".join(unit for unit in self.units[start : self.at] if len(unit) == 1)

    def peek(self) -> Reading[str]:
        """Empty at the end of the answer."""
        while self.at == len(self.units):
            if self.ended:
                self.ran_out = True
                return ""
            yield
        return self.units[self.at]

    def take(self, literal: str, token: Marker | None = None) -> Reading[bool]:
        """Passes `literal` if that comes next. Its markers may be spelled out, but for `token`."""
        start, rest = self.at, literal
        while rest:
            unit = yield from self.peek()
            is_spelled = token and rest.startswith(token.text) and self.marked.get(self.at) != token
            if not unit or not rest.startswith(unit) or is_spelled:
                self.at = start
                return False
            self.at, rest = self.at + 1, rest[len(unit) :]
        return True

    def next(self, literal: str) -> Reading[bool]:
        """Passes white space, and then `literal` if that comes next, with any white space in place of its own."""
        yield from self.skip_space()
        start = self.at
        for word in literal.split():
            yield from self.skip_space()
            if not (yield from self.take(word)):
                self.at = start
                return False
        return True

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()) in _SPACE:
            self.at += 1
