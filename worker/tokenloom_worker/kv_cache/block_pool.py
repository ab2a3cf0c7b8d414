"""Reference-counted KV blocks, found again by the hash of their content."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

BlockKey = tuple[int, bytes]  # a cache group, and the hash of the tokens up to the block's end
BlockHash = Callable[[int], bytes]  # of a sequence's tokens up to the end of the block with this index


def hash_block(parent: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Chained, so that a hash stands for the whole prefix. A collision would leak text, hence SHA-256."""
    return hashlib.sha256(parent + array("i", tokens).tobytes() + images).digest()


class BlockPool:
    """A block is in use, cached (unused, but findable until evicted), or blank. Any group may take any block."""

    def __init__(self, size: int, evicted: Callable[[int, BlockKey], None] | None = None) -> None:
        self.size = size
        self._evicted = evicted
        self._users = [0] * size
        # A stack, so that the memory of blocks which were never needed stays untouched.
        self._blank = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cached_kept: OrderedDict[int, None] = OrderedDict()  # likewise, but evicted only after all of those
        self._kept: Counter[BlockKey] = Counter()
        self._by_key: dict[BlockKey, int] = {}
        self._key_of: dict[int, BlockKey] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._cached) + len(self._cached_kept)

    @property
    def kept(self) -> int:
        return len(self._kept)

    def users(self, block: int) -> int:
        return self._users[block]

    def find(self, key: BlockKey) -> int | None:
        return self._by_key.get(key)

    def has(self, count: int, reuse: Sequence[int] = ()) -> bool:
        """Whether `count` new blocks can be taken once those of `reuse` are shared."""
        return count + sum(not self._users[block] for block in reuse) <= self.available

    def share(self, blocks: Iterable[int]) -> None:
        """Adds a user to blocks that `find` gave."""
        for block in blocks:
            self._cached.pop(block, None)
            self._cached_kept.pop(block, None)
            self._users[block] += 1

    def take(self) -> int:
        block = self._blank.pop() if self._blank else self._evict()
        self._users[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that it is evicted first: it is useless without those before it.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._key_of:
                    self._queue_for(self._key_of[block])[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, key: BlockKey) -> None:
        """Makes a full, computed block findable. If an equal one got there first, this one stays private."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._key_of[block] = key

    def forget(self, keys: Iterable[BlockKey]) -> None:
        """Makes blocks unfindable again. Their users keep them."""
        for key in keys:
            if (block := self._by_key.pop(key, None)) is not None:
                del self._key_of[block]
                if not self._users[block]:
                    del self._queue_for(key)[block]
                    self._blank.append(block)

    def keep(self, keys: Sequence[BlockKey]) -> None:
        """These leave the cache after all others, until each call has its `unkeep`."""
        self._count_kept(keys, 1)

    def unkeep(self, keys: Sequence[BlockKey]) -> None:
        self._count_kept(keys, -1)

    def _count_kept(self, keys: Sequence[BlockKey], change: int) -> None:
        for key in reversed(keys):
            before = self._queue_for(key)
            if count := self._kept.pop(key, 0) + change:
                self._kept[key] = count
            if (block := self._by_key.get(key)) is not None and block in before:
                del before[block]
                self._queue_for(key)[block] = None

    def _queue_for(self, key: BlockKey) -> OrderedDict[int, None]:
        return self._cached_kept if key in self._kept else self._cached

    def _evict(self) -> int:
        block, _ = (self._cached or self._cached_kept).popitem(last=False)
        key = self._key_of.pop(block)
        del self._by_key[key]
        if self._evicted:
            self._evicted(block, key)
        return block
