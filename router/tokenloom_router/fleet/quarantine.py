"""Requests that may be what kills their workers. They are remembered, since clients and meshes send them again."""

import enum
import hashlib
import time
from array import array
from dataclasses import dataclass, replace

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.pooling import PoolRequest
from tokenloom.protocol.tokens import TokenRequest
from tokenloom_router.processes.peers import Peers

MAX_CRASHES = 3
MAX_SILENCES = 10
_SECONDS = 600
_MOST = 1024


class Loss(enum.Enum):
    """How a request lost its worker."""

    ORDERLY = enum.auto()  # the worker left or ended the session, or never had the request
    SILENCE = enum.auto()  # it was paused, frozen or cut off
    CRASH = enum.auto()


@dataclass(frozen=True, slots=True)
class Crashes:
    """The workers that a request has lost in a row, with next to no tokens between them."""

    count: int = 0
    silences: int = 0  # these never ban a request, since a pause of the machine looks the same
    latest: float = 0.0  # by time.monotonic
    suspect: bool = False  # whether it may be the cause

    def after(self, loss: Loss, started: bool) -> "Crashes":
        """One crash says little against a stream that was running, since every stream on a worker has it."""
        if loss is Loss.ORDERLY:
            return self
        count, silences = self.count + (loss is Loss.CRASH), self.silences + (loss is Loss.SILENCE)
        return Crashes(count, silences, time.monotonic(), count + silences > 1 or (count > 0 and not started))


class Quarantine:
    def __init__(self, peers: Peers) -> None:
        """A retry may come to any of the router's processes, so they all hear of each crash."""
        self._peers = peers
        self._known: dict[bytes, tuple[float, Crashes]] = {}  # each with its end, the earliest first
        peers.provide("crashes", self._remember)

    def note(self, fingerprint: str, request: TokenRequest | PoolRequest, crashes: Crashes) -> None:
        self._remember(digest := _digest(fingerprint, request), crashes)
        self._peers.broadcast("crashes", digest, crashes)

    def _remember(self, digest: bytes, crashes: Crashes) -> None:
        self._known.pop(digest, None)
        if crashes.count and crashes.suspect:
            self._known[digest] = time.monotonic() + _SECONDS, crashes

    def recall(self, fingerprint: str, request: TokenRequest | PoolRequest) -> Crashes:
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


def _digest(fingerprint: str, request: TokenRequest | PoolRequest) -> bytes:
    """A retry draws a new seed."""
    if isinstance(request, PoolRequest):
        return hashlib.sha256(request.token_ids + repr((fingerprint, request.lengths)).encode()).digest()
    images = [image.digest for image in request.images]
    rest = fingerprint, replace(request.sampling, seed=0), len(request.choices), request.cache_salt, request.adapter
    return hashlib.sha256(
        array("i", request.prompt).tobytes() + repr((rest, images, request.grammar)).encode()
    ).digest()
