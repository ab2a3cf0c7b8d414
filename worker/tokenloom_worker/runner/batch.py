"""Turns a plan's slices into one array of indices, and that array into the tensors of a forward pass."""

import bisect
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.models.spec import COLUMN_BITS
from tokenloom_worker.ops.adapters import NO_ADAPTER
from tokenloom_worker.ops.batch import ForwardBatch, GroupIndices, Sequences, StateIndices
from tokenloom_worker.ops.state_slots import NO_SLOT
from tokenloom_worker.runner.swap import NO_TRANSFERS
from tokenloom_worker.scheduling.plan import AdapterTraits, Grid, Limits, Slice

_LARGEST_BUCKET = 512  # beyond this a step takes far longer than launching it
_NONE = np.empty(0, np.int32)


class Extent(NamedTuple):
    """The lengths of a batch's columns, padding included. Only `block_ids` does not move the others."""

    tokens: int
    sequences: int
    logit_rows: int
    block_ids: int
    groups: int
    has_states: int = 0

    @property
    def columns(self) -> list[int]:
        by_group = [self.tokens, self.sequences] * self.groups
        states = [*[self.sequences] * 3, self.tokens] * self.has_states
        return [self.tokens] * 3 + [self.sequences] * 3 + [self.logit_rows] * 2 + by_group + states + [self.block_ids]


class Wanted(NamedTuple):
    """What becomes of the logit rows. First come draws, then draws with logprobs, then rows that score a prompt."""

    unscored: int
    draws: int
    rows: int
    alternatives: int

    @property
    def result_size(self) -> int:
        """The drawn tokens; then for each scored row a logprob, the alternatives, and their logprobs."""
        return self.draws + (self.rows - self.unscored) * (1 + 2 * self.alternatives)


@dataclass(frozen=True)
class Step:
    """All that a rank needs for a forward pass."""

    number: int
    names_tokens: bool  # whether some token ids are ~i, for the token at i among those recently drawn
    extent: Extent
    wanted: Wanted
    indices: NDArray[np.int32]  # the columns, end to end
    features: NDArray[np.int32]  # the rows that stand for images, and then their rows in the encoder cache
    transfers: NDArray[np.int32]  # as `flatten_transfers` gives them
    adapters: NDArray[np.int32]  # the columns of `AdapterRows`, end to end; none if no row has an adapter


def draw_order(slices: Sequence[Slice]) -> list[int]:
    """The slices that draw, in the order of their logit rows."""
    scored = {index: piece.draw.sampling.logprobs is not None for index, piece in enumerate(slices) if piece.draw}
    return sorted(scored, key=scored.__getitem__)


def bucket_sizes(max_batch_size: int) -> list[int]:
    """The sizes that steps of single tokens are padded to. Past 64, padding adds less than a quarter."""
    largest = min(max_batch_size, _LARGEST_BUCKET)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, _LARGEST_BUCKET, 32))
    return [*(size for size in sizes if size < largest), largest]


def build_step(
    number: int,
    slices: Sequence[Slice],
    token_ids: list[int],
    order: Sequence[int],
    limits: Limits,
    buckets: list[int],
    vocab_size: int = sys.maxsize,
    transfers: NDArray[np.int32] = NO_TRANSFERS,
) -> Step:
    """Padding rows are sequences of one token in a block past those of the pool."""
    positions: list[int] = []
    rope_lengths: list[int] = []
    scored_rows: list[int] = []
    image_rows: list[int] = []
    cached_rows: list[int] = []
    targets = [0] * len(order)
    query_counts: list[int] = []
    key_counts: list[int] = []
    last_rows, alternatives, unscored = [], 0, 0
    padded = bool(buckets) and len(token_ids) == len(slices) <= buckets[-1]
    opened: list[int] = []
    spans: list[range] = []
    for piece in slices:
        row, length = len(positions), piece.length
        span = range(piece.start, piece.start + length)
        spans.append(span)
        positions += _positions(span, piece.adaptation.traits) if piece.adaptation else span
        rope_lengths += [piece.rope_length] * length
        if piece.grids:
            positions[row:], rope_lengths[row:] = _on_grids(span, positions[row:], piece.grids)
        if piece.continues and not padded:  # as rows of one sequence, they read its keys once
            query_counts[-1] += length
            key_counts[-1] = span.stop
        else:
            query_counts.append(length)
            key_counts.append(span.stop)
            opened.append(piece.bidirectional_prefix)
        last_rows.append(row + length - 1)
        for run in piece.features:
            image_rows += range(row + run.offset, row + run.offset + run.count)
            cached_rows += range(run.row, run.row + run.count)
        if piece.draw:
            unscored += piece.draw.sampling.logprobs is None
            alternatives = max(alternatives, piece.draw.sampling.logprobs or 0)
        if piece.scoring:
            first = row + piece.scoring.offset
            scored_rows += range(first, first + len(piece.scoring.targets))
            targets += piece.scoring.targets
            alternatives = max(alternatives, piece.scoring.alternatives)
    logit_rows = [last_rows[index] for index in order] + scored_rows
    wanted = Wanted(unscored, len(order), len(logit_rows), min(alternatives, vocab_size))

    columns = [token_ids, positions, rope_lengths, query_counts, key_counts, opened, logit_rows, targets]
    block_ids = array("i")  # every block table, end to end
    for group in range(groups := len(limits.groups)):
        columns += _group_columns(slices, spans, group, limits, padded, block_ids)
    if padded:
        size = buckets[bisect.bisect_left(buckets, len(slices))]
        fillers = [0, 0, 0, 1, 1, 0, 0, 0]
        for group in range(groups):
            block = limits.blocks * limits.groups.stride(group)
            fillers += (block * limits.block_size, len(block_ids))
            block_ids.append(block)
        columns = [column + [filler] * (size - len(column)) for column, filler in zip(columns, fillers, strict=True)]
    if limits.states:
        columns += _state_columns(slices, padded, len(columns[0]))
    extent = Extent(len(columns[0]), len(columns[3]), len(columns[6]), len(block_ids), groups, bool(limits.states))
    joined = array("i")
    for column in columns:
        joined.fromlist(column)
    indices = np.frombuffer(joined + block_ids, np.int32)
    features = np.array(image_rows + cached_rows, np.int32) if image_rows else _NONE
    adapters = _adapter_columns(slices, logit_rows, extent) if any(piece.adaptation for piece in slices) else _NONE
    return Step(number, min(token_ids) < 0, extent, wanted, indices, features, transfers, adapters)


