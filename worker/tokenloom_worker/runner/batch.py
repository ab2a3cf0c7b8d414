"""Turns a plan's slices into one array of indices, and that array into the tensors of a forward pass."""

import itertools
import operator
import struct
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.models.spec import COLUMN_BITS
from tokenloom_worker.ops.adapters import NO_ADAPTER
from tokenloom_worker.ops.batch import ForwardBatch, GroupIndices, Sequences, StateIndices
from tokenloom_worker.ops.state_slots import NO_SLOT
from tokenloom_worker.runner.buckets import bucket_for
from tokenloom_worker.runner.swap import NO_TRANSFERS
from tokenloom_worker.scheduling.plan import AdapterTraits, Grid, Limits, Slice

_NONE = np.empty(0, np.int32)


class Extent(NamedTuple):
    """The lengths of a batch's columns, padding included. Only `block_ids` does not move the others."""

    tokens: int
    sequences: int
    logit_rows: int
    block_ids: int
    groups: int
    has_states: int = 0
    decoded_counts: int = 0  # none if every sequence is one decoded row

    @property
    def columns(self) -> list[int]:
        by_group = [self.tokens, self.sequences] * self.groups
        states = [*[self.sequences] * 3, self.tokens] * self.has_states
        by_sequence = [self.sequences] * 3 + [self.decoded_counts]
        return [self.tokens] * 3 + by_sequence + [self.logit_rows] * 2 + by_group + states + [self.block_ids]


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


def draw_order(slices: Sequence[Slice]) -> Sequence[int]:
    """The slices that draw, in the order of their logit rows."""
    unscored = [index for index, piece in enumerate(slices) if piece.draw and piece.draw.sampling.logprobs is None]
    if len(unscored) == len(slices):
        return unscored
    return unscored + [
        index for index, piece in enumerate(slices) if piece.draw and piece.draw.sampling.logprobs is not None
    ]


def build_step(
    number: int,
    slices: Sequence[Slice],
    token_ids: list[int],
    order: Sequence[int],
    limits: Limits,
    buckets: Sequence[int],
    vocab_size: int = sys.maxsize,
    transfers: NDArray[np.int32] = NO_TRANSFERS,
    prompt_buckets: Sequence[int] = (),
) -> Step:
    """Pads it to one of the `buckets` if it only decodes, and else to one of the `prompt_buckets`, if any fits.

    Padding rows use a block past those of the pool. In the first case each is a sequence. In the second they are one
    sequence, and empty ones follow it.
    """
    # A large batch has no time to ask each slice for each field. Here every field is a tuple of all the slices' own.
    fields: Any = Slice._make(zip(*slices, strict=True))
    starts, single = fields.start, len(token_ids) == len(slices)
    decodes = single and all(map(operator.ge, starts, fields.prompt_length))
    size = bucket_for(len(slices), buckets) if decodes else None
    lengths = [1] * len(slices) if single else [piece.length for piece in slices]
    # As rows of one sequence, the slices that continue another read its block table.
    firsts = [True] * len(slices) if size else list(map(operator.not_, fields.continues))
    decodes = decodes and all(firsts)
    last_rows = range(len(slices)) if single else list(itertools.accumulate(lengths, initial=-1))[1:]

    adapted = any(fields.adaptation)
    positions = [starts, fields.rope_length]
    if not single or adapted or any(fields.grids):
        positions = _position_columns(slices, lengths)
    by_sequence = [lengths, [start + 1 for start in starts], fields.bidirectional_prefix, []]
    if not decodes:
        by_sequence = _sequence_columns(slices, lengths, firsts)
    logit_rows, targets, wanted = _logit_columns(fields, lengths, last_rows, order, vocab_size)
    block_ids = array("i")  # every block table, end to end
    groups = [
        _group_columns([each[group] for each in fields.block_tables], starts, lengths, firsts, group, limits, block_ids)
        for group in range(len(limits.groups))
    ]
    states = _state_columns(slices, lengths, firsts) if limits.states else []
    extent = Extent(len(token_ids), len(by_sequence[0]), len(logit_rows), 0, len(groups), bool(states))
    if size:
        extent, padding = decode_extent(limits, size), [1] * (size - len(token_ids))
    elif size := bucket_for(len(token_ids), prompt_buckets if _fits_a_graph(wanted, decodes, limits) else ()):
        extent = prompt_extent(limits, size)
        padding = [size - len(token_ids), *[0] * (extent.sequences - len(by_sequence[0]) - 1)]
    else:
        extent, padding = extent._replace(decoded_counts=len(by_sequence[-1])), []
    if padding:
        _pad_groups(groups, padding, limits, block_ids)
        _pad_states(states, padding)
        by_sequence[:2] = (column + padding for column in by_sequence[:2])
    extent = extent._replace(block_ids=len(block_ids))

    columns = (token_ids, *positions, *by_sequence, logit_rows, targets, *itertools.chain(*groups), *states)
    packed = [  # all other padding is 0
        struct.pack(f"{len(column)}i{4 * (length - len(column))}x", *column)
        for column, length in zip(columns, extent.columns, strict=False)
    ]
    indices = np.frombuffer(bytearray().join([*packed, block_ids]), np.int32)
    features = _feature_columns(slices, lengths, last_rows) if any(fields.features) else _NONE
    adapters = _adapter_columns(slices, logit_rows, extent) if adapted else _NONE
    return Step(number, min(token_ids) < 0, extent, wanted, indices, features, transfers, adapters)


