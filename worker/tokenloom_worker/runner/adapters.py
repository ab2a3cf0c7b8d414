"""A rank's adapters on its device, and the columns that tell each row which is its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.models.parameters import AdapterSite
from tokenloom_worker.ops.adapters import FIELDS, LINE, NO_ADAPTER, Site
from tokenloom_worker.ops.batch import AdapterRows
from tokenloom_worker.ops.device import Device
from tokenloom_worker.runner.batch import Extent


@dataclass(frozen=True)
class PoolShape:
    places: Mapping[str, AdapterSite]
    lines: int
    slots: int
    dtype: torch.dtype
    max_rank: int
    tokens: range  # the ids that only some adapters have


class Write(NamedTuple):
    """A piece of an adapter. The last one brings its entries, and then its number of tokens."""

    slot: int
    line: int
    words: NDArray[np.int32]
    entries: NDArray[np.int32]


class AdapterPool:
    def __init__(self, shape: PoolShape, max_tokens: int, device: Device) -> None:
        self.tokens, self._queue = shape.tokens, device.queue
        self._pool = device.ops.allocate_words(shape.lines * LINE)
        self._entries = self._pool.new_zeros((len(shape.places), shape.slots, FIELDS))
        self.sites = {
            name: Site(self._pool, entries, shape.dtype, place.widths, shape.max_rank, place.first)
            for (name, place), entries in zip(shape.places.items(), self._entries, strict=True)
        }
        self._added = torch.arange(shape.tokens.start, shape.tokens.stop, device=device.place)
        self._lacking = self._added.new_ones((1 + shape.slots, len(shape.tokens)), dtype=torch.bool)  # the base first
        self._columns = self._pool.new_full((3 * max_tokens,), NO_ADAPTER)  # it stays, as a graph's inputs must
        self._blank = True

    def write(self, piece: Write) -> None:
        self._queue.upload(piece.words, self._pool[piece.line * LINE :][: len(piece.words)])
        if len(piece.entries):
            uploaded = self._pool.new_empty(len(piece.entries))
            self._queue.upload(piece.entries, uploaded)
            self._entries[:, piece.slot] = uploaded[:-1].view(-1, FIELDS)
            self._lacking[1 + piece.slot] = self._added >= uploaded[-1]

    def assign(self, columns: NDArray[np.int32]) -> None:
        """Those of `Step.adapters`."""
        if len(columns):
            self._queue.upload(columns, self._columns[: len(columns)])
        elif not self._blank:
            self._columns.fill_(NO_ADAPTER)
        self._blank = not len(columns)

    def rows(self, extent: Extent) -> AdapterRows:
        sizes = [extent.tokens, extent.tokens, extent.logit_rows]
        return AdapterRows(*self._columns[: sum(sizes)].split_with_sizes(sizes))

    def own_tokens(self, logits: Tensor, slots: Tensor) -> Tensor:
        """Rules out, in each row, the added tokens that its adapter lacks."""
        if self.tokens:
            lacking = self._lacking.index_select(0, slots - NO_ADAPTER)
            logits[:, self.tokens.start : self.tokens.stop].masked_fill_(lacking, -math.inf)
        return logits[:, : self.tokens.stop]
