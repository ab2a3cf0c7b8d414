"""Gives sequences slots for the state of their recurrent layers, and keeps snapshots of it for the prefix cache.

A slot holds every recurrent layer's state at one position, which is after that many tokens. A step usually overwrites
the slot that it reads. It writes another if the old state is still wanted: as a snapshot, or to go back to.

A state is as large as the keys of thousands of tokens, so few are kept. A sequence leaves a snapshot at each of its
marks, and one at the last block boundary that it has passed. That one moves along with it.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom_worker.kv_cache.block_pool import BlockHash, BlockKey, BlockPool
from tokenloom_worker.kv_cache.connectors.host import HostConnector
from tokenloom_worker.ops.state_slots import NO_SLOT

# Between steps a sequence holds one slot, and a step needs at most this many more. So with these some step can run.
_SPARE = 2
LEAST_SLOTS = 1 + _SPARE
_STRETCHES, _LEAST_STRETCH = 8, 1024  # the most in a prefix, and the fewest tokens in one


def most_sequences(slots: int) -> int:
    """That may run at once. The other slots are for snapshots, draft tokens and draws that may be made again."""
    return (2 * slots - _SPARE) // 3


class StateSlots(NamedTuple):
    """What a slice reads and writes."""

    read: int = NO_SLOT
    writes: tuple[tuple[int, int], ...] = ()  # a row, counting on into the draft tokens, and the slot for after it


NO_STATE = StateSlots()


@dataclass(eq=False, slots=True)
class States:
    """Those of one sequence, by position. Some may be written only by plans that are still outstanding."""

    block_hash: BlockHash
    marks: Collection[int] = ()
    slots: dict[int, int] = field(default_factory=dict)
    kept: set[int] = field(default_factory=set)  # those that no step may overwrite
    unpublished: set[int] = field(default_factory=set)  # snapshots that wait for their commit
    moving: BlockKey | None = None  # its latest snapshot that is at no mark


class StateManager:
    """A slot is freed only by a commit or with its sequence, so no step writes one that another of its slices reads."""

    def __init__(self, slots: int, block_size: int, host_slots: int = 0) -> None:
        self.host = HostConnector(host_slots)
        self.pool = BlockPool(slots, self.host.save if host_slots else None)
        self._block_size = block_size

    @property
    def has_spare(self) -> bool:
        """Whether `advance` is sure to succeed."""
        return self.pool.has(_SPARE)

    def longest_hit(self, block_hash: BlockHash, most: int) -> int:
        """The most blocks, up to `most`, after which there is a snapshot."""
        keys = ((blocks, (0, block_hash(blocks - 1))) for blocks in range(most, 0, -1))
        return next((blocks for blocks, key in keys if self.pool.find(key) is not None or key in self.host), 0)

    def can_open(self, block_hash: BlockHash, cached: int) -> bool:
        return not cached or self.pool.find(self._key(block_hash, cached)) is not None or self.pool.has(1)

    def open(self, block_hash: BlockHash, cached: int) -> States:
        """For a sequence that goes on from the snapshot at `cached`, or starts afresh."""
        states = States(block_hash)
        if cached:
            self._refresh(block_hash, cached // self._block_size)
            key = self._key(block_hash, cached)
            if (slot := self.pool.find(key)) is not None:
                self.pool.share([slot])
                states.kept.add(cached)
            else:
                copies = self.host.hold([key])  # before the slot is taken, since an eviction could push it out
                self.host.load(states, [slot := self.pool.take()], copies)
            states.slots[cached] = slot
        return states

    def receive(self, block_hash: BlockHash, position: int) -> States:
        """For a sequence whose state at `position` another worker will send. That becomes a snapshot."""
        states = States(block_hash, slots={position: self.pool.take()})
        self._snapshot(states, position)
        return states

    def advance(self, states: States, start: int, end: int, may_redo: bool) -> StateSlots | None:
        """For the tokens from `start` to `end`. If `may_redo`, the state before the last of them is kept too.

        None if it must wait for a commit to free some slots.
        """
        kept = {end - 1} if may_redo and end > 1 else set()
        read, positions = states.slots.get(start, NO_SLOT), {end} | kept - {start}
        overwrites = start > 0 and start not in states.kept and start not in kept
        if not self.pool.has(len(positions) - overwrites):
            return None
        states.kept |= kept
        own = [states.slots.pop(start)] if overwrites else []
        for position in sorted(positions, reverse=True):
            states.slots[position] = own.pop() if own else self.pool.take()
        boundary = end - end % self._block_size
        if boundary > start:
            for position in sorted({boundary, *(mark for mark in states.marks if start < mark <= end)}, reverse=True):
                if self.pool.has(_SPARE + 1):
                    if position not in positions:
                        states.slots[position] = self.pool.take()
                    positions.add(position)
                    self._snapshot(states, position)
        return StateSlots(read, tuple((position - 1 - start, states.slots[position]) for position in positions))

    def room_for_drafts(self, count: int) -> int:
        """For how many of so many draft tokens there are slots."""
        return max(min(count, self.pool.available - _SPARE), 0)

    def add_drafts(self, states: States, slots: StateSlots, start: int, count: int) -> StateSlots:
        """To the slice of the one token at `start`. Any may be the last that is accepted, so each writes a state."""
        writes = []
        for row in range(1, count + 1):
            position = start + row + 1
            states.slots[position] = self.pool.take()
            writes.append((row, states.slots[position]))
            if position % self._block_size == 0:
                self._snapshot(states, position)
        return StateSlots(slots.read, (*slots.writes, *writes))

    def commit(self, states: States, computed: int) -> None:
        """The first `computed` tokens are final. Snapshots enter the prefix cache, and older states are let go."""
        for position in sorted(each for each in states.unpublished if each <= computed):
            states.unpublished.remove(position)
            if self.pool.find(key := self._key(states.block_hash, position)) is None:
                self.pool.publish(states.slots[position], key)
                self.pool.forget([states.moving] if states.moving else [])
                states.moving = None if position in states.marks else key
        self._release(states, lambda position: position < computed)

    def rollback(self, states: States, computed: int) -> None:
        self._release(states, lambda position: position > computed)

    def free(self, states: States) -> None:
        self.host.cancel(states)
        self._release(states, lambda position: True)

    def uncache(self, hashes: Iterable[bytes]) -> None:
        keys = [(0, each) for each in hashes]
        self.pool.forget(keys)
        self.host.forget(keys)

    def _refresh(self, block_hash: BlockHash, blocks: int) -> None:
        """Counts a few snapshots along a prefix as used, since a template may yet rewrite a chat from far back.

        They are the first in each of a few stretches. Those double as the chat grows, so the choice stays the same.
        """
        stretch = max(1 << (blocks // _STRETCHES).bit_length(), _LEAST_STRETCH // self._block_size)
        for first in range(0, blocks - stretch, stretch):
            found = (self.pool.find((0, block_hash(index))) for index in range(first, first + stretch))
            if (slot := next((each for each in found if each is not None), None)) is not None:
                self.pool.share([slot])
                self.pool.release([slot])

    def _key(self, block_hash: BlockHash, position: int) -> BlockKey:
        return 0, block_hash(position // self._block_size - 1)

    def _snapshot(self, states: States, position: int) -> None:
        states.kept.add(position)
        states.unpublished.add(position)

    def _release(self, states: States, is_over: Callable[[int], bool]) -> None:
        for position in sorted(filter(is_over, states.slots)):  # so the earliest snapshot is evicted first
            self.pool.release([states.slots.pop(position)])
            states.kept.discard(position)
            states.unpublished.discard(position)