def _group_columns(
    slices: Sequence[Slice], spans: Sequence[range], group: int, limits: Limits, padded: bool, block_ids: "array[int]"
) -> tuple[list[int], list[int]]:
    """One cache group's slot mapping and block starts. It adds the group's block tables to `block_ids`."""
    slot_mapping: list[int] = []
    block_starts: list[int] = []
    size, stride = limits.block_size, limits.groups.stride(group)
    for piece, span in zip(slices, spans, strict=True):
        table = piece.block_tables[group]
        if stride > 1:
            table = array("i", (np.asarray(table, np.int32) * stride).tobytes())
        for position in span:
            slot_mapping.append(table[position // size] * size + position % size)
        if padded or not piece.continues:
            block_starts.append(len(block_ids))
            block_ids.extend(table)
    return slot_mapping, block_starts


def _state_columns(slices: Sequence[Slice], padded: bool, rows: int) -> list[list[int]]:
    """Those of `StateIndices`. Each padding row is a run of its own, which starts from zeros and writes nothing."""
    runs: list[list[int]] = []  # first row, row count, slot to read
    writes, row, current = [NO_SLOT] * rows, 0, 0
    for piece in slices:
        if not piece.continues:
            current = len(runs)
        if padded or not piece.continues:
            runs.append([row, 0, piece.state.read])
        runs[current][1] += piece.length
        for offset, slot in piece.state.writes:
            writes[row + offset] = slot
        row += piece.length
    runs += ([padding, 1, NO_SLOT] for padding in range(row, rows))
    return [*map(list, zip(*runs, strict=True)), writes]


def _positions(span: range, traits: AdapterTraits) -> Sequence[int]:
    if not traits.ready_made:
        return span
    return [index - traits.skipped if index >= traits.virtual else 0 for index in span]  # position 0 turns nothing


def _on_grids(span: range, positions: list[int], grids: Sequence[Grid]) -> tuple[list[int], list[int]]:
    """The positions and rope lengths that `ImageSpec.axes` describes."""
    places = [0] * len(span)
    for start, rows, columns in grids:
        for index in range(max(start, span.start), span.stop):
            row, column = divmod(index - start, columns)
            if row < rows:
                positions[index - span.start] -= index - start
                places[index - span.start] = row << COLUMN_BITS | column
            else:
                positions[index - span.start] -= rows * columns - max(rows, columns)
    return positions, places


def _adapter_columns(slices: Sequence[Slice], logit_rows: Sequence[int], extent: Extent) -> NDArray[np.int32]:
    slots: list[int] = []
    virtual = [-1] * extent.tokens
    for piece in slices:
        if piece.adaptation and piece.start < piece.adaptation.traits.virtual:
            learned = range(piece.start, piece.adaptation.traits.virtual)[: piece.length]
            virtual[len(slots) : len(slots) + len(learned)] = learned
        slots += [piece.adaptation.slot if piece.adaptation else NO_ADAPTER] * piece.length
    logit_slots = [slots[row] for row in logit_rows] + [NO_ADAPTER] * (extent.logit_rows - len(logit_rows))
    return np.array(slots + [NO_ADAPTER] * (extent.tokens - len(slots)) + virtual + logit_slots, np.int32)


def largest_extent(limits: Limits, tokens: int, sequences: int) -> Extent:
    groups, table = len(limits.groups), -(-limits.max_model_len // limits.block_size)
    return Extent(tokens, sequences, tokens, groups * (sequences * table + 1), groups, bool(limits.states))


def view_batch(indices: Tensor, extent: Extent) -> tuple[ForwardBatch, Tensor]:
    """The batch, and for each logit row the token to score."""
    sizes = extent.columns
    columns = indices[: sum(sizes)].split_with_sizes(sizes)
    ids, positions, rope_lengths, queries, keys, opened, rows, targets, *by_group, blocks = columns
    states = None
    if extent.has_states:
        by_group, states = by_group[:-4], StateIndices(*by_group[-4:])
    first, *others = map(GroupIndices, by_group[::2], by_group[1::2])
    sequences = Sequences(queries, keys, first.block_starts, blocks, opened)
    return ForwardBatch(
        ids, positions, first.slot_mapping, sequences, rows, rope_lengths, other_groups=(*others,), states=states
    ), targets
