"""Proposes with a small model, which has a KV cache of its own and draws with the same random numbers."""

import itertools
import logging
import time
from collections import abc, deque
from dataclasses import dataclass, field

from tokenloom.protocol.tokens import Sampling
from tokenloom_worker.kv_cache.manager import Allocation
from tokenloom_worker.kv_cache.states import NO_STATE
from tokenloom_worker.runner.runner import Results, Runner
from tokenloom_worker.scheduling.plan import InFlight, SamplingMetadata, Slice, StepPlan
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
    computed: int = 0  # of the sequence's tokens
    tokens: list[int] = field(default_factory=list)  # drafted after those; all but the last are computed


class DraftModel:
    """A `Proposer`. It reads a sequence only once drafting seems worth it, so under load it costs nothing."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        """`vocab_size` is that of the served model."""
        self._runner, self._limits, self._spec = runner, runner.stage.limits, runner.stage.decoder.spec
        self.cache = self._limits.cache_manager()
        self._vocab_size = vocab_size
        self._drafts: dict[Sequence, _Draft] = {}
        self._rate = AcceptanceRate()  # of all sequences
        self._plans = itertools.count()
        self.seconds, rows = self._time(1), min(self._limits.block_size, self._limits.max_model_len)
        self._reading = self._time(rows) / rows  # seconds for each token that it has yet to read
        self._chunk = max(32, int(8 * self.seconds / self._reading))  # that it reads at once, while every stream waits

    def acceptance_rates(self, sequence: Sequence) -> abc.Iterator[float]:
        draft = self._drafts.get(sequence) or self._begin(sequence)
        if not draft.tokens:  # doubts wear off, or it would never try again
            draft.rate.fade()
            self._rate.fade()
            self.seconds *= 0.999
        elif len(sequence.tokens) > draft.computed:
            for index, (drafted, token) in enumerate(
                zip(draft.tokens, sequence.tokens[draft.computed :], strict=False)
            ):
                draft.rate.note(drafted == token)
                self._rate.note(drafted == token)
                if drafted != token:
                    break
                draft.computed += index + 1 < len(draft.tokens)
            draft.tokens = []
        room, rate = self._limits.max_model_len - len(sequence.tokens), draft.rate.get(self._rate.get(_PRIOR))
        # The drafts that are to come must also pay for the reading.
        debt = (len(sequence.tokens) - draft.computed) * self._reading / max(min(sequence.left, _HORIZON), 1)
        first = rate / (1 + debt / self.seconds) if debt and self.seconds else rate
        return itertools.islice(itertools.chain([first], itertools.repeat(rate)), max(room, 0))

    def propose(self, counts: abc.Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        states = self.cache.states
        if self.cache.usage > 0.75 or (states and states.pool.available < states.pool.size / 2):
            for idle in [each for each, draft in self._drafts.items() if draft.allocation and each not in counts]:
                self.forget(idle)  # its full blocks stay findable until others need them
        placed = itertools.islice(filter(self._place, counts), self._limits.max_batch_size)
        drafts = {each: self._drafts[each] for each in placed}
        most = min(self._limits.max_batch_tokens, 2 * len(drafts) + self._chunk)
        started, budget, slices = time.perf_counter(), most, {}
        for each, draft in drafts.items():
            draft.computed, draft.tokens = min(draft.computed, len(each.tokens) - 1), []
            if states and draft.allocation and draft.allocation.states:  # back to the last token that was accepted
                states.rollback(draft.allocation.states, draft.computed)
                states.commit(draft.allocation.states, draft.computed)
        for each, draft in drafts.items():
            if piece := self._slice(each, draft.computed, each.tokens[draft.computed : draft.computed + budget]):
                slices[each] = piece
                budget -= piece.length
        steady = most - budget <= 2 * len(slices)  # none has to catch up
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

    def _time(self, rows: int) -> float:
        tables, times = [[0]] * len(self._limits.groups), []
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
        draft, tokens = self._drafts[sequence], len(sequence.tokens)
        if draft.allocation:
            return self.cache.grow(draft.allocation, tokens)
        cached = self.cache.find_prefix(sequence.block_hash, tokens - 1)
        draft.allocation = self.cache.allocate(sequence.block_hash, cached, tokens)
        draft.computed = cached if draft.allocation else 0
        return draft.allocation is not None

    def _slice(self, sequence: Sequence, start: int, tokens: abc.Sequence[int] | InFlight) -> Slice | None:
        """Of as many of `tokens` as there are blocks for."""
        draft = self._drafts[sequence]
        assert draft.allocation
        count = 1 if isinstance(tokens, InFlight) else len(tokens)
        if (end := self.cache.extend(draft.allocation, start + count)) <= start:
            return None
        draws, states, own = end >= len(sequence.tokens), self.cache.states, draft.allocation.states
        if not (state := states.advance(own, start, end, may_redo=draws) if states and own else NO_STATE):
            return None
        draw = SamplingMetadata(draft.sampling, sequence.choice, end, sequence.prompt_length)
        if not isinstance(tokens, InFlight):
            tokens = [token if token < self._spec.vocab_size else 0 for token in tokens[: end - start]]
        tables = draft.allocation.block_tables
        return Slice(start, tokens, tables, draw if draws else None, None, draft.rope_length, state=state)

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
            for index, (each, piece) in enumerate(last.items()):
                drafted = self._drafts[each].tokens
                if piece.draw and turn < counts[each] and len(drafted) == turn - len(started):
                    token = InFlight(number, index) if started else drafted[-1:]
                    if after := self._slice(each, piece.start + piece.length, token):
                        slices[each] = after
        while started:
            self._note(*started.popleft())

    def _note(self, slices: dict[Sequence, Slice], results: Results) -> None:
        """After a draw that gave no usable token, those of later steps are dropped."""
        for (each, piece), result in zip(slices.items(), results(), strict=True):
            draft, end = self._drafts[each], piece.start + piece.length
            assert draft.allocation
            draft.computed = min(end, len(each.tokens))
            self.cache.commit(draft.allocation, min(end, len(each.tokens) - 1))  # the last may be computed again
            is_next = end == len(each.tokens) + len(draft.tokens)
            if is_next and result.token_ids and result.token_ids[0] < self._vocab_size:
                draft.tokens += result.token_ids
