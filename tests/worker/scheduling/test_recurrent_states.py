"""Slots and snapshots of recurrent state, without a model: a slot holds the very tokens that it sums up."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.drafting import SteadyPace
from tests.support.engines import request
from tests.support.scheduling import STOP, Bench, expected_tokens, next_token
from tests.support.seeds import seeds
from tokenloom_worker.kv_cache import policies
from tokenloom_worker.kv_cache.states import LEAST_SLOTS, most_sequences
from tokenloom_worker.ops.state_slots import NO_SLOT
from tokenloom_worker.runner.draft_rows import spread_drafts, verify_drafts
from tokenloom_worker.speculation.policy import Speculator

END = 9  # of a message; never drawn


class StateBench(Bench):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.written = 0
        self._states, self._host_states, self._arriving_states = {}, {}, {}

    def check_references(self):
        super().check_references()
        pool = self.scheduler.cache.states.pool
        held = Counter(slot for each in self.scheduler.queue.running for slot in each.blocks.states.slots.values())
        assert [pool.users(slot) for slot in range(pool.size)] == [held[slot] for slot in range(pool.size)]

    def _transfer(self, plan):
        super()._transfer(plan)
        self._states |= self._arriving_states
        self._arriving_states = {}
        if transfers := plan.state_transfers:
            self._host_states |= {copy: self._states[slot] for slot, copy in transfers.saves}
            loaded = {slot: self._host_states[copy] for slot, copy in transfers.loads}
            (self._states if transfers.urgent else self._arriving_states).update(loaded)
        writes = [[slot for _, slot in piece.state.writes] for piece in plan.slices]
        assert max(Counter(itertools.chain(*writes, self._arriving_states)).values()) == 1
        for piece, own in zip(plan.slices, writes, strict=True):
            assert piece.state.read in own or all(piece.state.read not in other for other in writes)

    def _compute(self, piece):
        rows = spread_drafts([piece])
        results = [Bench._compute(self, row) for row in rows]
        _, tokens = self._slots[self._slot(piece, 0, rows[-1].start + rows[-1].length - 1)]
        assert (() if piece.state.read == NO_SLOT else self._states[piece.state.read]) == tokens[: piece.start]
        self._states |= {slot: tokens[: piece.start + row + 1] for row, slot in piece.state.writes}
        self.written += len(piece.state.writes)
        return verify_drafts([piece], results)[0]


class Moody:
    """A grammar that allows anything but has draws made again, and a proposer that is right most of the time."""

    seconds, error = 0, None

    def __init__(self, draw):
        self._draw = draw

    def can_accept(self, tokens):
        return self._draw.random() < 0.7

    def accept(self, token):
        return False

    def forced(self):
        return ()

    def allows(self, tokens):
        return len(tokens)

    def acceptance_rates(self, sequence):
        return iter([0.9] * self._draw.choice([0, 2, 5]))

    def propose(self, counts):
        drafts = {sequence: [] for sequence in counts}
        for sequence, own in drafts.items():
            for _ in range(counts[sequence]):
                own.append(next_token([*sequence.tokens, *own], sequence.choice) + (self._draw.random() < 0.2))
        return drafts

    def forget(self, sequence):
        pass


@pytest.mark.parametrize("seed", seeds(30, 60))
def test_under_random_traffic_every_step_reads_the_right_state_and_no_slot_leaks(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(policies, "KEY_SPAN", draw.choice([1, 4]))
    windows = draw.choice([(None,), (None,), (None, 5), (None, 2, 9)])
    slots, host = draw.choice([LEAST_SLOTS, 4, 6, 10, 30]), seed % 3 * 10
    sizes = (draw.randint(8, 40) * len(windows), draw.choice([1, 2, 4]), draw.randint(1, 24), most_sequences(slots))
    bench = StateBench(*sizes, draw.random() < 0.9, draw.choice([1, 1, 3]), 4 * host, windows, (slots, host))
    bench.scheduler.turns.seconds = 3600
    bench.scheduler.speculation = Speculator(Moody(draw), SteadyPace()) if seed % 2 else None
    depth, longest = draw.choice([1, 2, 4]), min(bench.limits.max_model_len, 64)
    stems, requests, aborted = [draw.choices(range(7), k=longest) for _ in range(3)], [], set()
    for _ in range(300):
        action = draw.random()
        if action < 0.08:
            length = draw.randint(1, longest - 1)
            each = request(
                draw.choice(stems)[: length - 1] + draw.choices(range(7)),
                draw.randint(1, longest - length),
                n=draw.choice([1, 1, 3]),
                priority=draw.choice([0, 0, -1, 1]),
                stop_token_ids=frozenset(draw.choice([(), (STOP,)])),
                prompt_logprobs=draw.choice([None, None, 0]),
            )
            tenant = draw.choice([1, 1, 5])
            each = replace(each, tenant=str(tenant), tenant_weight=tenant, turn=len(requests) + 1)
            bench.scheduler.add(len(requests), each, dict.fromkeys(range(draw.choice([0, 3])), Moody(draw)))
            requests.append(each)
        elif action < 0.1 and requests:
            bench.scheduler.abort(key := draw.randrange(len(requests)))
            aborted.add(key)
        elif action < 0.2:
            bench.scheduler.turns.keep(draw.randint(0, len(requests)), draw.randint(0, len(requests)))
        elif (len(bench.outstanding) == depth or not bench.plan()) and bench.outstanding:
            bench.commit()
        bench.check_references()
    bench.finish()
    assert bench.scheduler.cache.states.pool.available == slots
    for each in requests:
        bench.scheduler.turns.keep(0, each.turn)
    assert [pool.kept for pool in bench.scheduler.cache.pools] == [0, 0]
    for key, each in enumerate(requests):
        for choice in each.choices:
            tokens, expected = bench.answers[key, choice].tokens, expected_tokens(each, choice)
            assert tokens == (expected[: len(tokens)] if key in aborted else expected)


def message(length, seed):
    return [*random.Random(seed).choices(range(7), k=length), END]


class Chats:
    def __init__(self, slots=16, blocks=1024, host=0):
        self.bench, self._keys = (
            StateBench(blocks, 16, 384, 4, host=host * 200, states=(slots, host)),
            itertools.count(),
        )

    def ask(self, prompt, tokens=40, **options):
        """The answer, and how many of the prompt's tokens came from the cache."""
        self.bench.scheduler.add(key := next(self._keys), request(prompt, tokens, stop_token_ids={END}, **options))
        self.bench.finish()
        return self.bench.answers[key, 0].tokens, self.bench.answers[key, 0].cached_tokens


