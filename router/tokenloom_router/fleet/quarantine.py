"""Remembers requests that were failed for killing workers, since clients and meshes send a failed request again."""

import hashlib
import time
from array import array
from dataclasses import replace

from tokenloom.errors import InvalidArgumentError
from tokenloom.tokens import TokenRequest

_SECONDS = 600
_MOST = 1024


class Quarantine:
    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}  # the oldest first

    def add(self, fingerprint: str, request: TokenRequest) -> None:
        self._until.setdefault(_digest(fingerprint, request), time.monotonic() + _SECONDS)

    def check(self, fingerprint: str, request: TokenRequest) -> None:
        while self._until:
            digest, until = next(iter(self._until.items()))
            if until > time.monotonic() and len(self._until) <= _MOST:
                break
            del self._until[digest]
        if self._until and _digest(fingerprint, request) in self._until:
            raise InvalidArgumentError(
                f"workers crashed one after another on a request like this one, so it is refused for {_SECONDS} s"
            )


def _digest(fingerprint: str, request: TokenRequest) -> bytes:
    """A retry draws a new seed."""
    images = [image.digest for image in request.images]
    rest = fingerprint, replace(request.sampling, seed=0), len(request.choices), request.cache_salt, request.adapter
    return hashlib.sha256(array("i", request.prompt).tobytes() + repr((rest, images)).encode()).digest()
