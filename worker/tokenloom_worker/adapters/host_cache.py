"""Packed adapters in host memory. Reading and packing one take from the same budget."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator

from tokenloom.protocol.tokens import AdapterVersion
from tokenloom_worker.scheduling.adapter_queue import Packed


class HostCache:
    """The least recently used go first, but none that a waiting request wants. Any thread may call it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self._packed: OrderedDict[AdapterVersion, Packed] = OrderedDict()
        self._wanted: Collection[AdapterVersion] = ()
        self._changed = threading.Condition()

    def want(self, versions: Collection[AdapterVersion]) -> dict[AdapterVersion, Packed]:
        """Those of them that are here."""
        with self._changed:
            self._wanted = versions
            found = {version: self._packed[version] for version in versions if version in self._packed}
            for version in found:
                self._packed.move_to_end(version)
            self._changed.notify_all()
            return found

    def put(self, version: AdapterVersion, packed: Packed) -> None:
        """Within `working`, whose room it takes over."""
        with self._changed:
            if self._packed.setdefault(version, packed) is packed:
                self.used += packed.nbytes

    @contextlib.contextmanager
    def working(self, size: int) -> Iterator[None]:
        """Waits for room."""
        with self._changed:
            self._changed.wait_for(lambda: self._free(size))
            self.used += size
        try:
            yield
        finally:
            with self._changed:
                self.used -= size
                self._free(0)
                self._changed.notify_all()

    def _free(self, size: int) -> bool:
        for version in [version for version in self._packed if version not in self._wanted]:
            if self.used + size > self.size:
                self.used -= self._packed.pop(version).nbytes
        return self.used + size <= self.size
