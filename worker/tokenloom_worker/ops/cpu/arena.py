"""Long-lived host memory on huge pages, which spare a stream over the weights most of its TLB misses."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_CHUNK = 256 << 20
_ALIGNMENT = 4096


class Arena:
    """Hands out zeroed tensors. A page costs memory only once it is written."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            pages = mmap.mmap(-1, max(size, _CHUNK), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(pages, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