def _fits_a_graph(wanted: Wanted, decodes: bool, limits: Limits) -> bool:
    """One for prompts, which has a logit row for each sequence. So the scoring of a long prompt does not."""
    return not decodes and wanted.rows <= limits.max_batch_size


def _position_columns(slices: Sequence[Slice], lengths: list[int]) -> list[Sequence[int]]:
    """The positions, and the rope lengths."""
    positions: list[int] = []
    rope_lengths: list[int] = []
    for piece, length in zip(slices, lengths, strict=True):
        span = range(piece.start, piece.start + length)
        positions += _positions(span, piece.adaptation.traits) if piece.adaptation else span
        rope_lengths += [piece.rope_length] * length
        if piece.grids:
            positions[-length:], rope_lengths[-length:] = _on_grids(span, positions[-length:], piece.grids)
    return [positions, rope_lengths]


def _sequence_columns(slices: Sequence[Slice], lengths: list[int], firsts: list[bool]) -> list[list[int]]:
    """The counts of queries, keys, bidirectional keys and decoded rows."""
    queries: list[int] = []
    keys: list[int] = []
    decoded: list[int] = []
    for piece, length, first in zip(slices, lengths, firsts, strict=True):
        start, own = piece.start, int(length == 1)
        if piece.prompt_length:
            own = length if start >= piece.prompt_length else max(start + length - piece.prompt_length, 0)
        if first:
            queries.append(length)
            keys.append(start + length)
            decoded.append(own)
        else:
            queries[-1] += length
            keys[-1] += length
            decoded[-1] += own
    return [queries, keys, [piece.bidirectional_prefix for piece in itertools.compress(slices, firsts)], decoded]


def _logit_columns(
    fields: Any, lengths: list[int], last_rows: Sequence[int], order: Sequence[int], vocab_size: int
) -> tuple[list[int], list[int], Wanted]:
    """The rows whose logits are wanted, and the token to score in each."""
    rows, targets, alternatives, unscored = [last_rows[index] for index in order], [0] * len(order), 0, len(order)
    for index in reversed(order):
        if not (draw := fields.draw[index]) or draw.sampling.logprobs is None:
            break
        unscored, alternatives = unscored - 1, max(alternatives, draw.sampling.logprobs)
    for index, scoring in itertools.compress(enumerate(fields.scoring), fields.scoring):
        first = last_rows[index] + 1 - lengths[index] + scoring.offset
        rows += range(first, first + len(scoring.targets))
        targets += scoring.targets
        alternatives = max(alternatives, scoring.alternatives)
    return rows, targets, Wanted(unscored, len(order), len(rows), min(alternatives, vocab_size))


def _feature_columns(slices: Sequence[Slice], lengths: list[int], last_rows: Sequence[int]) -> NDArray[np.int32]:
    image_rows: list[int] = []
    cached_rows: list[int] = []
    for piece, length, last in zip(slices, lengths, last_rows, strict=True):
        for run in piece.features:
            first = last + 1 - length + run.offset
            image_rows += range(first, first + run.count)
            cached_rows += range(run.row, run.row + run.count)
    return np.array(image_rows + cached_rows, np.int32)


