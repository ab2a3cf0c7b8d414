"""Keeps the served model's hidden state for each token in its KV cache, for a drafter to read when it needs them.

They lie in blocks of the same numbers as the keys. So prefix hits, swapping and rejected drafts need no case here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_worker.ops.device import Device
from tokenloom_worker.scheduling.plan import Limits

DRAFTED_STREAMS = 16  # at once; with more, drafting seldom pays


@dataclass(frozen=True)
class Tap:
    """What a step does for a drafter. Only the rank that has the drafter keeps anything."""

    layers: Sequence[int]  # as `DrafterSpec.taps`
    merge: Callable[[Sequence[Tensor]], Tensor] | None = None  # as `DrafterNetwork.merge`
    width: int = 0  # of its result
    dtype: torch.dtype = torch.float32  # to keep that in


class HiddenStates:
    """Past the cache's blocks come one for padding, one of zeros, and a row for each of the drafter's draws."""

    def __init__(self, tap: Tap, limits: Limits, device: Device) -> None:
        assert tap.merge
        self._merge, self._ops, self._block_size = tap.merge, device.ops, limits.block_size
        self._stride = limits.groups.stride(0)
        self.first_zero = (limits.blocks + 1) * limits.block_size
        self.first_draw = self.first_zero + limits.block_size
        values = (self.first_draw + DRAFTED_STREAMS) * tap.width
        memory = device.ops.allocate_words(-(-values * tap.dtype.itemsize // 4)).view(tap.dtype)
        self.rows = memory[:values].view(-1, tap.width)
        self.rows[self.first_zero :] = 0
        self.by_block = self.rows[: limits.blocks * limits.block_size].view(limits.blocks, -1)

    def keep(self, taps: Sequence[Tensor], slot_mapping: Tensor) -> None:
        """Within a forward pass, as op calls. The slots are the first cache group's."""
        self._ops.call(self._write, 1, self._merge(taps), slot_mapping)

    def _write(self, hidden: Tensor, slots: Tensor) -> Tensor:
        if self._stride > 1:
            slots = slots // (self._stride * self._block_size) * self._block_size + slots % self._block_size
        self.rows.index_copy_(0, slots.long(), hidden.to(self.rows.dtype))
        return hidden[:, :1]  # since every op has a result