@pytest.fixture
def chats(monkeypatch):
    monkeypatch.setattr(Bench, "_read", lambda self, piece: ())  # checking every key in every step would take minutes
    return Chats()


@pytest.mark.parametrize("length", range(1000, 1016, 3))
def test_the_next_turn_reuses_a_long_prompt_although_the_template_rewrites_its_end(chats, length):
    history, opening = message(length, 0), [7, 7, 7, 8, 8, 8, 8]  # as `assistant <think>`, which the next turn drops
    prompt = []
    for turn in range(4):
        last, prompt = prompt, [*history, *message(15, turn), *opening]
        answer, cached = chats.ask(prompt)
        assert cached >= max(0.95 * len(last), len(last) - len(opening) - 15)
        history = [*prompt[:-4], *answer[-10:], END]


def test_the_next_turn_reuses_a_long_answer_that_is_kept_as_it_was(chats):
    answer, _ = chats.ask(prompt := message(50, 0), 500)
    assert chats.ask([*prompt, *answer, END, *message(10, 1)])[1] == 544


def test_other_chats_reuse_a_system_prompt_and_an_edit_reuses_all_before_its_message(chats):
    system, history = message(500, 0), [*message(300, 1), *message(300, 2)]
    chats.ask([*system, *history, *message(300, 3), 7])
    assert chats.ask([*system, *message(300, 4), 7])[1] == 496
    assert chats.ask([*system, *history, *message(300, 5), 7])[1] == 1088


def test_text_without_messages_is_reused_up_to_its_tail_or_to_where_prompts_have_parted(chats):
    text = message(2000, 0)[:-1]
    chats.ask([*text, *[7] * 40])
    assert chats.ask([*text, *[8] * 40])[1] >= 0.95 * 2040
    assert [chats.ask([*text[:1000], *[token] * 500])[1] for token in (7, 8)] == [0, 992]


def test_after_many_tool_calls_a_rewrite_from_far_back_still_reuses_most_of_what_came_before(chats):
    steps = [message(249, step) for step in range(24)]
    for count in range(1, len(steps) + 1):  # they leave far more snapshots than there are slots
        chats.ask([*itertools.chain(*steps[:count]), 7], 2)
    assert 3500 - 1024 <= chats.ask([*itertools.chain(*steps[:14]), *message(500, 99)])[1] <= 3500


def test_a_long_chat_takes_few_slots_and_writes_one_state_in_most_steps(chats):
    chats.ask([token for turn in range(30) for token in message(100, turn)], 300)
    pool = chats.bench.scheduler.cache.states.pool
    assert len(pool._key_of) <= 6
    assert chats.bench.written <= 299 + 8 + 6  # steps of the answer, steps of the prompt, and snapshots


def test_the_choices_of_a_request_compute_its_prompt_once(chats):
    chats.ask(message(999, 0), 1, n=4)
    assert chats.bench.computed == 1000 + 3 * (1000 - 992)


def test_a_preempted_answer_goes_on_from_its_last_block(chats):
    bench, each = chats.bench, request(message(99, 0), 200)
    bench.scheduler.add(0, each)
    for _ in range(150):
        bench.step()
    for key in range(1, 5):
        bench.scheduler.add(key, replace(request([key], 2), priority=-1))
    bench.finish()
    assert (bench.scheduler.totals.preemptions, bench.answers[0, 0].tokens) == (1, expected_tokens(each, 0))
    assert bench.computed <= 299 + 4 * 2 + 16


@pytest.mark.usefixtures("chats")
@pytest.mark.parametrize(("host", "cached"), [(0, 0), (16, 288)])
def test_an_evicted_snapshot_comes_back_from_swap(host, cached):
    chats = Chats(slots=7, host=host)
    for seed in range(4):
        chats.ask(message(299, seed))
    assert chats.ask(message(299, 0))[1] == cached
