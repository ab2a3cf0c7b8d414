"""Copies KV blocks to host memory and back, beside the steps where the device can."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.kv_cache.connectors.host import Transfers
from tokenloom_worker.ops.device import Device
from tokenloom_worker.ops.interface import LayerCache

NO_TRANSFERS = np.empty(0, np.int32)


def staging_blocks(host_blocks: int, block_bytes: int) -> int:
    """In each direction. A step that saves more than this waits for the first copies."""
    return min(host_blocks, max(1, min(64, (128 << 20) // block_bytes)))


def flatten_transfers(transfers: Transfers | None) -> NDArray[np.int32]:
    """Pairs: the number of saves and whether the step reads its loads; then each copy's block and host slot."""
    if transfers is None:
        return NO_TRANSFERS
    return np.array([(len(transfers.saves), transfers.urgent), *transfers.saves, *transfers.loads], np.int32).ravel()


class Swap:
    """On the host a block's parts lie end to end, so it moves in one copy. Staging buffers gather and spread them."""

    def __init__(self, caches: Iterable[LayerCache], host_blocks: int, device: Device) -> None:
        self._queue = device.queue
        self._parts = [
            part.as_strided((len(part), part.stride(0)), (part.stride(0), 1)).view(torch.int64)
            for cache in caches
            for part in cache.by_block
        ]
        self._widths = [part.shape[1] for part in self._parts]
        width = sum(self._widths)
        self._slots = device.queue.host_rows(host_blocks, width)
        self._leaving, self._arriving = self._parts[0].new_empty((2, staging_blocks(host_blocks, 8 * width), width))
        self._saved: Callable[[], None] = lambda: None  # each holds later work back until those copies are done
        self._loaded: Callable[[], None] | None = None

    def move(self, flat: NDArray[np.int32]) -> None:
        """Before each step. That may overwrite the blocks saved, and read those that earlier calls loaded."""
        if self._loaded:
            self._loaded()
            self._loaded = None
        if not len(flat):
            return
        (saves, urgent), copies = flat[:2], flat[2:].reshape(-1, 2)
        for blocks, slots in self._batches(copies[:saves]):
            self._saved()
            for part, staged in zip(self._parts, self._leaving[: len(slots)].split(self._widths, 1), strict=True):
                staged.copy_(part.index_select(0, blocks))
            self._saved = self._queue.aside(partial(self._send, slots))
        if len(copies) > saves:
            self._loaded = self._queue.aside(partial(self._fetch, copies[saves:]))
            if urgent:
                self._loaded()

    def _send(self, slots: list[int]) -> None:
        for row, slot in zip(self._leaving, slots, strict=False):
            self._slots[slot].copy_(row, non_blocking=True)

    def _fetch(self, copies: NDArray[np.int32]) -> None:
        for blocks, slots in self._batches(copies):
            for row, slot in zip(self._arriving, slots, strict=False):
                row.copy_(self._slots[slot], non_blocking=True)
            for part, staged in zip(self._parts, self._arriving[: len(slots)].split(self._widths, 1), strict=True):
                part.index_copy_(0, blocks, staged)

    def _batches(self, copies: NDArray[np.int32]) -> Iterator[tuple[Tensor, list[int]]]:
        for first in range(0, len(copies), len(self._leaving)):
            blocks, slots = copies[first : first + len(self._leaving)].T
            uploaded = self._leaving.new_empty(len(blocks), dtype=torch.int32)
            self._queue.upload(blocks.copy(), uploaded)
            yield uploaded.long(), slots.tolist()
