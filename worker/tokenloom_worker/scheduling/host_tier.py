"""Which evicted blocks have a copy in host memory. A preempted sequence's are among them, since they are published."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tokenloom_worker.scheduling.plan import Transfers


class HostTier:
    """Copies wait here for the next plan, which makes all saves, then all loads."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.saved = self.loaded = 0  # blocks, in all
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._free = list(reversed(range(size)))
        self._saves: dict[int, int] = {}  # blocks by slot
        self._loads: dict[object, list[tuple[int, int]]] = {}  # by owner
        self._held: set[int] = set()  # slots that a load may yet read

    @property
    def used(self) -> int:
        return len(self._slots)

    def save(self, block: int, digest: bytes) -> None:
        if digest in self._slots:
            self._slots.move_to_end(digest)
            return
        if not self._free:
            oldest = next((each for each, slot in self._slots.items() if slot not in self._held), None)
            self.forget([oldest] if oldest else [])
        if self._free:
            self._slots[digest] = slot = self._free.pop()
            self._saves[slot] = block

    def hold(self, hashes: Iterable[bytes]) -> list[int]:
        """The slots of the longest prefix that is present. They keep their content until the next plan."""
        found = []
        for digest in hashes:
            if digest not in self._slots:
                break
            found.append(self._slots[digest])
        self._held.update(found)
        return found

    def load(self, owner: object, blocks: Sequence[int], slots: Sequence[int]) -> None:
        if slots:
            self._loads[owner] = list(zip(blocks, slots, strict=False))

    def is_loading(self, owner: object) -> bool:
        return owner in self._loads

    def cancel(self, owner: object) -> None:
        self._loads.pop(owner, None)

    def forget(self, hashes: Iterable[bytes]) -> None:
        for digest in hashes:
            if digest in self._slots and self._slots[digest] not in self._held:
                self._free.append(self._slots.pop(digest))

    def clear(self) -> None:
        self.forget(list(self._slots))

    def take_transfers(self, first_owner: object) -> Transfers | None:
        """Only a plan's first slice may be of a sequence that it loads for."""
        saves = [(block, slot) for slot, block in self._saves.items()]
        loads = [copy for copies in self._loads.values() for copy in copies]
        transfers = Transfers(saves, loads, first_owner in self._loads) if saves or loads else None
        self.saved, self.loaded = self.saved + len(saves), self.loaded + len(loads)
        self._saves, self._loads, self._held = {}, {}, set()
        return transfers