def _group_columns(
    tables: Sequence[Sequence[int]],
    starts: Sequence[int],
    lengths: list[int],
    firsts: list[bool],
    group: int,
    limits: Limits,
    block_ids: "array[int]",
) -> list[list[int]]:
    """One cache group's slot mapping and block starts. It adds the group's block tables to `block_ids`."""
    size, stride = limits.block_size, limits.groups.stride(group)
    if stride > 1:
        tables = [array("i", (np.asarray(table, np.int32) * stride).tobytes()) for table in tables]
    # The scheduler puts single tokens first.
    single = len(lengths) if sum(lengths) == len(lengths) else [each > 1 for each in lengths].index(True)
    slots = [table[at // size] * size + at % size for table, at in zip(tables, starts[:single], strict=False)]
    for table, start, length in zip(tables[single:], starts[single:], lengths[single:], strict=True):
        slots += [table[at // size] * size + at % size for at in range(start, start + length)]
    tables = tables if all(firsts) else list(itertools.compress(tables, firsts))
    block_starts = list(itertools.accumulate(map(len, tables[:-1]), initial=len(block_ids)))
    for table in tables:
        block_ids.extend(table)
    return [slots, block_starts]


def _pad_groups(groups: list[list[list[int]]], padding: list[int], limits: Limits, block_ids: "array[int]") -> None:
    """`padding` has the length of each sequence to add. They share a table, which names one block again and again."""
    size = limits.block_size
    for group, (slots, block_starts) in enumerate(groups):
        block = limits.blocks * limits.groups.stride(group)
        slots += [block * size + row % size for row in range(padding[0])] * padding.count(padding[0])
        block_starts += [len(block_ids)] * len(padding)
        block_ids.extend([block] * (padding[0] // size + 1))


def _state_columns(slices: Sequence[Slice], lengths: list[int], firsts: list[bool]) -> list[list[int]]:
    """Those of `StateIndices`."""
    runs: list[list[int]] = []  # first row, row count, slot to read
    writes, row, current = [NO_SLOT] * sum(lengths), 0, 0
    for piece, length, first in zip(slices, lengths, firsts, strict=True):
        if not piece.continues:
            current = len(runs)
        if first:
            runs.append([row, 0, piece.state.read])
        runs[current][1] += length
        for offset, slot in piece.state.writes:
            writes[row + offset] = slot
        row += length
    return [*map(list, zip(*runs, strict=True)), writes]


def _pad_states(states: list[list[int]], padding: list[int]) -> None:
    """Each sequence of padding is a run that starts from zeros and writes nothing."""
    if states:
        first_rows, row_counts, reads, writes = states
        first_rows += itertools.accumulate(padding[:-1], initial=len(writes))
        row_counts += padding
        reads += [NO_SLOT] * len(padding)
        writes += [NO_SLOT] * sum(padding)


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


def decode_extent(limits: Limits, size: int) -> Extent:
    """Of a bucket, with room for any block tables. So are the next two."""
    return Extent(size, size, size, _most_block_ids(limits, size, size), len(limits.groups), bool(limits.states))


def prompt_extent(limits: Limits, tokens: int) -> Extent:
    rows = min(tokens, limits.max_batch_size)
    block_ids = _most_block_ids(limits, tokens, rows)
    return Extent(tokens, rows + 1, rows, block_ids, len(limits.groups), bool(limits.states), rows + 1)


def largest_extent(limits: Limits) -> Extent:
    return prompt_extent(limits, limits.max_batch_tokens)._replace(logit_rows=limits.max_batch_tokens)


def _most_block_ids(limits: Limits, tokens: int, sequences: int) -> int:
    table, padding = -(-limits.max_model_len // limits.block_size), tokens // limits.block_size + 1
    return len(limits.groups) * (sequences * table + padding)


def view_batch(indices: Tensor, extent: Extent) -> tuple[ForwardBatch, Tensor]:
    """The batch, and for each logit row the token to score."""
    sizes = extent.columns
    columns = indices[: sum(sizes)].split_with_sizes(sizes)
    ids, positions, rope_lengths, queries, keys, opened, decoded, rows, targets, *by_group, blocks = columns
    states = None
    if extent.has_states:
        by_group, states = by_group[:-4], StateIndices(*by_group[-4:])
    first, *others = map(GroupIndices, by_group[::2], by_group[1::2])
    sequences = Sequences(queries, keys, first.block_starts, blocks, opened, decoded)
    return ForwardBatch(
        ids, positions, first.slot_mapping, sequences, rows, rope_lengths, other_groups=(*others,), states=states
    ), targets
