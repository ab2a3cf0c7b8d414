"""Between steps: reads the blocks that other workers wait for, and writes those that have come from them."""

import logging

import numpy as np
import torch

from tokenloom.identity import digest
from tokenloom_worker.kv_cache.connectors.remote import Export, Import, Piece, take_alike
from tokenloom_worker.runner import relay
from tokenloom_worker.runner.stage import Stage
from tokenloom_worker.runner.swap import flatten_transfers
from tokenloom_worker.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

_PIECE_BYTES = 2 << 20
_MOST_BUFFERED, _SHARE_BUFFERED = 256 << 20, 8  # in each direction: these bytes, or an eighth of the cache


class BlockMover:
    """A block's or a state's bytes are those of every rank, end to end."""

    def __init__(self, stage: Stage, scheduler: Scheduler) -> None:
        self._stage, self._cache, self._transfers = stage, scheduler.cache, scheduler.transfers
        self._widths = relay.block_widths(stage)  # of a block and of a state, by rank
        block_bytes, state_bytes = map(sum, self._widths)
        self._piece_blocks = max(_PIECE_BYTES // max(block_bytes, 1), 1)
        self.largest_piece = max(self._piece_blocks * block_bytes, state_bytes)
        buffered = min(_MOST_BUFFERED, stage.limits.blocks * block_bytes // _SHARE_BUFFERED)
        self.most_pieces = max(buffered // (self._piece_blocks * max(block_bytes, 1)), 2)

    def layout(self, fingerprint: str, kernels: str) -> str:
        """Equal for workers whose blocks mean the same, and whose arithmetic gives them the same bits."""
        limits = self._stage.limits
        groups = limits.groups.windows, limits.groups.of_layer, limits.groups.strides
        return digest((fingerprint, kernels, limits.block_size, groups, self._widths))

    @property
    def has_work(self) -> bool:
        arrived = any(each.pieces for each in self._transfers.imports.values())
        return arrived or (self._room > 0 and any(each.pinned for each in self._transfers.exports.values()))

    def move(self) -> None:
        for transfer in self._transfers.imports.values():
            while transfer.pieces:
                piece = transfer.pieces.popleft()
                self._write(transfer, piece)
                piece.release()
        room = self._room
        for export in self._transfers.exports.values():
            while export.pinned and room > 0:
                self._read(export)
                room -= 1

    @property
    def _room(self) -> int:
        return self.most_pieces - sum(len(each.pieces) for each in self._transfers.exports.values())

    def _read(self, export: Export) -> None:
        is_state, places = take_alike(export.pinned, self._piece_blocks)
        rows = relay.read_blocks(self._stage, is_state, places, self._widths[is_state])
        self._cache.pool_of(is_state).release(places)
        export.pieces.append(Piece(len(places), rows.numpy().tobytes()))
        if not export.pinned and not export.missing:
            export.is_read = True
            self._transfers.totals.sent_tokens += export.span.until - export.span.cached
        export.notify()

    def _write(self, transfer: Import, piece: Piece) -> None:
        if transfer.has_failed or not transfer.places:
            return
        left = transfer.places.copy()
        is_state, places = take_alike(left, piece.parts)
        width = sum(self._widths[is_state])
        if len(places) != piece.parts or len(piece.data) != len(places) * width:
            log.warning("another worker sent blocks of the wrong size, so their tokens are computed here")
            transfer.has_failed = True
            return
        rows = torch.from_numpy(np.frombuffer(piece.data, np.uint8).copy()).view(len(places), width)
        # What these places held may be waiting to be saved to the swap space.
        swaps = flatten_transfers(*self._cache.take_transfers(None))
        relay.write_blocks(self._stage, is_state, places, rows.split(self._widths[is_state], 1), swaps)
        transfer.places = left
