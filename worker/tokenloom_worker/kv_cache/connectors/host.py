"""Swap: which evicted blocks have a copy in host memory. A preempted sequence's full blocks are among them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenloom_worker.kv_cache.block_pool import BlockKey


@dataclass(frozen=True, slots=True)
class Transfers:
    """Copies between the cache and host memory, each a block and a slot. They start before the step, saves first."""

    saves: Sequence[tuple[int, int]]
    loads: Sequence[tuple[int, int]]
    urgent: bool  # whether this step reads what is loaded, and not only later ones


class HostConnector:
    """Copies wait here for the next plan, which makes all saves, then all loads."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.saved = self.loaded = 0  # blocks, in all
        self._slots: OrderedDict[BlockKey, int] = OrderedDict()  # least recently used first
        self._free = list(reversed(range(size)))
        self._saves: dict[int, int] = {}  # blocks by slot
        self._loads: dict[object, list[tuple[int, int]]] = {}  # by owner
        self._held: set[int] = set()  # slots that a load may yet read

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._slots

    @property
    def used(self) -> int:
        return len(self._slots)

    def save(self, block: int, key: BlockKey) -> None:
        if key in self._slots:
            self._slots.move_to_end(key)
            return
        if not self._free:
            oldest = next((each for each, slot in self._slots.items() if slot not in self._held), None)
            self.forget([oldest] if oldest else [])
        if self._free:
            self._slots[key] = slot = self._free.pop()
            self._saves[slot] = block

    def hold(self, keys: Iterable[BlockKey]) -> list[int]:
        """The slots of these blocks, which keep their content until the next plan."""
        slots = [self._slots[key] for key in keys]
        self._held.update(slots)
        return slots

    def load(self, owner: object, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if slots:
            self._loads[owner] = list(zip(blocks, slots, strict=True))

    def is_loading(self, owner: object) -> bool:
        return owner in self._loads

    def cancel(self, owner: object) -> None:
        self._loads.pop(owner, None)

    def forget(self, keys: Iterable[BlockKey]) -> None:
        for key in keys:
            if key in self._slots and self._slots[key] not in self._held:
                self._free.append(self._slots.pop(key))

    def clear(self) -> None:
        self.forget(list(self._slots))

    def take_transfers(self, first_owner: object) -> Transfers | None:
        """Only a plan's first slice may be of a sequence that it loads for."""
        if not self._saves and not self._held:
            return None
        saves = [(block, slot) for slot, block in self._saves.items()]
        loads = [copy for copies in self._loads.values() for copy in copies]
        transfers = Transfers(saves, loads, first_owner in self._loads) if saves or loads else None
        self.saved, self.loaded = self.saved + len(saves), self.loaded + len(loads)
        self._saves, self._loads, self._held = {}, {}, set()
        return transfers
