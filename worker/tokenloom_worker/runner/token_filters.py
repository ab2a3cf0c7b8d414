"""Narrows the masks of a step's draws to what `allowed_token_ids` and `bad_words` leave."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.scheduling.plan import SamplingMetadata, SliceResult

DEAD_END = SliceResult(
    error="no token can come next: allowed_token_ids and bad_words rule out all that the request's other settings "
    "leave; allow more tokens",
    refused=True,
)


def filter_masks(
    draws: Sequence[SamplingMetadata], masks: NDArray[np.int32] | None, vocabulary: int
) -> tuple[NDArray[np.int32] | None, list[int]]:
    """Takes and gives `SamplingBatch.masks`. Also gives the draws with no token left, whose results mean nothing."""
    filtered = [index for index, draw in enumerate(draws) if draw.sampling.filters_tokens]
    if not filtered:
        return masks, []
    width = 4 * -(-vocabulary // 32)  # bytes
    rows = np.full((len(draws), width), 0xFF, np.uint8) if masks is None else masks.view(np.uint8)
    every_token, dead_ends = ((1 << vocabulary) - 1).to_bytes(width, "little"), []
    for index in filtered:
        allowed = draws[index].sampling.allowed_tokens or every_token
        row = rows[index] & np.frombuffer(allowed[:width].ljust(width, b"\0"), np.uint8)
        for token in _banned(draws[index]):
            row[token >> 3] &= 0xFF ^ (1 << (token & 7))
        if row.any():
            rows[index] = row
        else:
            dead_ends.append(index)
    return rows.view(np.int32), dead_ends


def _banned(draw: SamplingMetadata) -> Iterator[int]:
    recent = tuple(draw.recent)
    for tokens in draw.sampling.banned_sequences:
        if len(tokens) == 1 or recent[1 - len(tokens) :] == tokens[:-1]:
            yield tokens[-1]
    if not draw.may_stop and not draw.guide:  # a grammar's mask sees to that itself
        yield from draw.sampling.stop_token_ids
