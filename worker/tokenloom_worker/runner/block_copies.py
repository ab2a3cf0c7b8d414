"""Reads a rank's blocks and states as bytes, and writes such bytes back, for a transfer between workers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_worker.runner.caches import Caches


class BlockCopies:
    """Bytes are in a tensor on the host with a row for each block or state. The device orders this among its steps."""

    def __init__(self, caches: Caches) -> None:
        self._parts = [[*map(_as_bytes, parts)] for parts in (caches.keys_and_values, caches.by_slot)]
        self._hidden = caches.hidden

    def widths(self, is_state: bool) -> list[int]:
        """The bytes that each tensor has of a row."""
        return [part.shape[1] for part in self._parts[is_state]]

    def read(self, is_state: bool, places: Sequence[int]) -> Tensor:
        if not (parts := self._parts[is_state]):  # a pipeline's stage may have layers of one kind only
            return torch.empty((len(places), 0), dtype=torch.uint8)
        index = torch.tensor(places, device=parts[0].device)
        return torch.cat([part.index_select(0, index) for part in parts], 1).cpu()

    def write(self, is_state: bool, places: Sequence[int], rows: Tensor) -> None:
        if parts := self._parts[is_state]:
            index, shares = torch.tensor(places, device=parts[0].device), rows.to(parts[0].device)
            for part, share in zip(parts, shares.split(self.widths(is_state), 1), strict=True):
                part.index_copy_(0, index, share)
            if self._hidden and not is_state:  # they do not travel, and a drafter must not read an earlier owner's
                self._hidden.by_block.index_fill_(0, index, 0)


def _as_bytes(part: Tensor) -> Tensor:
    width = part[0].numel()
    return part.as_strided((len(part), width), (width, 1)).view(torch.uint8)
