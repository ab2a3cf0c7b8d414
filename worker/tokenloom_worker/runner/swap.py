"""Copies KV blocks and recurrent states to host memory and back, beside the steps where the device can."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.kv_cache.connectors.host import Transfers
from tokenloom_worker.ops.device import Device
from tokenloom_worker.runner.caches import Caches
from tokenloom_worker.scheduling.plan import Limits

NO_TRANSFERS = np.empty(0, np.int32)
_NOTHING = Transfers((), (), False)


def staging_blocks(host_blocks: int, block_bytes: int) -> int:
    """In each direction. A step that saves more than this waits for the first copies."""
    return min(host_blocks, max(1, min(64, (128 << 20) // block_bytes)))


def flatten_transfers(blocks: Transfers | None, states: Transfers | None) -> NDArray[np.int32]:
    """For each: the numbers of saves and loads, whether the step reads those, and each copy's place and host slot."""
    if not blocks and not states:
        return NO_TRANSFERS
    flat: list[int] = []
    for each in (blocks or _NOTHING, states or _NOTHING):
        flat += (len(each.saves), len(each.loads), each.urgent, *chain(*each.saves, *each.loads))
    return np.array(flat, np.int32)


class Swap:
    def __init__(self, caches: Caches, limits: Limits, device: Device) -> None:
        kinds = ((caches.by_block, limits.host_blocks), (caches.by_slot, limits.host_states))
        self._tiers = [_Tier(parts, size, device) if parts and size else None for parts, size in kinds]

    def move(self, flat: NDArray[np.int32]) -> None:
        """Before each step. That may overwrite the blocks saved, and read those that earlier calls loaded."""
        for each in filter(None, self._tiers):
            each.await_loads()
        for tier in self._tiers if len(flat) else ():
            saves, loads, urgent = flat[:3]
            copies, flat = np.split(flat[3:], [2 * (saves + loads)])
            if tier:
                pairs = copies.reshape(-1, 2)
                tier.move(pairs[:saves], pairs[saves:], bool(urgent))


class _Tier:
    """On the host a block's parts lie end to end, so it moves in one copy. Staging buffers gather and spread them."""

    def __init__(self, parts: Sequence[Tensor], host_blocks: int, device: Device) -> None:
        self._queue = device.queue
        word = torch.int32 if any(part[0].nbytes % 8 for part in parts) else torch.int64
        self._parts = [part.as_strided((len(part), part[0].numel()), (part[0].numel(), 1)).view(word) for part in parts]
        self._widths = [part.shape[1] for part in self._parts]
        width = sum(self._widths)
        nbytes = width * word.itemsize
        rows = device.queue.host_rows(host_blocks, -(-nbytes // 8))
        self._slots = rows if word == torch.int64 else [row.view(word)[:width] for row in rows]
        self._leaving, self._arriving = self._parts[0].new_empty((2, staging_blocks(host_blocks, nbytes), width))
        self._saved: Callable[[], None] = lambda: None  # each holds later work back until those copies are done
        self._loaded: Callable[[], None] | None = None

    def await_loads(self) -> None:
        if self._loaded:
            self._loaded()
            self._loaded = None

    def move(self, saves: NDArray[np.int32], loads: NDArray[np.int32], urgent: bool) -> None:
        for blocks, slots in self._batches(saves):
            self._saved()
            for part, staged in zip(self._parts, self._leaving[: len(slots)].split(self._widths, 1), strict=True):
                staged.copy_(part.index_select(0, blocks))
            self._saved = self._queue.aside(partial(self._send, slots))
        if len(loads):
            self._loaded = self._queue.aside(partial(self._fetch, loads))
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
