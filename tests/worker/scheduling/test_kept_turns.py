"""A turn that ends in a tool call stays cached ahead of other prefixes. `Bench` checks every key that a step reads."""

import itertools
from dataclasses import replace

import pytest

from tests.support.engines import random_tokens, request
from tests.support.scheduling import Bench
from tokenloom_worker.kv_cache.kept_turns import KeptTurns


class Worker(Bench):
    """Its cache holds 400 tokens, and it keeps turns for 10 seconds."""

    def __init__(self, blocks=100, **options):
        super().__init__(blocks, **options)
        self.now, self._keys = 0, itertools.count()
        self.turns = self.scheduler.turns = KeptTurns(self.scheduler.cache.pools, 10, lambda: self.now)

    def ask(self, seed, length, turn=0, tenant="", previous=0, calls=True):
        """Returns its cached tokens. Prompts with one seed begin alike."""
        key = next(self._keys)
        self.scheduler.add(key, replace(request(random_tokens(length, seed), 1), turn=turn, tenant=tenant))
        self.finish()
        self.turns.keep(turn if calls else 0, previous)
        self.check_references()
        return self.answers[key, 0].cached_tokens

    def flood(self, tenant=""):
        for _ in range(12):
            self.ask(1000 + next(self._keys), 60, tenant=tenant)


@pytest.mark.parametrize("kind", [{}, {"windows": (None, 16), "blocks": 200}, {"states": (8, 0)}], ids=str)
@pytest.mark.parametrize("calls", [True, False])
def test_only_a_turn_that_ends_in_a_call_outlasts_a_flood_of_other_prompts(kind, calls):
    worker = Worker(**kind)
    worker.ask(1, 120, turn=1, calls=calls)
    worker.flood()
    assert worker.ask(1, 150) == (120 if calls else 0)


def test_a_turn_is_kept_for_a_limited_time():
    worker = Worker()
    worker.ask(1, 120, turn=1)
    worker.now = 10
    worker.flood()
    assert worker.ask(1, 150) == 0


def test_each_turn_takes_the_place_of_the_last_and_the_final_answer_frees_all():
    worker = Worker()
    worker.ask(1, 80, turn=1)
    worker.ask(1, 120, turn=2, previous=1)
    assert worker.scheduler.cache.pool.kept == 30
    worker.ask(1, 160, turn=3, previous=2, calls=False)
    assert worker.scheduler.cache.pool.kept == 0


def test_a_request_that_needs_the_room_gets_it_and_the_turn_loses_only_its_end():
    worker = Worker()
    worker.ask(1, 300, turn=1)
    worker.ask(2, 360)
    assert worker.scheduler.totals.preemptions == 0
    assert worker.ask(1, 301) == 40


def test_turns_past_the_share_are_not_kept_and_displace_no_earlier_one():
    worker = Worker()
    for turn in range(1, 5):
        worker.ask(turn, 100, turn=turn)
    worker.flood()
    assert [worker.ask(turn, 101) for turn in range(1, 5)] == [100, 100, 100, 0]


def test_one_key_gives_up_what_is_past_its_share_once_another_uses_the_cache():
    worker = Worker()
    for turn in range(1, 4):
        worker.ask(turn, 100, turn=turn, tenant="greedy")
    worker.ask(4, 100, turn=4, tenant="modest")
    worker.flood("greedy")
    assert [worker.ask(turn, 101) for turn in (1, 4, 2, 3)] == [100, 100, 0, 0]
