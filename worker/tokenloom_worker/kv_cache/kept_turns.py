"""Keeps the prefix of a turn that ended in a tool call cached ahead of others, until the next turn needs it.

Kept blocks count as free, and only leave the cache last. So they never take room from a request.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenloom_worker.kv_cache.block_pool import BlockKey, BlockPool

_SHARE = 0.8  # of a pool, for all turns together
_TENANT_SHARE = 0.4  # for those of one tenant, while others use the cache too
_MOST_TURNS = 4096
_MOST_ENDED = 256  # turns of which a router has yet to say how they ended


@dataclass(frozen=True, slots=True)
class _Turn:
    tenant: str
    keys: Sequence[Sequence[BlockKey]]  # by pool
    until: float


class KeptTurns:
    def __init__(self, pools: Sequence[BlockPool], seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds = seconds
        self._pools, self._clock = pools, clock
        self._ended: OrderedDict[int, _Turn] = OrderedDict()  # these two by mark, oldest first
        self._kept: OrderedDict[int, _Turn] = OrderedDict()
        # By tenant and pool: how many of its turns keep each block. Turns share blocks, such as a system prompt's.
        self._held: dict[str, list[Counter[BlockKey]]] = {}
        self._last_tenant: str | None = None
        self._shared_until = 0.0  # more than one tenant uses the cache

    def note_request(self, tenant: str) -> None:
        if self._last_tenant not in (None, tenant):
            self._shared_until = self._clock() + self.seconds
            self._trim()
        self._last_tenant = tenant

    def note_end(self, mark: int, tenant: str, keys: Sequence[Sequence[BlockKey]]) -> None:
        """Only the router reads the answer, so it says a moment later whether to keep this."""
        if not any(keys):
            return
        self._ended.pop(mark, None)
        self._ended[mark] = _Turn(tenant, keys, self._clock() + self.seconds)
        if len(self._ended) > _MOST_ENDED:
            self._ended.popitem(last=False)

    def keep(self, mark: int, previous: int) -> None:
        """In place of the turn before it. Either may be 0."""
        self.expire()
        turn = self._ended.pop(mark, None)
        self._drop(previous)
        if turn:
            self._drop(mark)
            self._kept[mark] = turn
            held = self._held.setdefault(turn.tenant, [Counter() for _ in self._pools])
            for pool, counts, keys in zip(self._pools, held, turn.keys, strict=True):
                pool.keep(keys)
                counts.update(keys)
            self._trim()

    def expire(self) -> None:
        while self._kept and next(iter(self._kept.values())).until <= self._clock():
            self._drop(next(iter(self._kept)))
        while self._ended and next(iter(self._ended.values())).until <= self._clock():
            self._ended.popitem(last=False)

    def _trim(self) -> None:
        """The tenant with the most gives way, with its latest turn. Dropping the oldest would make all miss in turn."""
        limit = _TENANT_SHARE if self._clock() < self._shared_until else _SHARE
        while self._held:
            tenant = max(self._held, key=self._share_of)
            is_full = len(self._kept) > _MOST_TURNS or any(pool.kept > _SHARE * pool.size for pool in self._pools)
            if not is_full and self._share_of(tenant) <= limit:
                return
            self._drop(next(mark for mark, turn in reversed(self._kept.items()) if turn.tenant == tenant))

    def _share_of(self, tenant: str) -> float:
        return max(len(counts) / pool.size for pool, counts in zip(self._pools, self._held[tenant], strict=True))

    def _drop(self, mark: int) -> None:
        if not (turn := self._kept.pop(mark, None)):
            return
        held = self._held[turn.tenant]
        for pool, counts, keys in zip(self._pools, held, turn.keys, strict=True):
            pool.unkeep(keys)
            for key in keys:
                if (left := counts.pop(key) - 1) > 0:
                    counts[key] = left
        if not any(held):
            del self._held[turn.tenant]
