"""Same request, same answer: identical tokens and bit-identical logprobs, whatever else goes on."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import save_tiny
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.instruction_sets import INSTRUCTION_SETS, RUNNABLE, needs_kernels
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom_worker.adapters.folding import Folding
from tokenloom_worker.adapters.modules import Shape
from tokenloom_worker.adapters.tuning import Edit

pytestmark = needs_kernels

SEEDED = {"seed": 42, "temperature": 0.9, "top_p": 0.95, "top_k": 100, "logprobs": 5}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2}
MINE = request(random_tokens(100), 40, **SEEDED, **PENALTIES)


def others(count, max_tokens=30):
    styles = [{"temperature": 0}, {"top_k": 5, "logprobs": 1}, {"top_p": 0.5}, {"prompt_logprobs": 2}]
    return [
        request(random_tokens(1 + 7 * i % 60, i + 1), 1 + 5 * i % max_tokens, seed=i, **styles[i % 4])
        for i in range(count)
    ]


def check_every_disturbance(model, dtype):
    engine = engine_for(model, dtype=dtype)
    [alone] = run(engine, MINE)
    assert len(set(alone.tokens)) > 5

    [after_hit] = run(engine, MINE)
    assert (after_hit, after_hit.cached_tokens) == (alone, 96)

    crowd = others(30)
    assert run(engine, *crowd[:15], replace(MINE, cache_salt="cold"), *crowd[15:])[15] == alone

    assert run(engine_for(model, dtype=dtype, max_batch_tokens=13, threads=3), MINE) == [alone]

    # Twelve blocks, and an older request that grows to take all of them.
    block_bytes = sum(each[0].nbytes for each in engine.runner.stage.memory.by_block)
    tight = engine_for(model, dtype=dtype, kv_cache_memory=12 * block_bytes, threads=2)
    assert run(tight, request(random_tokens(60, 99), 120), MINE)[1] == alone
    assert tight.scheduler.totals.preemptions > 0


@pytest.mark.in_turns("dtype")
@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_batch_mates_chunks_cache_hits_threads_and_preemption_change_nothing(tiny, monkeypatch, kernels, dtype):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    check_every_disturbance(tiny, dtype)


@pytest.mark.skipif("avx2" not in RUNNABLE, reason="only the AVX2 kernels have it")
def test_nor_do_they_with_an_int16_cache(tiny, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", "avx2")
    check_every_disturbance(tiny, "bfloat16")


@pytest.mark.slow
def test_nor_do_they_on_real_weights():
    check_every_disturbance(DEFAULT_MODEL, "bfloat16")


def test_settings_follow_their_request_as_others_join_and_leave(tiny):
    crowd = others(150)  # more draws in a step than one pass over the head takes
    together = run(engine_for(tiny, max_batch_size=100, max_batch_tokens=1000), *crowd)
    engine = engine_for(tiny)
    assert together == [run(engine, each)[0] for each in crowd]


def test_a_request_resumed_from_its_tokens_goes_on_as_it_would_have(tiny):
    [whole] = run(engine_for(tiny), MINE)
    [rest] = run(engine_for(tiny), replace(MINE, choices={0: whole.tokens[:17]}))
    assert (rest.tokens, rest.logprobs) == (whole.tokens[17:], whole.logprobs[17:])


def test_a_choice_depends_on_its_index_and_not_on_how_many_there_are(tiny):
    engine = engine_for(tiny)
    three = run(engine, replace(MINE, choices={0: (), 1: (), 2: ()}))
    assert len({tuple(answer.tokens) for answer in three}) == 3
    assert run(engine, replace(MINE, choices={2: ()})) == three[2:]


def test_prompt_logprobs_after_a_cache_hit_are_whole_and_equal_the_cold_ones(tiny):
    scored = request(MINE.prompt, 1, prompt_logprobs=3)
    [cold] = run(engine_for(tiny), scored)
    warm = engine_for(tiny, max_batch_tokens=33)
    run(warm, MINE)
    assert run(warm, scored) == [cold]
    assert [score.token_id for score in cold.prompt_logprobs] == MINE.prompt


@pytest.mark.parametrize("kernels", ["", "reference"])
def test_nan_in_unused_cache_slots_changes_nothing(tiny, monkeypatch, kernels):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    dirty = engine_for(tiny, kv_cache_memory=1 << 20)
    for cache in dirty.runner.stage.caches.values():
        cache.keys.fill_(math.nan)
        cache.values.fill_(math.nan)
    assert run(dirty, MINE) == run(engine_for(tiny), MINE)


@pytest.mark.parametrize("mode", ["int4", "nf4"])
def test_quantizing_at_load_does_not_depend_on_the_thread_count(tmp_path, mode):
    # torch divides a sum among threads only past 32,768 terms.
    save_tiny(tmp_path, "llama", hidden_size=192, intermediate_size=12_000, num_hidden_layers=1)
    engines = (engine_for(tmp_path, quantize=mode, threads=threads, weight_cache=False) for threads in (1, 2, 3))
    first, *rest = (run(engine, request(MINE.prompt[:20], 1, prompt_logprobs=1)) for engine in engines)
    assert rest == [first] * 2


def test_nor_does_working_a_lora_into_a_few_rows():
    torch.manual_seed(0)
    edit = Edit(torch.randn(7, 4096), left=torch.randn(7, 64), right=torch.randn(4096, 64).T)
    results = set()
    for threads in (1, 3, 2):
        torch.set_num_threads(threads)
        results.add(Folding(edit, Shape("matrix", 7, 4096, bias=False), None).merged(range(7)).numpy().tobytes())
    assert len(results) == 1
