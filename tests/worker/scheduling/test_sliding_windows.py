"""Layers with a sliding window free their old blocks. The oracles are transformers, and an engine that frees none."""

import json
import math
from dataclasses import replace

import pytest

from tests.support.checkpoints import load_oracle, save_windowed
from tests.support.drafting import eager
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.support.plans import assert_as_planned, plan_for
from tests.support.threaded_ranks import two_ranks
from tokenloom.config.engine import EngineOptions
from tokenloom.config.worker import PlanOptions
from tokenloom_worker.kv_cache.groups import CacheGroups, group_layers
from tokenloom_worker.kv_cache.manager import KVCacheManager
from tokenloom_worker.kv_cache.spec import CacheSpec
from tokenloom_worker.memory import needs
from tokenloom_worker.memory.report import report
from tokenloom_worker.scheduling.plan import Limits, SliceResult
from tokenloom_worker.scheduling.scheduler import Scheduler

LAYER_BLOCK = 2 * 2 * 16 * 16 * 4  # bytes: keys and values, heads, tokens, head size, float32
FEW = dict.fromkeys(range(40, 43), 30.0)  # an answer of so few tokens repeats itself
REQUESTS = [
    request(random_tokens(230, 1), 60, temperature=0, logit_bias=FEW, logprobs=2, prompt_logprobs=1),
    request(random_tokens(150, 2), 70, seed=5, n=3, logit_bias=FEW, logprobs=0),
    request(random_tokens(7, 3), 170, seed=6, logprobs=0),
    request(random_tokens(230, 1)[:190], 20, seed=7, logprobs=0),
]


