"""Finds the rows of a step that layers with no keys of their own must compute, so that they skip most of a prompt."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenloom_worker.ops.batch import ForwardBatch, Tail
from tokenloom_worker.ops.interface import Ops


def record_with_tails(
    ops: Ops, forward: Callable[[ForwardBatch], Tensor], largest: ForwardBatch
) -> Callable[[ForwardBatch], Tensor]:
    """As `Ops.record`. It reads each batch, which must therefore be on the host."""
    whole = (largest.positions, largest.positions, largest.rope_lengths, largest.sequences.query_counts)
    replay = ops.record(forward, largest._replace(tail=Tail(*whole, largest.logit_rows, largest.adapters)))
    return lambda batch: replay(batch._replace(tail=find_tail(batch)))


def find_tail(batch: ForwardBatch) -> Tail:
    logit_rows, ends = batch.logit_rows.numpy(), batch.sequences.query_counts.numpy().cumsum(dtype=np.int32)
    owners, firsts = ends.searchsorted(logit_rows, side="right"), ends - 1
    np.minimum.at(firsts, owners, logit_rows)
    counts = ends - firsts
    dropped = ends - counts.cumsum(dtype=np.int32)  # before each sequence's tail
    rows = np.arange(counts.sum(), dtype=np.int32) + dropped.repeat(counts)

    def kept(column: Tensor) -> Tensor:
        return torch.from_numpy(column.numpy()[rows])

    adapters = batch.adapters
    return Tail(
        rows=torch.from_numpy(rows),
        positions=kept(batch.positions),
        rope_lengths=kept(batch.rope_lengths),
        query_counts=torch.from_numpy(counts),
        logit_rows=torch.from_numpy(logit_rows - dropped[owners]),
        adapters=adapters and adapters._replace(slots=kept(adapters.slots), virtual=kept(adapters.virtual)),
    )
