"""Reference-counted KV blocks, found again by the hash of their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


def hash_block(parent: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Chained, so that a hash stands for the whole prefix. A collision would leak text, hence SHA-256."""
    return hashlib.sha256(parent + array("i", tokens).tobytes() + images).digest()


class BlockPool:
    """A block is in use, cached (unused, but findable until evicted), or blank."""

    def __init__(self, size: int, evicted: Callable[[int, bytes], None] | None = None) -> None:
        self.size = size
        self._evicted = evicted
        self._users = [0] * size
        # A stack, so that the memory of blocks which were never needed stays untouched.
        self._blank = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._cached)

    def users(self, block: int) -> int:
        return self._users[block]

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix of `hashes` that is present."""
        found = []
        for digest in hashes:
            if digest not in self._by_hash:
                break
            found.append(self._by_hash[digest])
        return found

    def has(self, count: int, reuse: Sequence[int] = ()) -> bool:
        return count + sum(block in self._cached for block in reuse) <= self.available

    def take(self, count: int, reuse: Sequence[int] = ()) -> list[int] | None:
        """`reuse` followed by `count` new blocks, or None if there are too few. Then nothing changes."""
        if not self.has(count, reuse):
            return None
        for block in reuse:
            self._cached.pop(block, None)
        blocks = [*reuse, *(self._blank.pop() if self._blank else self._evict() for _ in range(count))]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that it is evicted first: it is useless without those before it.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._hash_of:
                    self._cached[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Makes a full, computed block findable. If a twin got there first, this one stays private."""
        if digest not in self._by_hash:
            self._by_hash[digest] = block
            self._hash_of[block] = digest

    def retract(self, blocks: Iterable[int]) -> None:
        """Makes blocks unfindable again. None of them may be cached."""
        for block in blocks:
            if block in self._hash_of:
                del self._by_hash[self._hash_of.pop(block)]

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        if self._evicted:
            self._evicted(block, self._hash_of[block])
        self.retract([block])
        return block
