"""Proposes with an MTP layer or an EAGLE-3 head, which reads the hidden states that the served model has left."""

from collections import abc

from tokenloom_worker.kv_cache.block_pool import BlockHash, hash_block
from tokenloom_worker.runner.hidden_states import HiddenStates
from tokenloom_worker.runner.runner import Runner
from tokenloom_worker.scheduling.plan import Features
from tokenloom_worker.scheduling.sequence import Sequence
from tokenloom_worker.speculation.draft_model import DraftModel
from tokenloom_worker.speculation.policy import MOST_DRAFTS


class Drafter(DraftModel):
    """Its row at a position has the hidden state there, and the token of the next position.

    Past the last state of the served model it goes on from its own. Such rows are computed again if accepted.
    """

    _skipped, _keeps_drafts, _usual_rows = 1, False, MOST_DRAFTS + 1
    _timed_rows = 256  # a short step is mostly its head, which would make a long prompt seem too dear to read

    def __init__(self, runner: Runner, vocab_size: int, served: HiddenStates) -> None:
        super().__init__(runner, vocab_size)
        self._served = served

    def acceptance_rates(self, sequence: Sequence) -> abc.Iterator[float]:
        blocks = sequence.blocks
        arriving = blocks.published < blocks.computed // self._limits.block_size  # from the host or another worker
        return iter(()) if arriving or len(sequence.tokens) < 2 else super().acceptance_rates(sequence)

    def _block_hash(self, sequence: Sequence) -> BlockHash:
        size = self._limits.block_size
        return lambda index: hash_block(sequence.block_hash(index), [sequence.tokens[(index + 1) * size]])

    def _features(self, sequence: Sequence, start: int, end: int, draw: int) -> list[Features]:
        if start >= self._length(sequence):
            return [Features(0, self._served.first_draw + draw, 1)]
        size, table, first_held = self._limits.block_size, sequence.blocks.block_tables[0], sequence.blocks.firsts[0]
        runs = []
        for index in range(start // size, -(-end // size)):
            first, last = max(start, index * size), min(end, (index + 1) * size)
            block_row = table[index] * size if index >= first_held else self._served.first_zero  # it left the window
            runs.append(Features(first - start, block_row + first % size, last - first))
        return runs
