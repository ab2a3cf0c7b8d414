"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Holds back text that may still become a stop string, so that no piece of one is ever sent."""

    def __init__(self, stops: Sequence[str], kept: Sequence[str] = ()) -> None:
        """The text ends after a stop string that is `kept`, and before any other."""
        self.matched = False
        self.stop = ""  # the one that matched
        self._stops, self._kept = stops, kept
        self._openers = frozenset(stop[:1] for stop in stops)
        self._held = ""

    def push(self, piece: str, armed: bool = True) -> str:
        """The text that is safe to send. A match that ends in a piece which is not `armed` does not count."""
        if not self._held and self._openers.isdisjoint(piece):
            return piece
        text = self._held + piece
        if armed:
            starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
            if found := min((each for each in starts if each[0] >= 0), default=None):
                earliest, self.stop = found
                self.matched, self._held = True, ""
                return text[:earliest] + (self.stop if self.stop in self._kept else "")
        safe = next((start for start in range(len(text)) if self._could_grow(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_grow(self, tail: str) -> bool:
        return any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops)