def keeping_everything(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(needs, "group_layers", lambda caches, *_: CacheGroups((None,), (0,) * len(caches)))
        return engine_for(model, **options)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return save_windowed(tmp_path_factory.mktemp("mixed"), "wwfwwf")


@pytest.fixture(scope="module")
def expected(mixed):
    return run(keeping_everything(mixed), *REQUESTS)


@pytest.mark.parametrize("kernels", ["", "reference"])
@pytest.mark.parametrize("kinds", ["wwfwwf", "ww"])
def test_answers_are_those_of_transformers_although_freed_blocks_hold_nan(tmp_path, monkeypatch, kinds, kernels):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    engine, spoiled = engine_for(save_windowed(tmp_path, kinds), max_batch_tokens=50), []
    pool = engine.scheduler.cache.pool
    release = pool.release

    def spoil(blocks):
        spoiled.extend(blocks)
        for part in (part for cache in engine.runner.stage.cache_tensors for part in cache.by_block):
            part[list(blocks)] = math.nan
        release(blocks)

    monkeypatch.setattr(pool, "release", spoil)
    engine.add(-1, request(random_tokens(200, 9), 5))
    while not engine.step():
        pass
    assert len(spoiled) == 128 // 16 * kinds.count("w") // 2
    engine.abort(-1)
    assert_matches_oracle(engine, load_oracle(tmp_path), [random_tokens(190)], new_tokens=40)


@needs_kernels
@pytest.mark.parametrize(
    ("depth", "options"),
    [
        (0, {"speculate": "ngram"}),
        (0, {"speculate": "itself", "max_batch_tokens": 32}),
        (0, {"kv_cache_memory": 100 * LAYER_BLOCK, "swap_space": 4 << 20, "max_batch_tokens": 32}),
        (2, {"kv_cache_memory": 100 * LAYER_BLOCK, "speculate": "ngram", "max_batch_tokens": 32}),
        (2, {"block_size": 128, "max_batch_tokens": 100}),
    ],
    ids=["prompt lookup", "draft model", "swap", "graphs and preemption", "large blocks"],
)
def test_no_feature_changes_a_bit_of_an_answer(mixed, expected, monkeypatch, depth, options):
    replayed = overlap(monkeypatch, depth) if depth else [None]
    engine = engine_for(mixed, **options | ({"speculate": str(mixed)} if "itself" in options.values() else {}))
    scheduler = eager(engine).scheduler if "speculate" in options else engine.scheduler
    assert scheduler.limits.groups.windows == (None, 24, 24)
    assert run(engine, *REQUESTS) == expected
    assert run(engine, *REQUESTS) == expected  # now from the prefix cache
    assert bool(scheduler.totals.preemptions) == ("kv_cache_memory" in options)
    assert bool(scheduler.totals.accepted_tokens) == ("speculate" in options)
    assert bool(scheduler.cache.host.loaded) == ("swap_space" in options)
    assert (scheduler.load.kv_cache_usage, bool(replayed)) == (0, True)


@needs_kernels
def test_a_prefix_is_a_hit_at_any_length_and_an_answer_resumes_on_another_worker(mixed, expected):
    engine = engine_for(mixed)
    run(engine, REQUESTS[0])
    [shorter] = run(engine, REQUESTS[3])
    assert (shorter, shorter.cached_tokens) == (expected[-1], 176)
    [resumed] = run(engine_for(mixed), replace(REQUESTS[2], choices={0: expected[4].tokens[:140]}))
    assert (resumed.tokens, resumed.logprobs) == (expected[4].tokens[140:], expected[4].logprobs[140:])


@needs_kernels
def test_two_ranks_and_an_8_bit_cache_give_the_bits_that_they_give_with_every_block_kept(mixed, monkeypatch):
    with two_ranks(mixed, kv_cache_dtype="int8") as engine:
        assert len(engine.scheduler.limits.groups) == 3
        answers = run(engine, *REQUESTS)
    monkeypatch.setattr(needs, "group_layers", lambda caches, *_: CacheGroups((None,), (0,) * len(caches)))
    with two_ranks(mixed, kv_cache_dtype="int8") as engine:
        assert run(engine, *REQUESTS) == answers


def test_a_prefix_hit_needs_only_the_window_and_falls_back_to_an_earlier_one_if_that_was_evicted():
    cache = KVCacheManager(64, 64, CacheGroups((None, 64)).policies(64, 1024))
    allocation = cache.allocate(bytes, 0, 641)
    cache.commit(allocation, 640)
    cache.free(allocation)
    hits = []
    for index in (2, 9, 8, 6):
        cache.pool.forget([(1, bytes(index))])
        hits.append(cache.find_prefix(bytes, 640) // 64)
    cache.pool.forget([(0, bytes(7))])
    assert [*hits, cache.find_prefix(bytes, 640) // 64] == [10, 9, 8, 8, 6]


def gemma_3(layers, window):
    return [CacheSpec(4, 256, None if layer % 6 == 5 else window) for layer in range(layers)]


@pytest.mark.parametrize(
    ("layers", "window"),
    [(18, 512), (26, 512), (34, 1024), (48, 1024), (62, 1024)],
    ids=["270M", "1B", "4B", "12B", "27B"],
)
def test_with_gemma_3s_layers_32k_tokens_hold_under_a_quarter_of_what_they_would_with_every_block_kept(layers, window):
    groups, length = group_layers(gemma_3(layers, window), 32768, [range(layers)]), 32768
    layer_block, tensors = 2 * 4 * 16 * 256 * 2, len(groups.tensors(gemma_3(layers, window), range(layers)))
    block_bytes, kept = tensors * layer_block, layers * length // 16 * layer_block
    scheduler, most = Scheduler(Limits(20_000, 16, length, 384, 64, groups=groups)), 0
    scheduler.add(0, request(random_tokens(length - 100), 100))
    while plan := scheduler.plan():
        most = max(most, scheduler.cache.pool.size - scheduler.cache.pool.available)
        scheduler.commit(plan, [SliceResult([5] * bool(piece.draw)) for piece in plan.slices])
    assert scheduler.totals.generated_tokens == 100
    assert kept * (layers // 6) / layers < most * block_bytes < kept / 4
    assert len(groups) * tensors <= 1.08 * layers  # what a short sequence pays for that


def test_a_worker_serves_a_context_that_its_cache_could_not_keep_whole_since_groups_reuse_each_others_blocks(tmp_path):
    model, whole = save_windowed(tmp_path, "wwwwwf", 32, 4096), 6 * 4096 // 16 * LAYER_BLOCK
    options = {"kv_cache_memory": whole // 4, "max_batch_tokens": 128}
    assert keeping_everything(model, **options).card.max_model_len == 1024
    engine, groups_of = engine_for(model, **options), {}
    assert sum(part.nbytes for cache in engine.runner.stage.cache_tensors for part in cache.by_block) == whole // 4
    assert engine.card.max_model_len == plan_for(model, **options).context == 4096
    assert_as_planned(engine, model, **options)
    engine.add(0, request(random_tokens(4000), 96))
    while engine.step() is not None:
        for sequence in engine.scheduler.queue.running:
            for group, table in enumerate(sequence.blocks.block_tables):
                groups_of.setdefault(table[-1], set()).add(group)
    assert (engine.scheduler.totals.generated_tokens, engine.scheduler.totals.preemptions) == (96, 0)
    assert any(0 in groups and len(groups) > 1 for groups in groups_of.values())


def test_the_plan_says_what_the_windows_save(tmp_path, capsys):
    options = EngineOptions(str(save_windowed(tmp_path, "wwwwwf", 32, 4096)), device="cpu", kv_cache_memory=16 << 20)
    report(options, PlanOptions(host_memory=8 << 30))
    assert "5 of 6 layers keep only a window of 32 tokens" in capsys.readouterr().out
    report(options, PlanOptions(host_memory=8 << 30, json=True))
    plan = json.loads(capsys.readouterr().out)
    assert plan["cache_groups"] == [{"window": None, "layers": 1}] + [{"window": 32, "layers": 1}] * 5
    # 4,096 blocks, of which a stream holds 256 for the full layer, and at most 6 for each of the others.
    assert plan["requests_at_once"][-1] == {"tokens": 4096, "requests": 4096 // (256 + 5 * 6)}


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_every_pipeline_stage_gets_some_layers_of_each_group(stages):
    ranges = [range(48 * stage // stages, 48 * (stage + 1) // stages) for stage in range(stages)]
    groups = group_layers(gemma_3(48, 1024), 131072, ranges)
    assert [len(groups.tensors(gemma_3(48, 1024), layers)) for layers in ranges] == [8 // stages] * stages


def test_a_window_that_covers_the_context_needs_no_group_of_its_own():
    assert group_layers(gemma_3(12, 4096), 4096, [range(12)]) == CacheGroups((None,), (0,) * 12)
