"""Which image tiles each step encodes, and which slots of the encoder cache hold the features that it reads."""

from collections import OrderedDict, abc
from typing import Protocol

from tokenloom.errors import InvalidArgumentError, TokenloomError
from tokenloom.protocol.images import PlacedImage
from tokenloom_worker.scheduling.plan import Encode, Features
from tokenloom_worker.scheduling.sequence import Sequence, Tile


class TileSource(Protocol):
    def prepare(self, wanted: abc.Iterable[PlacedImage]) -> abc.Mapping[bytes, abc.Sequence[bytes] | TokenloomError]:
        """Works on the first few, and forgets all others. Returns at once, with those that are done, by digest."""

    def wait(self, seconds: float) -> None: ...


class TileCache:
    """A slot is held only while one plan is made. Plans run in order, so the next may overwrite any.

    Hence the first sequence in a plan always finds a slot, and a cache of one tile serves any request.
    """

    def __init__(self, slots: int, tile_tokens: int, tiles_per_step: int, source: TileSource) -> None:
        self.size, self.tile_tokens, self.tiles_per_step, self.source = slots, tile_tokens, tiles_per_step, source
        self.hits = self.encoded = 0
        self._blank = list(reversed(range(slots)))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by key, least recently used first
        self._ready: abc.Mapping[bytes, abc.Sequence[bytes] | TokenloomError] = {}
        # Of the plan that is being made:
        self.encodes: list[Encode] = []
        self.starved = False  # a sequence waits for an image to be decoded
        self._read: set[bytes] = set()

    @property
    def usage(self) -> float:
        return len(self._slots) / self.size

    def begin(self, running: abc.Sequence[Sequence]) -> list[tuple[Sequence, TokenloomError]]:
        """Starts a plan. Returns the sequences that cannot go on, each with the reason."""
        self.encodes, self.starved, self._read = [], False, set()
        lacking = [(each, tile) for each in running for tile in each.tiles_ahead() if tile.key not in self._slots]
        self._ready = self.source.prepare(tile.image for _, tile in lacking)
        failed = {}
        for sequence, tile in lacking:
            tiles, places = self._ready.get(tile.image.digest), len(tile.image.tile_starts)
            if isinstance(tiles, TokenloomError):
                failed[sequence.key] = sequence, tiles
            elif tiles is not None and len(tiles) != places:
                error = InvalidArgumentError(f"an image has {len(tiles)} tiles, but its prompt has room for {places}")
                failed[sequence.key] = sequence, error
        return list(failed.values())

    def reach(self, sequence: Sequence) -> int:
        """How many of its pending tokens one step could compute."""
        lacking = [tile for tile in sequence.tiles_ahead() if tile.key not in self._slots][self.tiles_per_step :]
        return max(lacking[0].start - sequence.planned, 0) if lacking else sequence.pending

    def supply(self, sequence: Sequence, length: int) -> tuple[int, list[Features]]:
        """Shortens a slice to the tokens whose features this step can have, and says where those are."""
        start = sequence.planned
        features: list[Features] = []
        for tile in sequence.tiles_ahead():
            first, end = max(tile.start, start), min(tile.end, start + length)
            if first >= end:
                break
            if tile.key in self._slots:
                self._slots.move_to_end(tile.key)
                self.hits += first == tile.start
            elif not self._encode(tile):
                return first - start, features
            self._read.add(tile.key)
            row = self._slots[tile.key] * self.tile_tokens + first - tile.start
            features.append(Features(first - start, row, end - first))
        return length, features

    def retract(self, keys: abc.Iterable[bytes]) -> None:
        self._blank += [self._slots.pop(key) for key in keys if key in self._slots]

    def _encode(self, tile: Tile) -> bool:
        tiles = self._ready.get(tile.image.digest)
        self.starved |= tiles is None
        full = len(self.encodes) == self.tiles_per_step or len(self._read) == self.size
        if full or tiles is None or isinstance(tiles, TokenloomError):
            return False
        # Those that this plan reads are the most recently used, so the oldest is not among them.
        slot = self._slots[tile.key] = self._blank.pop() if self._blank else self._slots.popitem(last=False)[1]
        self.encodes.append(Encode(tile.key, slot, tiles[tile.number]))
        self.encoded += 1
        return True
