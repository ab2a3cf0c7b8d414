"""Proposes with a small model, which has a KV cache of its own and draws with the same random numbers."""

import itertools
import logging
import time
from collections import abc, deque
from dataclasses import dataclass, field

from tokenloom.protocol.tokens import Sampling
from tokenloom_worker.kv_cache.block_pool import BlockHash
from tokenloom_worker.kv_cache.manager import Allocation
from tokenloom_worker.kv_cache.states import NO_STATE
from tokenloom_worker.runner.runner import Results, Runner
from tokenloom_worker.scheduling.plan import Features, InFlight, SamplingMetadata, Slice, StepPlan
from tokenloom_worker.scheduling.sequence import Sequence
from tokenloom_worker.speculation.policy import AcceptanceRate

log = logging.getLogger(__name__)

_PRIOR = 0.7
_HORIZON = 256  # tokens; an answer may end long before its limit


@dataclass
class _Draft:
    sampling: Sampling
    rope_length: int
    rate: AcceptanceRate = field(default_factory=AcceptanceRate)
    allocation: Allocation | None = None
    computed: int = 0  # of its rows for the sequence's tokens
    tokens: list[int] = field(default_factory=list)  # drafted after those; all but the last are computed


class DraftModel:
    """A `Proposer`. It reads a sequence only once drafting seems worth it, so under load it costs nothing."""

    _skipped = 0  # of a sequence's first tokens, which get no row
    _keeps_drafts = True  # whether the row that it computed for a draft token still serves once that is accepted
    _usual_rows = 2  # the most that it has to compute of a sequence that it drafted for in the last step
    _timed_rows = 16  # of the step from which it learns what reading a prompt costs

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        """`vocab_size` is that of the served model."""
        self._runner, self._limits, self._spec = runner, runner.stage.limits, runner.stage.decoder.spec
        self.cache = self._limits.cache_manager()
        self._vocab_size = vocab_size
        self._drafts: dict[Sequence, _Draft] = {}
        self._rate = AcceptanceRate()  # of all sequences
        self._plans = itertools.count()
        self.seconds = self._time(1)
        rows = min(self._timed_rows, self._limits.max_model_len, self._limits.max_batch_tokens)
        self._reading = self._time(rows) / rows  # seconds for each token that it has yet to read
        self._chunk = max(32, int(8 * self.seconds / self._reading))  # that it reads at once, while every stream waits

    def acceptance_rates(self, sequence: Sequence) -> abc.Iterator[float]:
        draft = self._drafts.get(sequence) or self._begin(sequence)
        if not draft.tokens:  # doubts wear off, or it would never try again
            draft.rate.fade()
            self._rate.fade()
            self.seconds *= 0.999
        elif drawn := sequence.tokens[draft.computed + self._skipped :]:
            for index, (drafted, token) in enumerate(zip(draft.tokens, drawn, strict=False)):
                draft.rate.note(drafted == token)
                self._rate.note(drafted == token)
                if drafted != token:
                    break
                draft.computed += self._keeps_drafts and index + 1 < len(draft.tokens)
            draft.tokens = []
        room, rate = self._limits.max_model_len - len(sequence.tokens), draft.rate.get(self._rate.get(_PRIOR))
        # The drafts that are to come must also pay for the reading.
        debt = (self._length(sequence) - draft.computed) * self._reading / max(min(sequence.left, _HORIZON), 1)
        first = rate / (1 + debt / self.seconds) if debt and self.seconds else rate
        return itertools.islice(itertools.chain([first], itertools.repeat(rate)), max(room, 0))

    def propose(self, counts: abc.Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        states = self.cache.states
        if self.cache.usage > 0.75 or (states and states.pool.available < states.pool.size / 2):
            for idle in [each for each, draft in self._drafts.items() if draft.allocation and each not in counts]:
                self.forget(idle)  # its full blocks stay findable until others need them
        placed = itertools.islice(filter(self._place, counts), self._limits.max_batch_size)
        drafts = {each: self._drafts[each] for each in placed}
        most = min(self._limits.max_batch_tokens, self._usual_rows * len(drafts) + self._chunk)
        started, budget, slices = time.perf_counter(), most, {}
        for each, draft in drafts.items():
            draft.computed, draft.tokens = min(draft.computed, self._length(each) - 1), []
            if states and draft.allocation and draft.allocation.states:  # back to the last token that was accepted
                states.rollback(draft.allocation.states, draft.computed)
                states.commit(draft.allocation.states, draft.computed)
        for each, draft in drafts.items():
            first = draft.computed + self._skipped
            if piece := self._slice(each, draft.computed, each.tokens[first : first + budget]):
                slices[each] = piece
                budget -= piece.length
        steady = most - budget <= self._usual_rows * len(slices)  # none has to catch up
        try:
            self._draft(slices, counts)
        except Exception as error:
            self._runner.recover(error)
            log.exception("a step of the draft model failed")
            for each in slices:  # their recurrent states may be half overwritten
                self.forget(each)
        proposed = {each: draft.tokens for each, draft in drafts.items() if draft.tokens}
        if steady and proposed:
            each_took = (time.perf_counter() - started) / sum(map(len, proposed.values()))
            self.seconds += (min(each_took, 2 * self.seconds) - self.seconds) * 0.2
        return proposed

    def forget(self, sequence: Sequence) -> None:
        if (draft := self._drafts.pop(sequence, None)) and draft.allocation:
            self.cache.free(draft.allocation)

    def _length(self, sequence: Sequence) -> int:
        """How many rows the sequence's tokens make."""
        return len(sequence.tokens) - self._skipped

    def _block_hash(self, sequence: Sequence) -> BlockHash:
        return sequence.block_hash

    def _features(self, sequence: Sequence, start: int, end: int, draw: int) -> list[Features]:
        """What these rows read beside their tokens. `draw` is the sequence's place among the draws of the last step."""
        return []

    def _time(self, rows: int) -> float:
        tables, times = [[0] * -(-rows // self._limits.block_size)] * len(self._limits.groups), []
        piece = Slice(0, [0] * rows, tables, SamplingMetadata(Sampling(max_tokens=1), 0, rows, rows))
        for _ in range(3):
            started = time.perf_counter()
            self._runner.start(StepPlan(next(self._plans), [piece]))()
            times.append(time.perf_counter() - started)
        return min(times)

    def _begin(self, sequence: Sequence) -> _Draft:
        filters = {
            name: getattr(sequence.sampling, name) for name in ("seed", "temperature", "top_p", "top_k", "min_p")
        }
        rope_length, _ = self._spec.read_prompt(sequence.tokens[: sequence.prompt_length])
        draft = self._drafts[sequence] = _Draft(Sampling(max_tokens=1, **filters), rope_length)
        return draft

    def _place(self, sequence: Sequence) -> bool:
        draft, tokens = self._drafts[sequence], self._length(sequence)
        if draft.allocation:
            return self.cache.grow(draft.allocation, tokens)
        cached = self.cache.find_prefix(self._block_hash(sequence), tokens - 1)
        draft.allocation = self.cache.allocate(self._block_hash(sequence), cached, tokens)
        draft.computed = cached if draft.allocation else 0
        return draft.allocation is not None

    def _slice(
        self, sequence: Sequence, start: int, tokens: abc.Sequence[int] | InFlight, last_draw: int = 0
    ) -> Slice | None:
        """Of as many of `tokens` as there are blocks for."""
        draft = self._drafts[sequence]
        assert draft.allocation
        count = 1 if isinstance(tokens, InFlight) else len(tokens)
        if (end := self.cache.extend(draft.allocation, start + count)) <= start:
            return None
        draws, states, own = end >= self._length(sequence), self.cache.states, draft.allocation.states
        if not (state := states.advance(own, start, end, may_redo=draws) if states and own else NO_STATE):
            return None
        draw = SamplingMetadata(draft.sampling, sequence.choice, end + self._skipped, sequence.prompt_length)
        if not isinstance(tokens, InFlight):
            tokens = [token if token < self._spec.vocab_size else 0 for token in tokens[: end - start]]
        tables, features = draft.allocation.block_tables, self._features(sequence, start, end, last_draw)
        return Slice(start, tokens, tables, draw if draws else None, None, draft.rope_length, 0, features, state=state)

    def _draft(self, slices: dict[Sequence, Slice], counts: abc.Mapping[Sequence, int]) -> None:
        """Runs these, and the steps that follow. On a GPU each starts before the tokens of the last are known."""
        started: deque[tuple[dict[Sequence, Slice], Results]] = deque()
        for turn in itertools.count(1):
            if not slices:
                break
            number, last = next(self._plans), slices
            started.append((last, self._runner.start(StepPlan(number, list(last.values())))))
            if len(started) == self._runner.depth:
                self._note(*started.popleft())
            slices = {}
            drawing = [(index, each, piece) for index, (each, piece) in enumerate(last.items()) if piece.draw]
            for draw, (index, each, piece) in enumerate(drawing):
                drafted = self._drafts[each].tokens
                if turn < counts[each] and len(drafted) == turn - len(started):
                    token = InFlight(number, index) if started else drafted[-1:]
                    if after := self._slice(each, piece.start + piece.length, token, draw):
                        slices[each] = after
        while started:
            self._note(*started.popleft())

    def _note(self, slices: dict[Sequence, Slice], results: Results) -> None:
        """After a draw that gave no usable token, those of later steps are dropped."""
        for (each, piece), result in zip(slices.items(), results(), strict=True):
            draft, end, length = self._drafts[each], piece.start + piece.length, self._length(each)
            assert draft.allocation
            draft.computed = min(end, length)
            self.cache.commit(draft.allocation, min(end, length - 1))  # the last may be computed again
            is_next = end == length + len(draft.tokens)
            if is_next and result.token_ids and result.token_ids[0] < self._vocab_size:
                draft.tokens += result.token_ids
            elif is_next:  # or one whose logits are never finite would run in every step
                draft.rate.note(False)
                self._rate.note(False)
