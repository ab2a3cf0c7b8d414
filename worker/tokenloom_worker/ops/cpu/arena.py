"""Long-lived host memory on huge pages, which spare a stream over the weights most of its TLB misses."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

_CHUNK = 256 << 20
_ALIGNMENT = 4096


class Arena:
    """Hands out zeroed tensors. A page costs memory only once it is written, and a chunk goes with its last tensor."""

    def __init__(self) -> None:
        self._chunk: Callable[[], mmap.mmap | None] = lambda: None
        self._used = 0
        self._lock = threading.Lock()  # weights are converted on several threads

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with self._lock:
            return self._take(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

    def _take(self, size: int) -> Tensor:
        pages = self._chunk()
        if pages is None or self._used + size >= len(pages):
            pages = mmap.mmap(-1, max(size, _CHUNK), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._chunk, self._used = weakref.ref(pages), 0
        taken = torch.frombuffer(pages, dtype=torch.uint8, offset=self._used)[:size]
        self._used += size + -size % _ALIGNMENT
        return taken
