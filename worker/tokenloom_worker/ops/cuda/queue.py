"""Transfers through pinned memory, which let the host prepare a step while the GPU runs the one before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.ops.device import DeviceLostError

_SLAB = 256 << 20  # bytes; torch rounds each pinned allocation up to a power of two


@dataclass(frozen=True)
class CudaQueue:
    """torch caches pinned blocks, and hands one out again only when the copies that use it are done."""

    place: torch.device
    depth: int = 2

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def upload(self, values: NDArray[np.int32], into: Tensor) -> None:
        pinned = torch.empty(len(values), dtype=torch.int32, pin_memory=True)
        pinned.numpy()[:] = values
        into.copy_(pinned, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], NDArray[np.int32]]:
        pinned = torch.empty(len(tensor), dtype=torch.int32, pin_memory=True)
        pinned.copy_(tensor, non_blocking=True)
        done = torch.cuda.Event(blocking=True)  # its waiter sleeps, and leaves the core to the router
        done.record()

        def collect() -> NDArray[np.int32]:
            self._wait_for(done.synchronize)
            return pinned.numpy()

        return collect

    def host_rows(self, count: int, width: int) -> Sequence[Tensor]:
        step = max(1, _SLAB // (8 * width))
        slabs = (min(step, count - first) for first in range(0, count, step))
        return [row for rows in slabs for row in torch.empty((rows, width), dtype=torch.int64, pin_memory=True)]

    def aside(self, work: Callable[[], None]) -> Callable[[], None]:
        reached, done = torch.cuda.Event(), torch.cuda.Event()
        reached.record()
        with torch.cuda.stream(self._side):
            reached.wait()
            work()
            done.record()
        return done.wait

    def wait(self) -> None:
        self._wait_for(lambda: torch.cuda.synchronize(self.place))

    def _wait_for(self, synchronize: Callable[[], None]) -> None:
        # An error that shows here came from a kernel, and CUDA repeats it for every later call.
        try:
            synchronize()
        except RuntimeError as error:
            raise DeviceLostError(f"{self.place} has failed: {str(error).splitlines()[0]}") from error
