"""Guesses with a small model, which has a cache of its own and draws with the same random numbers."""

import itertools
import logging
import time
from collections import abc
from dataclasses import dataclass, field

from tokenloom.tokens import Sampling
from tokenloom_worker.runner.runner import Runner
from tokenloom_worker.scheduling.block_pool import BlockPool
from tokenloom_worker.scheduling.plan import Draw, Slice, StepPlan
from tokenloom_worker.scheduling.sequence import Sequence
from tokenloom_worker.scheduling.speculation import Rate

log = logging.getLogger(__name__)

_PRIOR = 0.7
_HORIZON = 256  # tokens; an answer may end long before its limit


@dataclass
class _Draft:
    sampling: Sampling
    anchor: int
    rate: Rate = field(default_factory=Rate)
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # of the sequence's tokens
    published: int = 0  # blocks
    guesses: list[int] = field(default_factory=list)  # for the tokens after those; all but the last are computed


class Drafter:
    """As `Guesser`. It reads a sequence only once guessing seems worth it, so under load it costs nothing."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        """`vocab_size` is that of the served model."""
        self.pool = BlockPool(runner.stage.limits.blocks)
        self._runner, self._limits, self._spec = runner, runner.stage.limits, runner.stage.decoder.spec
        self._vocab_size = vocab_size
        self._drafts: dict[Sequence, _Draft] = {}
        self._rate = Rate()  # of all sequences
        self._plans = itertools.count()
        self.seconds, rows = self._time(1), min(self._limits.block_size, self._limits.max_model_len)
        self._reading = self._time(rows) / rows  # seconds for each token that it has yet to read
        self._piece = max(32, int(8 * self.seconds / self._reading))  # that it reads at once, while every stream waits

    def odds(self, sequence: Sequence) -> abc.Iterator[float]:
        draft = self._drafts.get(sequence) or self._begin(sequence)
        if not draft.guesses:  # doubts wear off, or it would never try again
            draft.rate.fade()
            self._rate.fade()
            self.seconds *= 0.999
        elif len(sequence.tokens) > draft.computed:
            for index, (guess, token) in enumerate(zip(draft.guesses, sequence.tokens[draft.computed :], strict=False)):
                draft.rate.note(guess == token)
                self._rate.note(guess == token)
                if guess != token:
                    break
                draft.computed += index + 1 < len(draft.guesses)
            draft.guesses = []
        room, rate = self._limits.max_model_len - len(sequence.tokens), draft.rate.get(self._rate.get(_PRIOR))
        # The guesses that are to come must also pay for the reading.
        debt = (len(sequence.tokens) - draft.computed) * self._reading / max(min(sequence.left, _HORIZON), 1)
        first = rate / (1 + debt / self.seconds) if debt and self.seconds else rate
        return itertools.islice(itertools.chain([first], itertools.repeat(rate)), max(room, 0))

    def guess(self, counts: abc.Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        if self.pool.available < self.pool.size // 4:
            for idle in [each for each, draft in self._drafts.items() if draft.blocks and each not in counts]:
                self.forget(idle)  # its full blocks stay findable until others need them
        placed = (each for each, count in counts.items() if self._place(each, len(each.tokens) + count - 1))
        drafts = {each: self._drafts[each] for each in itertools.islice(placed, self._limits.max_batch_size)}
        most = min(self._limits.max_batch_tokens, 2 * len(drafts) + self._piece)
        started, budget, slices = time.perf_counter(), most, {}
        for each, draft in drafts.items():
            draft.computed, draft.guesses = min(draft.computed, len(each.tokens) - 1), []
            if tokens := each.tokens[draft.computed : draft.computed + budget]:
                slices[each] = self._slice(each, draft.computed, tokens)
                budget -= len(tokens)
        steady = most - budget <= 2 * len(slices)  # none has to catch up
        try:
            while slices:
                slices = self._step(slices, counts)
        except Exception as error:
            self._runner.recover(error)
            log.exception("a step of the draft model failed")
        guesses = {each: draft.guesses for each, draft in drafts.items() if draft.guesses}
        if steady and guesses:
            each_took = (time.perf_counter() - started) / sum(map(len, guesses.values()))
            self.seconds += (min(each_took, 2 * self.seconds) - self.seconds) * 0.2
        return guesses

    def forget(self, sequence: Sequence) -> None:
        if draft := self._drafts.pop(sequence, None):
            self.pool.release(draft.blocks)

    def _time(self, rows: int) -> float:
        piece, times = Slice(0, [0] * rows, [0], Draw(Sampling(max_tokens=1), 0, rows, rows)), []
        for _ in range(3):
            started = time.perf_counter()
            self._runner.start(StepPlan(next(self._plans), [piece]))()
            times.append(time.perf_counter() - started)
        return min(times)

    def _begin(self, sequence: Sequence) -> _Draft:
        filters = {
            name: getattr(sequence.sampling, name) for name in ("seed", "temperature", "top_p", "top_k", "min_p")
        }
        anchor, _ = self._spec.read_prompt(sequence.tokens[: sequence.prompt_length])
        draft = self._drafts[sequence] = _Draft(Sampling(max_tokens=1, **filters), anchor)
        return draft

    def _place(self, sequence: Sequence, tokens: int) -> bool:
        draft, size = self._drafts[sequence], self._limits.block_size
        hashes = (sequence.block_hash(index, size) for index in range((len(sequence.tokens) - 1) // size))
        hits = () if draft.blocks else self.pool.find(hashes)
        blocks = self.pool.take(max(-(-tokens // size) - len(draft.blocks) - len(hits), 0), hits)
        if blocks is not None and hits:
            draft.computed, draft.published = len(hits) * size, len(hits)
        draft.blocks += blocks or ()
        return blocks is not None

    def _slice(self, sequence: Sequence, start: int, tokens: abc.Sequence[int]) -> Slice:
        draft, end = self._drafts[sequence], start + len(tokens)
        draw = Draw(draft.sampling, sequence.choice, end, sequence.prompt_length)
        known = [token if token < self._spec.vocab_size else 0 for token in tokens]
        return Slice(start, known, draft.blocks, draw if end >= len(sequence.tokens) else None, None, draft.anchor)

    def _step(self, slices: dict[Sequence, Slice], counts: abc.Mapping[Sequence, int]) -> dict[Sequence, Slice]:
        """Runs these, and returns those of the next step."""
        results = self._runner.start(StepPlan(next(self._plans), list(slices.values())))()
        following, size = {}, self._limits.block_size
        for (each, piece), result in zip(slices.items(), results, strict=True):
            draft, end = self._drafts[each], piece.start + piece.length
            draft.computed = min(end, len(each.tokens))
            for index in range(draft.published, draft.computed // size):
                self.pool.publish(draft.blocks[index], each.block_hash(index, size))
                draft.published = index + 1
            if result.token_ids and result.token_ids[0] < self._vocab_size:
                draft.guesses += result.token_ids
                if len(draft.guesses) < counts[each]:
                    following[each] = self._slice(each, end, result.token_ids)
        return following
