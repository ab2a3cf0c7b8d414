"""The scheduler and the KV cache's manager, without a model."""

import random
from dataclasses import replace

import pytest

from benchmarks.suites.slots import unused_share
from tests.support.engines import request
from tests.support.scheduling import STOP, Bench, expected_tokens
from tests.support.seeds import seeds
from tokenloom.protocol.tokens import FinishReason, Load, TokenScore
from tokenloom_worker.kv_cache import policies
from tokenloom_worker.scheduling.plan import InFlight


@pytest.mark.parametrize("seed", seeds(75, 150))
def test_under_random_traffic_no_block_leaks_or_is_shared_wrongly_and_every_request_ends(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(policies, "KEY_SPAN", draw.choice([1, 4]))
    windows = draw.choice([(None,), (None,), (None, 5), (None, 2, 9), (6,)])
    sizes = (draw.randint(4, 24) * len(windows), draw.choice([1, 2, 4]), draw.randint(1, 24), draw.randint(1, 6))
    bench = Bench(*sizes, draw.random() < 0.9, draw.choice([1, 1, 3]), seed % 3 * seed % 40, windows)
    depth, longest = draw.choice([1, 1, 2, 4]), min(bench.limits.max_model_len, 64)
    stems = [draw.choices(range(7), k=longest) for _ in range(3)]
    requests, aborted = [], set()
    for _ in range(300):
        action = draw.random()
        if action < 0.12:
            length = draw.randint(1, longest - 1)
            prompt = draw.choice(stems)[: length - 1] + draw.choices(range(7))
            each = request(
                prompt,
                draw.randint(1, longest - length),
                n=draw.choice([1, 1, 3]),
                priority=draw.choice([0, 0, -1, 1]),
                stop_token_ids=frozenset(draw.choice([(), (STOP,)])),
                prompt_logprobs=draw.choice([None, None, 0]),
                presence_penalty=draw.choice([0, 0, 1]),
            )
            tenant = draw.choice([1, 1, 5])
            bench.scheduler.add(len(requests), replace(each, tenant=str(tenant), tenant_weight=tenant))
            requests.append(each)
        elif action < 0.16 and requests:
            key, choice = draw.randrange(len(requests)), draw.choice([None, 0, 1])
            bench.scheduler.abort(key, choice)
            aborted |= {(key, index) for index in range(3) if choice in (None, index)}
        elif (len(bench.outstanding) == depth or not bench.plan()) and bench.outstanding:
            bench.commit()
        bench.check_references()
    bench.finish()
    bench.check_references()

    for key, each in enumerate(requests):
        for choice in each.choices:
            answer, expected = bench.answers[key, choice], expected_tokens(each, choice)
            if (key, choice) in aborted:
                assert answer.tokens == expected[: len(answer.tokens)]
                continue
            stopped = expected[-1] in each.sampling.stop_token_ids
            assert (answer.tokens, answer.finish_reason) == (
                expected,
                FinishReason.STOP if stopped else FinishReason.LENGTH,
            )
            scored = each.prompt if choice == 0 and each.sampling.prompt_logprobs is not None else []
            assert answer.prompt_logprobs == [
                TokenScore(token, index - 1 if index else None) for index, token in enumerate(scored)
            ]


def test_a_prompt_of_whole_blocks_hits_the_cache_but_recomputes_its_last_token():
    bench = Bench()
    for key in range(2):
        bench.scheduler.add(key, request([1, 2, 3, 4, 5, 6, 1, 2]))
        bench.finish()
    assert [bench.answers[key, 0].cached_tokens for key in range(2)] == [0, 4]
    assert bench.answers[0, 0] == bench.answers[1, 0]


@pytest.mark.parametrize(("prefix_cache", "salt", "hits"), [(True, "a", 16), (True, "b", 0), (False, "a", 0)])
def test_only_requests_with_one_salt_share_a_prefix(prefix_cache, salt, hits):
    bench = Bench(prefix_cache=prefix_cache)
    for key, each in enumerate(["a", salt]):
        bench.scheduler.add(key, request([1] * 17, cache_salt=each))
        bench.finish()
    assert bench.answers[1, 0].cached_tokens == hits


@pytest.mark.parametrize(("ending", "hits"), [("cancel", 8), ("fail", 0)])
def test_a_prefill_that_ends_early_leaves_only_soundly_computed_blocks_to_hit(ending, hits):
    bench, each = Bench(tokens=10), request([1, 2, 3] * 12)
    bench.scheduler.add(0, each)
    bench.step()
    if ending == "cancel":
        bench.plan()
        bench.scheduler.abort(0)
        bench.commit()
    else:
        bench.step(error="broken")
        assert bench.answers[0, 0].error == "broken"
    bench.scheduler.add(1, each)
    bench.finish()
    assert (bench.answers[1, 0].cached_tokens, bench.answers[1, 0].tokens) == (hits, expected_tokens(each, 0))


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_choices_of_a_request_share_its_prompt(prefix_cache):
    bench = Bench(prefix_cache=prefix_cache)
    bench.scheduler.add(0, request([1] * 41, max_tokens=3, n=5))
    bench.step()
    bench.step()
    assert bench.scheduler.load == Load(5, 0, (10 + 5) / 64)
    bench.finish()
    assert bench.computed == 40 + 5 * 3


def test_two_requests_that_outgrow_the_cache_finish_without_taking_turns_for_ever():
    bench, requests = Bench(blocks=8), [request([first] * 4, max_tokens=20) for first in (1, 2)]
    for key, each in enumerate(requests):
        bench.scheduler.add(key, each)
    bench.finish()
    assert [bench.answers[key, 0].tokens for key in range(2)] == [expected_tokens(each, 0) for each in requests]
    assert bench.scheduler.totals.preemptions == 1


@pytest.mark.parametrize("limit", [{"size": 1}, {"blocks": 8}], ids=["batch full", "cache full"])
def test_an_urgent_request_preempts_a_running_one_and_an_equal_one_waits(limit):
    bench = Bench(**limit)
    for key, priority in enumerate([0, 0, -1]):
        bench.scheduler.add(key, request([key + 1] * 20, max_tokens=10, priority=priority))
        bench.step()
    assert [len(bench.answers[key, 0].tokens) for key in range(3)] == [2, 0, 1]


def test_nothing_is_preempted_for_a_request_that_would_still_not_fit():
    bench = Bench(blocks=10)
    for key, (priority, length) in enumerate([(-2, 21), (5, 2), (0, 21)]):
        bench.scheduler.add(key, request([key + 1] * length, priority=priority))
        bench.step()
    assert (bench.scheduler.totals.preemptions, bench.scheduler.load.waiting) == (0, 1)


def test_a_running_stream_gets_a_token_in_every_step_of_a_long_prefill():
    bench = Bench(tokens=8)
    bench.scheduler.add(0, request([1], max_tokens=50))
    bench.step()
    bench.scheduler.add(1, request([2] * 70, priority=-1))
    for _ in range(10):
        bench.step()
    assert [len(bench.answers[key, 0].tokens) for key in range(2)] == [11, 1]


def test_a_pipeline_gets_an_even_batch_for_each_stage_and_no_token_in_flight():
    bench = Bench(size=9, stages=3)
    for key in range(9):
        bench.scheduler.add(key, request([key, 1], 10))
    for _ in range(5):
        plans = [bench.plan() for _ in range(3)]
        assert ([len(plan.slices) for plan in plans], bench.plan()) == ([3, 3, 3], None)
        assert not any(isinstance(piece.tokens, InFlight) for plan in plans for piece in plan.slices)
        for _ in plans:
            bench.commit()


def test_the_chunks_of_one_long_prompt_fill_a_pipeline():
    bench = Bench(tokens=8, stages=3)
    bench.scheduler.add(0, request([1] * 30))
    assert [bench.plan().slices[0].start for _ in range(3)] == [0, 8, 16]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_preempted_request_comes_back_from_the_host_and_computes_less_than_a_block_again(prefix_cache):
    computed, requests = [], [request([first] * 4, max_tokens=28) for first in (1, 2)]
    for host in (0, 8):
        bench = Bench(blocks=8, host=host, prefix_cache=prefix_cache)
        for key, each in enumerate(requests):
            bench.scheduler.add(key, each)
        bench.finish()
        assert [bench.answers[key, 0].tokens for key in range(2)] == [expected_tokens(each, 0) for each in requests]
        computed.append(bench.computed - 2 * 31)
    assert computed == [16, 0]


def evicting(bench, *firsts):
    """Runs a prompt that fills the cache for each, and returns the last one's hits."""
    for first in firsts:
        bench.scheduler.add(key := len(bench.answers), each := request([first] * 29, max_tokens=2))
        bench.finish()
        assert bench.answers[key, 0].tokens == expected_tokens(each, 0)
    return bench.answers[key, 0].cached_tokens


@pytest.mark.parametrize(("host", "hits"), [(0, 0), (7, 0), (10, 12), (14, 28)])
def test_an_evicted_prefix_is_found_on_the_host_which_drops_its_end_first(host, hits):
    assert evicting(Bench(blocks=8, host=host), 1, 2, 3, 1) == hits


def test_without_a_prefix_cache_finished_requests_are_not_saved():
    evicting(bench := Bench(blocks=8, host=20, prefix_cache=False), 1, 2, 3)
    assert bench.scheduler.cache.host.saved == 0


def test_running_streams_go_on_while_blocks_arrive():
    evicting(bench := Bench(blocks=10, host=20), 1, 2, 3)
    bench.scheduler.add(10, request([4], max_tokens=6))
    bench.step()
    bench.scheduler.add(11, request([1] * 29))
    first, second = bench.plan(), bench.plan()
    assert (len(first.transfers.loads), first.transfers.urgent, len(first.slices)) == (7, False, 1)
    assert [piece.start for piece in second.slices] == [2, 28]


def test_under_the_mixed_workload_less_than_4_percent_of_the_allocated_slots_are_unused():
    assert 0.01 < unused_share(block_size=16) < 0.04 < unused_share(block_size=64)
