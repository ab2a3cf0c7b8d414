"""The tensors that describe one step: what to compute, and how to sample from it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.ops.pooling import PackedTexts

if TYPE_CHECKING:
    from tokenloom_worker.ops.interface import Ops


class Sequences(NamedTuple):
    """Which rows of a batch belong together, and where their keys and values are. All int32."""

    query_counts: Tensor  # [sequences] consecutive rows; they are the last of the sequence's keys
    key_counts: Tensor  # [sequences]
    block_starts: Tensor  # [sequences] into block_ids
    block_ids: Tensor  # [blocks of all sequences]
    # [sequences] how many of its first keys a token sees even if they follow it. A window still counts back from the
    # token itself. Never with slopes.
    bidirectional_counts: Tensor | None = None
    # [sequences] how many of its last rows attend as decoded tokens, for a device that sums those in another order.
    # Empty if every sequence is one such row. None leaves it to the lengths: a sequence's only row is decoded.
    decoded_counts: Tensor | None = None
    work: tuple[Tensor, ...] = ()  # whatever `Ops.schedule` adds for its own attention


class AdapterRows(NamedTuple):
    """All int32. A row of the base model has the slot `NO_ADAPTER`."""

    slots: Tensor  # [tokens]
    virtual: Tensor  # [tokens] which token of a learned prompt a row is, or -1
    logit_slots: Tensor  # [rows whose logits are wanted]


class GroupIndices(NamedTuple):
    """Where a cache group after the first has the batch's keys and values. All int32."""

    slot_mapping: Tensor  # [tokens]
    block_starts: Tensor  # [sequences] where each one's block table begins in `Sequences.block_ids`


class StateIndices(NamedTuple):
    """Which rows a recurrent layer scans, from which state, and where states go. All int32.

    Every row is in one run. A run may write the slot that it reads, but none that another run reads or writes.
    """

    first_rows: Tensor  # [sequences] of each run
    row_counts: Tensor  # [sequences] may be 0; in a padded step, draft rows count in the run that they continue
    reads: Tensor  # [sequences] the slot with the state before the run; `NO_SLOT` starts from zeros
    writes: Tensor  # [tokens] the slot for the state after each row, or `NO_SLOT`


class Tail(NamedTuple):
    """Each sequence's rows from its first logit row on, or else its last. Only they matter once the keys are cached."""

    rows: Tensor  # [rows of the tail] among those of the batch; the rest is as in a batch of these rows alone
    positions: Tensor
    rope_lengths: Tensor
    query_counts: Tensor
    logit_rows: Tensor
    adapters: AdapterRows | None


class ForwardBatch(NamedTuple):
    """The inputs of one step. Indices are int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] for the position encoding alone
    slot_mapping: Tensor  # [tokens] block * block size + offset; this and the next are the first cache group's
    sequences: Sequences
    logit_rows: Tensor  # [rows whose logits are wanted]
    rope_lengths: Tensor  # [tokens] what the position encoding needs to know of each row's prompt
    embeddings: Tensor | None = None  # [tokens, hidden] in place of the token and position tables
    adapters: AdapterRows | None = None  # None on a worker without adapters
    other_groups: tuple[GroupIndices, ...] = ()
    states: StateIndices | None = None  # None in a model without recurrent layers
    texts: PackedTexts | None = None  # in a model that embeds or reranks, which has no cache and no `sequences`
    tail: Tail | None = None  # if the model's last layers read earlier layers' keys, and should skip the other rows

    def at_tail(self) -> "ForwardBatch":
        """For layers that write to no cache."""
        assert self.tail
        _, positions, rope_lengths, query_counts, logit_rows, adapters = self.tail
        own = self._replace(positions=positions, rope_lengths=rope_lengths, logit_rows=logit_rows, adapters=adapters)
        return own._replace(sequences=self.sequences._replace(query_counts=query_counts), tail=None)

    def by_group(self, ops: "Ops") -> list[tuple[Tensor, Sequences]]:
        """For each `LayerCache.group`: its slot mapping, and its sequences, ready for `ops.attention`."""
        groups = [(self.slot_mapping, self.sequences.block_starts), *self.other_groups]
        return [
            (slot_mapping, ops.schedule(self.sequences._replace(block_starts=starts), len(self.positions)))
            for slot_mapping, starts in groups
        ]


@dataclass(frozen=True)
class SamplingBatch:
    """How to draw from each row of logits. An edit changes one token's logit, and a row edits a token once."""

    settings: NDArray[np.float64]  # [rows, 6] temperature, top_k, top_p, min_p, repetition_penalty, uniform
    edit_starts: NDArray[np.int32]  # [rows + 1]
    edit_ids: NDArray[np.int32]  # [edits]
    edit_offsets: NDArray[np.float32]  # [edits] added after the repetition penalty
    edit_repeated: NDArray[np.bool_]  # [edits] whether the repetition penalty applies
    masks: NDArray[np.int32] | None = None  # [rows, vocabulary / 32] a bit for each allowed token, lowest first

    def rows(self, first: int, count: int) -> "SamplingBatch":
        starts = self.edit_starts[first : first + count + 1]
        own = slice(starts[0], starts[-1])
        edits = (self.edit_ids[own], self.edit_offsets[own], self.edit_repeated[own])
        masks = None if self.masks is None else self.masks[first : first + count]
        return SamplingBatch(self.settings[first : first + count], starts - starts[0], *edits, masks)


class Scores(NamedTuple):
    logprobs: Tensor  # [rows]
    top_ids: Tensor  # [rows, alternatives]
    top_logprobs: Tensor
