"""Which image tiles each step encodes, and which slots of the encoder cache hold the features that it reads."""

from collections import OrderedDict, abc
from dataclasses import dataclass
from typing import Protocol

from tokenloom.errors import InvalidArgumentError, TokenloomError
from tokenloom.protocol.images import ImageRule, PlacedImage
from tokenloom.protocol.tokens import TokenRequest
from tokenloom_worker.kv_cache.block_pool import hash_block
from tokenloom_worker.scheduling.plan import Adaptation, Encode, Features, Grid, Pixels
from tokenloom_worker.scheduling.sequence import Sequence, Tile


class TileSource(Protocol):
    def prepare(self, wanted: abc.Iterable[PlacedImage]) -> abc.Mapping[bytes, abc.Sequence[Pixels] | TokenloomError]:
        """Works on the first few, and forgets all others. Returns at once, with those that are done, by digest."""

    def wait(self, seconds: float) -> None: ...


@dataclass(frozen=True)
class TileLayout:
    rule: ImageRule
    slot_tokens: int  # a tile takes as many slots as it needs
    bidirectional: bool = False  # a tile's tokens see each other
    gridded: bool = False  # they are rotated by their row and column


class TileCache:
    """A slot is held only while one plan is made. Plans run in order, so the next may overwrite any.

    Hence the first sequence in a plan always finds room, and a cache of the largest tile serves any request.
    """

    def __init__(self, slots: int, layout: TileLayout, tiles_per_step: int, source: TileSource) -> None:
        self.size, self.layout, self.tiles_per_step, self.source = slots, layout, tiles_per_step, source
        self.hits = self.encoded = 0
        self._blank = list(reversed(range(slots)))
        self._slots: OrderedDict[bytes, list[int]] = OrderedDict()  # by key, least recently used first
        self._ready: abc.Mapping[bytes, abc.Sequence[Pixels] | TokenloomError] = {}
        # Of the plan that is being made:
        self.encodes: list[Encode] = []
        self.starved = False  # a sequence waits for an image to be decoded
        self._read: set[bytes] = set()

    @property
    def capacity(self) -> int:
        """In tiles of the largest size."""
        return self.size // -(-self.layout.rule.tile_tokens // self.layout.slot_tokens)

    @property
    def usage(self) -> float:
        return 1 - len(self._blank) / self.size

    def tiles_of(self, request: TokenRequest, adaptation: Adaptation | None) -> list[Tile]:
        tiles, layout, virtual = [], self.layout, adaptation.traits.virtual if adaptation else 0
        tower = adaptation.version.digest if adaptation and adaptation.tower else ""
        salt = f"{tower} {request.cache_salt}".encode()
        for image in request.images:
            for number, place in enumerate(image.tile_starts):
                start, key = virtual + place, hash_block(image.digest, [number, *image.token_grid], salt)
                end = start + layout.rule.tokens_of(image.token_grid)
                grid = Grid(start, *image.token_grid) if layout.gridded else None
                tiles.append(Tile(start, end, key, image, number, layout.bidirectional, grid))
        return tiles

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
            elif tiles is not None and (own := [*tiles[0].token_grid]) != (given := [*tile.image.token_grid]):
                error = InvalidArgumentError(f"an image is a grid of {own} tokens, but its prompt has one of {given}")
                failed[sequence.key] = sequence, error
        return list(failed.values())

    def reach(self, sequence: Sequence) -> int:
        """How many of its pending tokens one step could compute."""
        lacking = [tile for tile in sequence.tiles_ahead() if tile.key not in self._slots][self.tiles_per_step :]
        supplied = max(lacking[0].start - sequence.planned, 0) if lacking else sequence.pending
        return min(supplied, sequence.contiguous)

    def supply(self, sequence: Sequence, length: int) -> tuple[int, list[Features]]:
        """Shortens a slice to the tokens whose features this step can have, and says where those are."""
        start, length = sequence.planned, min(length, sequence.contiguous)
        features: list[Features] = []
        for tile in sequence.tiles_ahead():
            first, end = max(tile.start, start), min(tile.end, start + length)
            if first >= end:
                break
            if tile.key in self._slots:
                self._slots.move_to_end(tile.key)
                self.hits += first == tile.start
            elif not self._encode(tile, sequence.adaptation):
                return first - start, features
            self._read.add(tile.key)
            size = self.layout.slot_tokens
            for at, slot in zip(range(tile.start, end, size), self._slots[tile.key], strict=False):
                if (low := max(at, first)) < (high := min(at + size, end)):
                    features.append(Features(low - start, slot * size + low - at, high - low))
        return length, features

    def retract(self, keys: abc.Iterable[bytes]) -> None:
        self._blank += [slot for key in keys for slot in self._slots.pop(key, ())]

    def _encode(self, tile: Tile, adaptation: Adaptation | None) -> bool:
        tiles = self._ready.get(tile.image.digest)
        self.starved |= tiles is None
        count = -(-(tile.end - tile.start) // self.layout.slot_tokens)
        room = self.size - sum(len(self._slots[key]) for key in self._read)
        full = len(self.encodes) == self.tiles_per_step or count > room
        if full or tiles is None or isinstance(tiles, TokenloomError):
            return False
        while len(self._blank) < count:  # those that this plan reads are the most recently used, so they stay
            self._blank += self._slots.popitem(last=False)[1]
        slots = self._slots[tile.key] = [self._blank.pop() for _ in range(count)]
        self.encodes.append(Encode(tile.key, slots, tiles[tile.number], adaptation.tower if adaptation else None))
        self.encoded += 1
        return True
