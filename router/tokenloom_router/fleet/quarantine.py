"""Requests that may be what kills their workers. They are remembered, since clients and meshes send them again."""

import hashlib
import time
from array import array
from dataclasses import dataclass, replace

from tokenloom.errors import InvalidArgumentError
from tokenloom.tokens import TokenRequest

SUSPECT_CRASHES = 2  # one crash says nothing: every request on a worker has it
MAX_CRASHES = 3
_SECONDS = 600
_MOST = 1024


@dataclass(frozen=True, slots=True)
class Crashes:
    """In a row, with next to no tokens between them."""

    count: int = 0
    since: float = 0.0  # by time.monotonic

    def one_more(self) -> "Crashes":
        return Crashes(self.count + 1, self.since or time.monotonic())


class Quarantine:
    def __init__(self) -> None:
        self._known: dict[bytes, tuple[float, Crashes]] = {}  # each with its end, the earliest first

    def note(self, fingerprint: str, request: TokenRequest, crashes: Crashes) -> None:
        self._known.pop(digest := _digest(fingerprint, request), None)
        if crashes.count >= SUSPECT_CRASHES:
            self._known[digest] = time.monotonic() + _SECONDS, crashes

    def recall(self, fingerprint: str, request: TokenRequest) -> Crashes:
        """What an equal request has against it. Refuses one that has had all its tries."""
        while self._known:
            digest, (end, _) = next(iter(self._known.items()))
            if end > time.monotonic() and len(self._known) <= _MOST:
                break
            del self._known[digest]
        known = self._known.get(_digest(fingerprint, request)) if self._known else None
        crashes = known[1] if known else Crashes()
        if crashes.count >= MAX_CRASHES:
            raise InvalidArgumentError(
                f"workers crashed one after another on a request like this one, so it is refused for {_SECONDS} s"
            )
        return crashes


def _digest(fingerprint: str, request: TokenRequest) -> bytes:
    """A retry draws a new seed."""
    images = [image.digest for image in request.images]
    rest = fingerprint, replace(request.sampling, seed=0), len(request.choices), request.cache_salt, request.adapter
    return hashlib.sha256(
        array("i", request.prompt).tobytes() + repr((rest, images, request.grammar)).encode()
    ).digest()
