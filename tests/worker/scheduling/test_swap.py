"""Blocks that go to host memory and come back change no answer."""

import pytest

from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.threaded_ranks import two_ranks
from tokenloom_worker.runner import swap

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4
TIGHT = {"kv_cache_memory": 12 * BLOCK_BYTES, "swap_space": 1 << 20}
REQUESTS = [request(random_tokens(40 + 9 * seed, seed), 60, seed=seed, logprobs=2) for seed in range(6)]


@pytest.mark.parametrize(
    "options",
    [{}, {"block_size": 32}, {"prefix_cache": False}, {"kv_cache_dtype": "int8", "kv_cache_memory": 4 * BLOCK_BYTES}],
    ids=str,
)
def test_answers_are_those_of_a_roomy_cache(tiny, monkeypatch, options):
    monkeypatch.setattr(swap, "staging_blocks", lambda *_: 3)  # so that some copies take several turns
    expected = run(engine_for(tiny, **options | {"kv_cache_memory": 1 << 22}), *REQUESTS)
    engine = engine_for(tiny, **TIGHT | options)
    assert run(engine, *REQUESTS) == expected
    assert engine.scheduler.totals.preemptions > 0 < engine.scheduler.cache.host.loaded
    assert run(engine, *REQUESTS) == expected


def test_an_evicted_prompt_is_a_cache_hit(tiny):
    engine = engine_for(tiny, **TIGHT)
    [first], *_, [again] = (run(engine, each) for each in [*REQUESTS, REQUESTS[0]])
    assert (again, again.cached_tokens) == (first, 32)


def test_each_rank_swaps_its_own_heads(tiny):
    with two_ranks(tiny) as engine:
        expected = run(engine, *REQUESTS)
    with two_ranks(tiny, **TIGHT | {"kv_cache_memory": 6 * BLOCK_BYTES}) as engine:
        assert run(engine, *REQUESTS) == expected
        assert engine.scheduler.cache.host.loaded > 0


def test_a_copy_that_fails_spoils_no_later_answer(tiny, monkeypatch):
    engine, move = engine_for(tiny, **TIGHT | {"kv_cache_memory": 10 * BLOCK_BYTES}), swap.Swap.move
    expected = [run(engine, each)[0] for each in REQUESTS]

    def fail_once(self, flat):
        if flat[1:2].any():  # it has loads
            monkeypatch.undo()
            raise MemoryError
        move(self, flat)

    monkeypatch.setattr(swap.Swap, "move", fail_once)
    engine.add(-1, request([5], 30))
    engine.step()
    engine.add(-2, REQUESTS[0])
    events = [event for step in iter(engine.step, None) for event in step]
    assert [event.key for event in events if event.error] == [-1]
    assert [token for event in events if event.key == -2 for token in event.token_ids] == expected[0].tokens
    assert [run(engine, each)[0] for each in REQUESTS] == expected
