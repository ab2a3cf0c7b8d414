"""Turns a plan's slices into the tensors of a forward pass."""

from collections.abc import Sequence

import numpy as np
import torch

from tokenloom_worker.ops.interface import ForwardBatch, Sequences
from tokenloom_worker.scheduling.plan import Slice
from tokenloom_worker.scheduling.scheduler import Limits


def build_batch(slices: Sequence[Slice], token_ids: list[int], block_size: int, place: torch.device) -> ForwardBatch:
    """The logit rows are those of the draws, then those that score prompts, each in the order of `slices`."""
    positions: list[int] = []
    slots: list[int] = []
    block_ids: list[int] = []
    scored_rows: list[int] = []
    query_counts, key_counts, block_starts, draw_rows = [], [], [], []
    for piece in slices:
        row, length, blocks = len(positions), piece.length, piece.blocks
        span = range(piece.start, piece.start + length)
        positions += span
        slots += [blocks[index // block_size] * block_size + index % block_size for index in span]
        query_counts.append(length)
        key_counts.append(span.stop)
        block_starts.append(len(block_ids))
        block_ids += blocks
        if piece.draw:
            draw_rows.append(row + length - 1)
        if piece.scoring:
            first = row + piece.scoring.offset
            scored_rows += range(first, first + len(piece.scoring.targets))

    columns = (token_ids, positions, slots, draw_rows + scored_rows, query_counts, key_counts, block_starts, block_ids)
    # One array, so that a device gets one copy.
    joined = torch.from_numpy(np.array([value for column in columns for value in column], np.int32)).to(place)
    ids, places, cache_slots, logit_rows, *layout = joined.split_with_sizes([len(column) for column in columns])
    return ForwardBatch(ids, places, cache_slots, Sequences(*layout), logit_rows)


def largest_batch(limits: Limits, place: torch.device) -> ForwardBatch:
    """Zeros, in the largest shapes that the scheduler can ask for."""
    tokens = torch.zeros(limits.max_batch_tokens, dtype=torch.int32, device=place)
    sequences = tokens.new_zeros(limits.max_batch_size)
    blocks = tokens.new_zeros(limits.max_batch_size * -(-limits.max_model_len // limits.block_size))
    return ForwardBatch(tokens, tokens, tokens, Sequences(sequences, sequences, sequences, blocks), tokens)
