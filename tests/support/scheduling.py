"""Runs a scheduler on a runner whose cache holds the prefixes themselves, so that a wrong block shows."""

from collections import Counter, defaultdict, deque
from dataclasses import astuple

import pytest

from tests.support.engines import Answer
from tokenloom.protocol.tokens import Load, TokenScore
from tokenloom_worker.kv_cache import policies
from tokenloom_worker.kv_cache.groups import CacheGroups
from tokenloom_worker.scheduling.plan import InFlight, Limits, SliceResult
from tokenloom_worker.scheduling.scheduler import Scheduler

STOP = 0


def next_token(prefix, choice):
    return hash((*prefix, choice)) % 7


def expected_tokens(each, choice):
    tokens = list(each.prompt)
    while len(tokens) < len(each.prompt) + each.sampling.max_tokens:
        tokens.append(next_token(tokens, choice))
        if tokens[-1] in each.sampling.stop_token_ids:
            break
    return tokens[len(each.prompt) :]


class Bench:
    def __init__(
        self,
        blocks=64,
        block_size=4,
        tokens=64,
        size=8,
        prefix_cache=True,
        stages=1,
        host=0,
        windows=(None,),
        states=(0, 0),
    ):
        groups, lengths = CacheGroups(windows), range(1, 4 * blocks * block_size)
        context = max(length for length in lengths if groups.most_blocks(length, block_size, tokens) <= blocks)
        self.limits = Limits(blocks, block_size, context, tokens, size, host, groups, *states)
        self.scheduler = Scheduler(self.limits, prefix_cache, stages)
        self.answers = defaultdict(Answer)
        self.outstanding = deque()
        self.computed = 0
        self._slots = {}
        self._results = {}
        self._host = {}
        self._arriving = {}

    def plan(self):
        if plan := self.scheduler.plan():
            assert sum(piece.length for piece in plan.slices) <= self.limits.max_batch_tokens
            assert len(plan.slices) <= self.limits.max_batch_size
            self.outstanding.append(plan)
        return plan

    def commit(self, error=None):
        plan = self.outstanding.popleft()
        self._transfer(plan)
        written = Counter(slot for piece in plan.slices for _, _, slot in self._written(piece))
        read = {slot for piece in plan.slices for _, _, slot in self._read(piece)}
        assert max(written.values()) == 1
        assert not read & written.keys()
        self._results[plan.number] = [self._compute(piece) for piece in plan.slices]
        results = [SliceResult(error=error)] * len(plan.slices) if error else self._results[plan.number]
        for event in self.scheduler.commit(plan, results):
            assert self.answers[event.key, event.choice].finish_reason is None
            self.answers[event.key, event.choice].add(event)

    def step(self, error=None):
        self.plan()
        self.commit(error)

    def finish(self):
        for _ in range(20_000):
            if not self.plan() and not self.outstanding:
                assert self.scheduler.load == Load(0, 0, 0.0)
                return
            self.commit()
        pytest.fail("the requests never ended")

    def check_references(self):
        pool = self.scheduler.cache.pool
        held = Counter(block for sequence in self.scheduler.queue.running for block in sequence.blocks.blocks())
        assert [pool.users(block) for block in range(pool.size)] == [held[block] for block in range(pool.size)]
        assert pool.available == pool.size - len(held)

    def _transfer(self, plan):
        """A load lands as late as it may, and nothing may touch its block meanwhile."""
        offsets, transfers = range(self.limits.block_size), plan.transfers
        self._slots |= self._arriving
        self._arriving = {}
        if not transfers:
            return
        self._host |= {slot: [self._slots[block, offset] for offset in offsets] for block, slot in transfers.saves}
        assert all(slot < self.limits.host_blocks for slot in self._host)
        loaded = {(block, at): self._host[slot][at] for block, slot in transfers.loads for at in offsets}
        if transfers.urgent:
            self._slots |= loaded
        else:
            self._arriving = loaded
            used = {slot for piece in plan.slices for _, _, slot in (*self._read(piece), *self._written(piece))}
            assert not loaded.keys() & used

    def _slot(self, piece, group, index):
        return piece.block_tables[group][index // self.limits.block_size], index % self.limits.block_size

    def _read(self, piece):
        """As the CPU kernels do: from the start of the span that the first token's window begins in."""
        for group, window in enumerate(self.limits.groups.windows):
            first = max(piece.start + 1 - window, 0) if window else 0
            for index in range(first - first % policies.KEY_SPAN, piece.start):
                yield group, index, self._slot(piece, group, index)

    def _written(self, piece):
        for group in range(len(self.limits.groups)):
            for index in range(piece.start, piece.start + piece.length):
                yield group, index, self._slot(piece, group, index)

    def _compute(self, piece):
        tokens = piece.tokens
        if isinstance(tokens, InFlight):
            tokens = self._results[tokens.plan][tokens.slice].token_ids
        _, prefix = self._slots[self._slot(piece, 0, piece.start - 1)] if piece.start else (0, ())
        assert len(prefix) == piece.start
        for group, index, slot in self._read(piece):
            assert self._slots[slot] == (group, prefix[: index + 1]), "this slot was computed for something else"
        prefix = (*prefix, *tokens)
        for group, index, slot in self._written(piece):
            self._slots[slot] = group, prefix[: index + 1]
        self.computed += len(tokens)
        scores = []
        if piece.scoring:  # the "logprob" is the position that it was taken at
            scores = [TokenScore(t, p) for p, t in enumerate(piece.scoring.targets, piece.start + piece.scoring.offset)]
        if not piece.draw:
            return SliceResult(prompt_logprobs=scores)
        assert piece.draw.position == len(prefix)
        known = prefix[:-1] if isinstance(piece.tokens, InFlight) else prefix
        if piece.draw.sampling.penalizes:
            answered = Counter(known[piece.draw.prompt_length :])
            assert list(zip(*astuple(piece.draw.seen)[:2], strict=True)) == [
                (t, answered[t]) for t in dict.fromkeys(known)
            ]
        return SliceResult([next_token(prefix, piece.draw.choice)], prompt_logprobs=scores)
