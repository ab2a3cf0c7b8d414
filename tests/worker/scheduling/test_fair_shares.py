"""How the scheduler shares batch slots between keys and requests, and a step's tokens between prompts."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.support.engines import request
from tests.support.scheduling import Bench, expected_tokens


def of(tenant, weight=1, n=1, max_tokens=200, prompt=(1, 2, 3), **settings):
    return replace(request(list(prompt), max_tokens, n, **settings), tenant=tenant, tenant_weight=weight)


def settled(bench, *requests):
    """Adds them one after another. Returns each one's batch slots, once those no longer change."""
    for key, each in enumerate(requests):
        bench.scheduler.add(key, each)
        for _ in range(3):
            bench.step()
    preemptions = bench.scheduler.totals.preemptions
    for _ in range(5):
        bench.step()
    assert bench.scheduler.totals.preemptions == preemptions
    slots = Counter(sequence.key for sequence in bench.scheduler.queue.running)
    return [slots[key] for key in range(len(requests))]


@pytest.mark.parametrize(
    ("requests", "slots"),
    [
        ([of("a", n=22), of("b", 10)], [21, 1]),
        ([of("a", n=22), of("b", 10, n=22)], [2, 20]),
        ([of("b", 10, n=22), of("a", n=22)], [20, 2]),
        ([of("b", 1000, n=22), of("a", n=22)], [21, 1]),
        ([of("a", n=22), of("b", 1000, n=22)], [1, 21]),
        ([of("", n=22), of("")], [21, 1]),
        ([of("", n=22), of("", n=22), of("", n=2)], [10, 10, 2]),
        ([of("a", n=22), of("a", n=22), of("b", n=22)], [6, 5, 11]),
        ([of("b", n=22), of("a", n=22), of("a")], [11, 10, 1]),
        ([of("a", n=22), of("b", 10, priority=1)], [22, 0]),
        ([of("b", 10, n=22), of("a", n=20, priority=-1)], [2, 20]),
    ],
)
def test_keys_share_the_batch_slots_by_weight_and_a_keys_requests_equally(requests, slots):
    assert settled(Bench(blocks=1024, size=22), *requests) == slots


def test_many_requests_get_a_key_no_more_than_one_request_would():
    assert settled(Bench(blocks=1024, size=8), *[of("a")] * 8, of("b", n=8)) == [1, 1, 1, 1, 0, 0, 0, 0, 4]


def test_a_request_that_fills_the_cache_gives_blocks_to_a_newcomer_and_both_keep_their_answers():
    bench, many, one = Bench(blocks=40, size=64), of("a", n=12, max_tokens=40), of("b", max_tokens=30, prompt=[5] * 20)
    bench.scheduler.add(0, many)
    while bench.scheduler.totals.preemptions == 0:
        bench.step()
    bench.scheduler.add(1, one)
    for _ in range(30):
        bench.step()
    assert bench.answers[1, 0].tokens == expected_tokens(one, 0)
    bench.finish()
    assert [bench.answers[0, choice].tokens for choice in range(12)] == [expected_tokens(many, n) for n in range(12)]


def first_token_steps(bench, arrivals, steps):
    """`arrivals` gives the prompt lengths that come before a step. Returns the steps that each waited, by its key."""
    came, waited = [], {}
    for step in range(steps):
        for length in arrivals(step):
            bench.scheduler.add(len(came), request([1] * length, 1, cache_salt=str(len(came))))
            came.append(step)
        if bench.plan():
            bench.commit()
        waited |= {key: step + 1 - came[key] for key, _ in bench.answers if key not in waited}
    return waited


def test_a_short_prompt_behind_two_long_ones_is_in_the_next_step():
    waited = first_token_steps(Bench(blocks=200, tokens=40), lambda step: {0: [150, 150], 1: [3]}.get(step, []), 10)
    assert waited == {2: 1, 0: 4, 1: 8}


def test_long_prompts_get_half_of_every_step_however_many_short_ones_come():
    waited = first_token_steps(
        Bench(blocks=400, tokens=40, size=64), lambda step: [200] * 2 * (not step) + [4] * 12, 22
    )
    assert (waited[0], waited[1]) == (10, 20)


def test_prompts_of_like_length_take_turns_so_that_the_second_finds_their_prefix_cached():
    bench = Bench(tokens=16)
    for key, ending in enumerate([[2] * 9, [3]]):
        bench.scheduler.add(key, request([1] * 64 + ending, 1))
    bench.finish()
    assert bench.computed == 64 + 9 + 1
