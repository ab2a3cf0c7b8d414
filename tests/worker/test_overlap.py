"""Padding, buckets and steps that run ahead of their results, on the CPU kernels, where every bit must stay."""

import math

import pytest

from tests.support.checkpoints import edit_tensors, save_tiny
from tests.support.drafting import eager
from tests.support.engines import Answer, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.worker.scheduling.test_grammars import matching
from tests.worker.test_same_answer import MINE, others
from tokenloom.protocol.tokens import FinishReason
from tokenloom_worker.runner.buckets import bucket_sizes, prompt_bucket_sizes

pytestmark = needs_kernels


@pytest.mark.parametrize("depth", [2, 4])
@pytest.mark.parametrize("blocks", [12, 400])
def test_padding_and_running_ahead_change_nothing(tiny, monkeypatch, depth, blocks):
    stopping = request(random_tokens(9), 50, seed=1, stop_token_ids=frozenset(range(30)), n=3, presence_penalty=1)
    requests, options = [MINE, stopping, *others(40)], {"max_batch_size": 21, "kv_cache_memory": blocks * 8192}
    expected = run(engine_for(tiny), *requests)
    assert expected[1].finish_reason == FinishReason.STOP
    replayed, engine = overlap(monkeypatch, depth), engine_for(tiny, max_batch_tokens=100, **options)
    for cache in engine.runner.stage.caches.values():
        cache.keys.fill_(math.nan)
        cache.values.fill_(math.nan)
    assert run(engine, *requests) == expected
    assert {1, 4, 21} <= {len(rows) for rows in replayed} <= {1, 2, 4, 8, 16, 21}
    # With blocks to spare, only the two further choices of `stopping` give up their batch slots.
    assert (engine.scheduler.totals.preemptions > 2, engine.scheduler.load.kv_cache_usage) == (blocks == 12, 0)


@pytest.mark.parametrize("largest", [1, 3, 64, 100, 256, 4096])
def test_buckets_are_few_and_waste_little(largest):
    sizes = bucket_sizes(largest)
    assert (sizes == sorted(set(sizes)), sizes[-1], len(sizes) <= 32) == (True, min(largest, 512), True)
    for rows in range(1, sizes[-1] + 1):
        assert min(size for size in sizes if size >= rows) - rows < max(8, rows / 4)


@pytest.mark.parametrize("largest", [1, 40, 1000, 8192])
def test_so_are_those_for_prompts(largest):
    sizes = prompt_bucket_sizes(largest)
    assert (sizes == sorted(set(sizes)), sizes[-1], len(sizes) <= 32) == (True, min(largest, 2048), True)
    for rows in range(1, sizes[-1] + 1):
        assert min(size for size in sizes if size >= rows) - rows < max(64, rows / 8)


def test_every_step_replays_a_graph_unless_it_scores_a_long_prompt(tiny, monkeypatch):
    replayed, steps = overlap(monkeypatch), []
    engine = engine_for(tiny, max_batch_size=4, max_batch_tokens=70)
    forward = engine.runner.stage.forward
    monkeypatch.setattr(engine.runner.stage, "forward", lambda step: steps.append(step.extent.tokens) or forward(step))
    replayed.clear()
    run(engine, *(request(random_tokens(length, length), length % 7 + 1) for length in (3, 100, 1, 40, 33, 9, 64)))
    assert (len(replayed), {1, 70} <= {*steps} <= {1, 2, 4, 32, 64, 70}) == (len(steps), True)
    run(engine, request(random_tokens(20), 1, prompt_logprobs=0))
    assert (len(replayed), steps[-1]) == (len(steps) - 1, 20)


@pytest.mark.parametrize("kind", ["plain", "penalized"])
def test_the_next_forward_pass_starts_before_a_result_is_awaited(tiny, monkeypatch, kind):
    overlap(monkeypatch)
    engine, order = engine_for(tiny), []
    stage = engine.runner.stage
    forward, download = stage.forward, type(stage.device.queue).download

    def noted_download(queue, tensor):
        collect = download(queue, tensor)
        return lambda: order.append("wait") or collect()

    monkeypatch.setattr(stage, "forward", lambda step: order.append("start") or forward(step))
    monkeypatch.setattr(type(stage.device.queue), "download", noted_download)
    run(engine, request([5, 6], 4, frequency_penalty=kind == "penalized"))
    assert order == ["start", "start", "wait", "start", "wait", "start", "wait", "wait"]


def test_so_does_one_under_a_grammar(tiny, monkeypatch):
    overlap(monkeypatch)
    monkeypatch.setattr("tokenloom_worker.runner.masks._PATIENCE", 60)
    engine, ahead = engine_for(tiny), []
    forward = engine.runner.stage.forward
    monkeypatch.setattr(engine.runner.stage, "forward", lambda step: ahead.append(step.names_tokens) or forward(step))
    run(engine, matching("[a-z]{400}", tokens=30))
    assert sum(ahead) > 15  # steps whose token was not known yet; one that follows a postponed draw is not among them


def test_a_draft_models_steps_start_before_the_last_ones_tokens_are_known(tiny, monkeypatch):
    [expected], order = run(engine_for(tiny), asked := request([5, 6], 30, seed=1)), []
    overlap(monkeypatch)
    engine = eager(engine_for(tiny, speculate=str(tiny)))
    runner = engine.scheduler.speculation.proposer._runner
    start = runner.start

    def noted_start(plan):
        order.append("start")
        results = start(plan)
        return lambda: order.append("wait") or results()

    monkeypatch.setattr(runner, "start", noted_start)
    assert run(engine, asked) == [expected]
    totals = engine.scheduler.totals
    assert (order[:5], totals.accepted_tokens) == (["start", "start", "wait", "start", "wait"], totals.draft_tokens)


def test_a_failed_draw_that_a_later_step_names_harms_nobody(tmp_path, monkeypatch):
    edit_tensors(
        save_tiny(tmp_path, "llama"), lambda all: (all["model.embed_tokens.weight"][1].fill_(math.nan), all)[1]
    )
    expected = run(engine_for(tmp_path), MINE)
    overlap(monkeypatch)
    plain, penalized, beside = run(engine_for(tmp_path), request([1]), request([1], presence_penalty=1), MINE)
    assert ("not finite" in plain.error, "not finite" in penalized.error, [beside]) == (True, True, expected)


def test_a_step_that_raises_behind_another_loses_no_earlier_token(tiny, monkeypatch):
    [expected] = run(engine_for(tiny), MINE)
    overlap(monkeypatch)
    engine, answer = engine_for(tiny), Answer()
    engine.add(0, MINE)
    events = engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner.stage, "finish", lambda *_: 1 / 0)
        events += engine.step()
    for event in events:
        answer.add(event)
    assert (answer.tokens, answer.error) == (expected.tokens[:2], "a step failed with ZeroDivisionError")
    assert run(engine, MINE) == [expected]
