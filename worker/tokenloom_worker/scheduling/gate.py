"""Whether a request may run yet. It may have to wait for its adapter, an image, or its grammar's next mask.

Other threads prepare those. The scheduler asks here and never waits, so one request's wait holds up no other.
"""

from collections import abc
from dataclasses import dataclass, field
from typing import Protocol

from tokenloom.errors import TokenloomError
from tokenloom.protocol.tokens import AdapterVersion, TokenRequest
from tokenloom_worker.scheduling.adapter_queue import AdapterQueue, Held, Upload
from tokenloom_worker.scheduling.plan import Adaptation, AdapterTraits, Encode, Features
from tokenloom_worker.scheduling.sequence import Sequence, Tile
from tokenloom_worker.scheduling.tile_cache import TileCache

_WAIT = 0.01  # seconds; after that, new requests get their turn


class MaskSource(Protocol):
    def prepare(self, guided: abc.Sequence[Sequence], contended: bool) -> abc.Set[Sequence]:
        """Works on what these need for their next draw. Returns at once, with those that may not draw yet."""

    def wait(self, seconds: float) -> None: ...


@dataclass(frozen=True)
class Adapters:
    queue: AdapterQueue
    upload: abc.Callable[[Upload], None]  # queues it on the device, behind the plans under way
    check: abc.Callable[[TokenRequest, AdapterTraits], None]  # raises if the request does not suit its adapter


@dataclass
class News:
    """What has happened since the last plan."""

    adapted: list[tuple[Held, Adaptation]] = field(default_factory=list)  # requests that may join the queue
    failed: dict[int, TokenloomError] = field(default_factory=dict)  # by the request's key
    evicted: abc.Sequence[AdapterVersion] = ()


class Gate:
    def __init__(
        self, adapters: Adapters | None = None, tiles: TileCache | None = None, masks: MaskSource | None = None
    ) -> None:
        self.tiles, self._adapters, self._masks = tiles, adapters, masks
        self._unmasked: abc.Set[Sequence] = frozenset()

    @property
    def has_adapters(self) -> bool:
        return self._adapters is not None

    @property
    def held_choices(self) -> int:
        return self._adapters.queue.choices if self._adapters else 0

    @property
    def encodes(self) -> abc.Sequence[Encode]:
        """The tiles that the plan in the making must encode."""
        return self.tiles.encodes if self.tiles else ()

    def hold(self, held: Held) -> None:
        """Keeps a request until its adapter is on the device, since the adapter decides what its sequences are."""
        assert self._adapters
        self._adapters.queue.add(held)

    def abort(self, key: int, choice: int | None) -> None:
        """For a request that is still held."""
        if self._adapters:
            self._adapters.queue.abort(key, choice)

    def release(self, key: int) -> None:
        """For every request that ends."""
        if self._adapters:
            self._adapters.queue.release(key)

    def tiles_of(self, request: TokenRequest, adaptation: Adaptation | None) -> abc.Sequence[Tile]:
        return self.tiles.tiles_of(request, adaptation) if self.tiles else ()

    def news(self) -> News | None:
        if not (adapters := self._adapters):
            return None
        news = News()
        for held, outcome in adapters.queue.advance():
            try:
                if isinstance(outcome, TokenloomError):
                    raise outcome.with_traceback(None)
                adapters.check(held.request, outcome.traits)
                news.adapted.append((held, outcome))
            except TokenloomError as error:
                news.failed[held.key] = error
        for upload in adapters.queue.uploads:
            adapters.upload(upload)
        news.evicted = adapters.queue.evicted
        return news

    def begin_plan(self, running: abc.Sequence[Sequence]) -> dict[int, TokenloomError]:
        """Has what these need prepared. Returns the requests that cannot go on, by key."""
        guided = [each for each in running if each.guide]
        if self._masks and (guided or self._unmasked):
            self._unmasked = self._masks.prepare(guided, len({each.key for each in running}) > 1)
        failed = {each.key: error for each in self._unmasked if each.guide and (error := each.guide.error)}
        if self.tiles:
            failed |= {each.key: error for each, error in self.tiles.begin(running)}
        return failed

    def reach(self, sequence: Sequence) -> int:
        """How many tokens a step could compute for it, if it had the budget."""
        return self.tiles.reach(sequence) if self.tiles and sequence.tiles else sequence.pending

    def allow(self, sequence: Sequence, length: int) -> tuple[int, abc.Sequence[Features]]:
        """How many of its next `length` tokens may be computed now, and where their images' features are."""
        if sequence in self._unmasked:
            length = min(length, sequence.pending - 1)  # all but the one that draws
        if length < max(sequence.indivisible, 1):
            return 0, ()
        return self.tiles.supply(sequence, length) if self.tiles and sequence.tiles else (length, ())

    def wait(self) -> bool:
        """For when no step can run: waits a moment for whatever a request needs. False if none needs anything."""
        if self.tiles and self.tiles.starved:
            self.tiles.source.wait(_WAIT)
        elif self._adapters and (queue := self._adapters.queue).choices:
            queue.source.wait(0 if queue.uploads else _WAIT)
        elif self._masks and self._unmasked:
            self._masks.wait(_WAIT)
        else:
            return False
        return True
