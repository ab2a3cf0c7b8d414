"""Gives sequences their KV blocks, and takes them back. No other code edits a block table."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tokenloom_worker.kv_cache.block_pool import BlockHash, BlockKey, BlockPool
from tokenloom_worker.kv_cache.connectors.host import HostConnector, Transfers
from tokenloom_worker.kv_cache.connectors.remote import STATE, Part, Span
from tokenloom_worker.kv_cache.policies import CachePolicy, FullAttention
from tokenloom_worker.kv_cache.states import StateManager, States

_REWRITTEN = 64  # tokens at a prompt's end that open the answer, and that the next turn's prompt may lack
_KEPT_SNAPSHOTS = 3  # before those tokens, at the prompt's end, and at the answer's


@dataclass(eq=False, slots=True)
class Allocation:
    """The blocks of one sequence. Others only read it."""

    block_hash: BlockHash
    # By group. They are replaced and never changed, so a plan may keep them.
    block_tables: "tuple[array[int], ...]"
    firsts: list[int]  # by group: the entries before this one have left the window, and are not the sequence's
    computed: int  # tokens whose keys and values are known to be right
    published: int  # blocks that have been offered to the prefix cache
    capacity: int = 0  # tokens that every table has slots for
    states: States | None = None  # if the model has recurrent layers

    def blocks(self) -> list[int]:
        """Those that it holds, in the order of their tokens."""
        tables = list(zip(self.block_tables, self.firsts, strict=True))
        indices = range(min(self.firsts), max(map(len, self.block_tables)))
        return [table[index] for index in indices for table, first in tables if first <= index < len(table)]


class KVCacheManager:
    """Plans run in order. So a block may be freed while a plan that uses it is outstanding: its next owner is later."""

    def __init__(
        self,
        blocks: int,
        block_size: int,
        policies: Sequence[CachePolicy],
        host_blocks: int = 0,
        states: StateManager | None = None,
    ) -> None:
        """`policies` are by cache group."""
        self.states = states
        self.host = HostConnector(host_blocks)
        self.pool = BlockPool(blocks, self.host.save if host_blocks else None)
        self._block_size, self._policies = block_size, policies
        self._slides = not all(isinstance(policy, FullAttention) for policy in policies)
        self._pinned: dict[str, list[int]] = {}  # by name

    @property
    def usage(self) -> float:
        return 1 - self.pool.available / self.pool.size

    @property
    def pools(self) -> list[BlockPool]:
        return [self.pool, self.states.pool] if self.states else [self.pool]

    def keys_for_next_turn(self, allocation: Allocation, prompt_length: int, useful: int) -> list[list[BlockKey]]:
        """For each of `pools`, what a prompt that goes on from this sequence may need of its first `useful` tokens."""
        blocks_kept = min(allocation.computed, useful) // self._block_size
        hashes = [allocation.block_hash(index) for index in range(blocks_kept)]
        firsts = [policy.first_needed(max(prompt_length - _REWRITTEN, 0)) for policy in self._policies]
        blocks = [
            (group, each) for index, each in enumerate(hashes) for group, first in enumerate(firsts) if index >= first
        ]
        if not self.states:
            return [blocks]
        snapshots = [(0, each) for each in hashes if self.states.pool.find((0, each)) is not None]
        return [blocks, snapshots[-_KEPT_SNAPSHOTS:]]

    def find_prefix(self, block_hash: BlockHash, reusable: int, keys_only: bool = False) -> int:
        """How many of the first `reusable` tokens need not be computed, since the device or the host has them.

        With `keys_only`, whether or not there is a snapshot of the recurrent state after them.
        """

        def is_cached(group: int, index: int) -> bool:
            key = group, block_hash(index)
            return self.pool.find(key) is not None or key in self.host

        hit, before = reusable // self._block_size, None
        while hit != before:  # a window that can go on from one prefix may lack the blocks for a shorter one
            before = hit
            for group, policy in enumerate(self._policies):
                hit = policy.longest_hit(partial(is_cached, group), hit)
            if self.states and not keys_only:
                hit = self.states.longest_hit(block_hash, hit)
        return hit * self._block_size

    def allocate(self, block_hash: BlockHash, cached: int, tokens: int, start: int = 0) -> Allocation | None:
        """For a sequence of `tokens`, of which `find_prefix` has just found `cached`. None if there is no room.

        With a later `start`, it goes on from there, once another worker has filled the `parts` in between.
        """
        start = max(start, cached)
        if self.states and not (self.states.can_open(block_hash, cached) if start == cached else self.states.has_spare):
            return None
        keys = self._prefix_keys(block_hash, cached, start)
        found = {key: block for own in keys for key in own if (block := self.pool.find(key)) is not None}
        if not self._make_room(self._blocks_needed(start, tokens) - len(found), list(found.values())):
            return None
        self.pool.share(found.values())
        swapped = [key for own in keys for key in own if key not in found]
        slots = self.host.hold(swapped)  # before any block is taken, since an eviction could push them out
        found |= {key: self.pool.take() for key in swapped}
        firsts = [policy.first_needed(start) for policy in self._policies]
        tables = (
            array("i", [0] * first + [found[key] for key in own]) for first, own in zip(firsts, keys, strict=True)
        )
        # Blocks from the host are published with the first step that has read them.
        allocation = Allocation(block_hash, tuple(tables), firsts, start, 0 if swapped else cached // self._block_size)
        self.host.load(allocation, [found[key] for key in swapped], slots)
        self._resize(allocation, self._lengths(start, tokens))
        if self.states:
            allocation.states = (self.states.open if start == cached else self.states.receive)(block_hash, start)
        return allocation

    def parts(self, span: Span) -> list[Part]:
        """What a sequence lacks to go on from the span's end, in the order in which it is computed."""
        first, end = span.cached // self._block_size, span.until // self._block_size
        needed = [max(first, policy.first_needed(span.until)) for policy in self._policies]
        blocks = [Part(index, group) for index in range(first, end) for group, own in enumerate(needed) if index >= own]
        return [*blocks, Part(end - 1, STATE)] if self.states else blocks

    def place_of(self, allocation: Allocation, part: Part) -> int:
        """A block, or a state's slot."""
        if part.group != STATE:
            return allocation.block_tables[part.group][part.entry]
        assert allocation.states
        return allocation.states.slots[(part.entry + 1) * self._block_size]

    def pool_of(self, is_state: bool) -> BlockPool:
        return self.pools[is_state]

    def would_fit(
        self, block_hash: BlockHash, cached: int, tokens: int, start: int = 0, *, beside: Iterable[Allocation]
    ) -> bool:
        """Whether `allocate` would succeed if all but these were freed."""
        held = {block for other in beside for block in other.blocks()}
        start = max(start, cached)
        shared = sum(self.pool.find(key) in held for own in self._prefix_keys(block_hash, cached, start) for key in own)
        return len(held) + self._blocks_needed(start, tokens) - shared <= self.pool.size

    def grow(self, allocation: Allocation, tokens: int) -> bool:
        """Takes what a sequence that now has `tokens` needs for its next step. Without room, it takes nothing."""
        tables = allocation.block_tables
        lacks_one = len(tables) == 1 and not self._slides and 0 < tokens - allocation.capacity <= self._block_size
        if lacks_one and self.pool.available:  # as several sequences of a large batch do in every step
            allocation.block_tables = (tables[0] + array("i", [self.pool.take()]),)
            allocation.capacity += self._block_size
            return True
        lengths = self._lengths(allocation.computed, tokens)
        if room := self._make_room(_missing(allocation, lengths)):
            self._resize(allocation, lengths)
        return room

    def extend(self, allocation: Allocation, tokens: int) -> int:
        """Takes slots for `tokens` in every group, if blocks are to spare. Returns how many of them have slots."""
        if tokens > allocation.capacity:
            lengths = [-(-tokens // self._block_size)] * len(self._policies)
            if self.pool.has(_missing(allocation, lengths)):
                self._resize(allocation, lengths)
        return min(tokens, allocation.capacity)

    def commit(self, allocation: Allocation, computed: int) -> None:
        """The first `computed` tokens are final. Full blocks enter the prefix cache, and windows slide on."""
        allocation.computed, full = computed, computed // self._block_size
        if full > allocation.published:
            for group, table in enumerate(allocation.block_tables):
                for index in range(max(allocation.published, allocation.firsts[group]), full):
                    self.pool.publish(table[index], (group, allocation.block_hash(index)))
            allocation.published = full
        if self.states and allocation.states:
            self.states.commit(allocation.states, computed)
        if self._slides:
            for group, policy in enumerate(self._policies):
                if (first := policy.first_needed(computed)) > allocation.firsts[group]:
                    self.pool.release(allocation.block_tables[group][allocation.firsts[group] : first])
                    allocation.firsts[group] = first

    def rollback(self, allocation: Allocation, tokens: int) -> None:
        """Frees what rejected tokens had. The sequence now has `tokens`, of which the last is yet to be computed."""
        if self.states and allocation.states:
            self.states.rollback(allocation.states, tokens - 1)
        length = -(-tokens // self._block_size)
        if any(len(table) > length for table in allocation.block_tables):
            self.pool.release([block for table in allocation.block_tables for block in table[length:]])
            self._set_tables(allocation, tuple(table[:length] for table in allocation.block_tables))

    def free(self, allocation: Allocation) -> None:
        """Its full blocks stay in the prefix cache until others need the room."""
        self.host.cancel(allocation)
        self.pool.release(allocation.blocks())
        if self.states and allocation.states:
            self.states.free(allocation.states)

    def uncache(self, allocation: Allocation, start: int = 0) -> None:
        """Takes its blocks, from the token at `start` on, out of the prefix cache and off the host."""
        indices = range(start // self._block_size, allocation.computed // self._block_size)
        keys = [(group, allocation.block_hash(index)) for index in indices for group in range(len(self._policies))]
        self.pool.forget(keys)
        self.host.forget(keys)
        if self.states:
            self.states.uncache(map(allocation.block_hash, indices))

    def is_loading(self, allocation: Allocation) -> bool:
        """Whether the next plan copies any of it from the host."""
        return self.host.is_loading(allocation) or bool(self.states and self.states.host.is_loading(allocation.states))

    def take_transfers(self, first: Allocation | None) -> tuple[Transfers | None, Transfers | None]:
        """Of blocks and of states, for the plan whose first slice is of this allocation."""
        states = self.states.host.take_transfers(first and first.states) if self.states else None
        return self.host.take_transfers(first), states

    def distrust(
        self, blocks: Transfers | None, states: Transfers | None, allocations: Iterable[Allocation]
    ) -> set[Allocation]:
        """For copies that may not have been made. Returns those of `allocations` that rely on them."""
        self.host.clear()
        if self.states:
            self.states.host.clear()
        lost_blocks, lost_states = ({place for place, _ in each.loads} if each else set() for each in (blocks, states))
        return {
            each
            for each in allocations
            if lost_blocks.intersection(each.blocks())
            or (each.states and lost_states.intersection(each.states.slots.values()))
        }

    def pin(self, name: str, allocation: Allocation, tokens: int) -> None:
        """Keeps the whole blocks of its first `tokens` from eviction, until a sequence needs the room."""
        whole = tokens // self._block_size
        if name not in self._pinned and 0 < whole <= allocation.published:
            keys = (key for own in self._prefix_keys(allocation.block_hash, whole * self._block_size) for key in own)
            if blocks := [block for key in keys if (block := self.pool.find(key)) is not None]:
                self.pool.share(blocks)
                self._pinned[name] = blocks

    def unpin(self, name: str) -> None:
        self.pool.release(self._pinned.pop(name, ()))

    def _prefix_keys(self, block_hash: BlockHash, cached: int, start: int = 0) -> list[list[BlockKey]]:
        """By group, those blocks of its `cached` tokens that a sequence needs to go on from there, or from `start`."""
        start = max(start, cached)
        return [
            [(group, block_hash(index)) for index in range(policy.first_needed(start), cached // self._block_size)]
            for group, policy in enumerate(self._policies)
        ]

    def _lengths(self, computed: int, tokens: int) -> list[int]:
        """By group, how long the block table must be."""
        return [-(-policy.reach(computed, tokens) // self._block_size) for policy in self._policies]

    def _blocks_needed(self, computed: int, tokens: int) -> int:
        return sum(self._lengths(computed, tokens)) - sum(policy.first_needed(computed) for policy in self._policies)

    def _make_room(self, count: int, reuse: Sequence[int] = ()) -> bool:
        while not self.pool.has(count, reuse):
            if (name := next(self._idle_pins(), None)) is None:
                return False
            self.unpin(name)
        return True

    def _idle_pins(self) -> Iterator[str]:
        return (name for name, blocks in self._pinned.items() if 1 in map(self.pool.users, blocks))

    def _resize(self, allocation: Allocation, lengths: Sequence[int]) -> None:
        tables = (
            table + array("i", [self.pool.take() for _ in range(length - len(table))]) if length > len(table) else table
            for table, length in zip(allocation.block_tables, lengths, strict=True)
        )
        self._set_tables(allocation, tuple(tables))

    def _set_tables(self, allocation: Allocation, tables: "tuple[array[int], ...]") -> None:
        allocation.block_tables, allocation.capacity = tables, min(map(len, tables)) * self._block_size


def _missing(allocation: Allocation, lengths: Sequence[int]) -> int:
    return sum(max(length - len(table), 0) for table, length in zip(allocation.block_tables, lengths, strict=True))
