"""How adapters lie in a device's memory. It is the same on every device, so it is packed once, on the host.

All share one pool, which is counted in lines of 64 bytes. A site is a place in the decoder whose result y they may
change, and has an entry for each slot. With x as the site's input and h = x DOWN, a row of that slot becomes

    y * SCALE + (h[START : START + RANK] UP, in each part of the columns) + SHIFT

or, in a part that is REPLACED, x UP + SHIFT. A matrix is [outputs / PANEL, inputs, PANEL] in the model's type, with
zeros past the last output. SCALE and SHIFT are float32, and as wide as y. An offset of 0 stands for no tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_worker.ops.adapter_line import LINE_BYTES

LINE = LINE_BYTES // 4  # int32 words
PANEL = 16
MAX_PARTS = 3
NO_ADAPTER = -1  # as a row's slot

# An entry's fields. The offsets count from BASE. INNER is DOWN's outputs, a multiple of PANEL, and INPUTS its inputs
# or those of a replacement. From PARTS on, each part has the offset of its UP, its START and its RANK.
BASE, DOWN, INNER, INPUTS, SCALE, SHIFT, PARTS = range(7)
FIELDS = 16
REPLACED = -1  # as a START


@dataclass(frozen=True)
class Site:
    pool: Tensor  # [lines * LINE] int32
    entries: Tensor  # [slots, FIELDS] int32; all zeros where an adapter leaves the site alone
    dtype: torch.dtype
    widths: tuple[int, ...]  # of the parts, which are y's columns from left to right
    max_rank: int  # of a part
    # If set, x is [rows] int32, and stands for rows that are 1 at x - first and else 0.
    # Where that is outside the entry's INPUTS, y stays as it is.
    first: int | None = None


def stack_sites(sites: Sequence[Site]) -> Site:
    """The sites of one matrix in consecutive experts, as one whose entries are a view [experts, slots, FIELDS].

    They must lie evenly spaced in one table.
    """
    first = sites[0].entries
    step = sites[1].entries.storage_offset() - first.storage_offset() if len(sites) > 1 else first.numel()
    entries = first.as_strided((len(sites), *first.shape), (step, FIELDS, 1))
    if any(site.entries.data_ptr() != own.data_ptr() for site, own in zip(sites, entries, strict=True)):
        raise ValueError("the experts' entries must lie evenly spaced in one table")
    return replace(sites[0], entries=entries)


@dataclass(frozen=True)
class Change:
    """What an adapter does to one part. Its tensors are on the host, in any float type."""

    up: Tensor  # [width, rank]; or without `down`, a replacement [width, inputs]
    down: Tensor | None = None  # [rank, inputs]


class Packer:
    """Lays one adapter out, a site at a time."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.lines = 1  # so that no tensor has the offset 0
        self._dtype = dtype
        self._pieces = [torch.zeros(LINE, dtype=torch.int32)]

    def entry(self, parts: Sequence[Change | None], scale: Tensor | None, shift: Tensor | None) -> list[int]:
        entry, downs, rank = [0] * FIELDS, [], 0
        for index, part in enumerate(parts):
            if part is None:
                continue
            start, entry[INPUTS] = REPLACED, (part.up if part.down is None else part.down).shape[1]
            if part.down is not None:
                start, rank = rank, rank + len(part.down)
                downs.append(part.down)
            entry[PARTS + 3 * index : PARTS + 3 * index + 3] = self._matrix(part.up), start, part.up.shape[1]
        if downs:
            entry[DOWN], entry[INNER] = self._matrix(torch.cat(downs)), rank + -rank % PANEL
        for field, vector in ((SCALE, scale), (SHIFT, shift)):
            if vector is not None:
                entry[field], room = self._take(len(vector), torch.float32)
                room.copy_(vector)
        return entry

    def words(self) -> Tensor:
        return torch.cat(self._pieces)

    def _matrix(self, weight: Tensor) -> int:  # [outputs, inputs]
        (whole, rest), inputs = divmod(len(weight), PANEL), weight.shape[1]
        offset, room = self._take((whole + bool(rest)) * inputs * PANEL, self._dtype)
        panels = room.view(-1, inputs, PANEL).mT
        panels[:whole] = weight[: whole * PANEL].reshape(whole, PANEL, inputs)
        if rest:
            panels[whole, :rest] = weight[whole * PANEL :]
        return offset

    def _take(self, count: int, dtype: torch.dtype) -> tuple[int, Tensor]:
        offset, lines = self.lines, -(-count * dtype.itemsize // (4 * LINE))
        self.lines += lines
        self._pieces.append(torch.zeros(lines * LINE, dtype=torch.int32))
        return offset, self._pieces[-1].view(dtype)[:count]
