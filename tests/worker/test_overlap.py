"""Padding, buckets and steps that run ahead of their results, on the CPU kernels, where every bit must stay."""

import math

import pytest

from tests.support.checkpoints import edit_tensors, save_tiny
from tests.support.engines import Answer, engine_for, random_tokens, request, run
from tests.support.instruction_sets import needs_kernels
from tests.support.overlapping import overlap
from tests.worker.test_same_answer import MINE, others
from tokenloom.protocol.tokens import FinishReason
from tokenloom_worker.runner.batch import bucket_sizes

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
    assert {1, 4} <= {len(rows) for rows in replayed} <= {1, 2, 4, 8, 16, 21}
    # With blocks to spare, only the two further choices of `stopping` give up their batch slots.
    assert (engine.scheduler.totals.preemptions > 2, engine.scheduler.load.kv_cache_usage) == (blocks == 12, 0)


@pytest.mark.parametrize("largest", [1, 3, 64, 100, 256, 4096])
def test_buckets_are_few_and_waste_little(largest):
    sizes = bucket_sizes(largest)
    assert (sizes == sorted(set(sizes)), sizes[-1], len(sizes) <= 32) == (True, min(largest, 512), True)
    for rows in range(1, sizes[-1] + 1):
        assert min(size for size in sizes if size >= rows) - rows < max(8, rows / 4)


@pytest.mark.parametrize("penalty", [0, 1])
def test_the_next_forward_pass_starts_before_a_result_is_awaited(tiny, monkeypatch, penalty):
    overlap(monkeypatch)
    engine, order = engine_for(tiny), []
    stage = engine.runner.stage
    forward, download = stage.forward, type(stage.device.queue).download

    def noted_download(queue, tensor):
        collect = download(queue, tensor)
        return lambda: order.append("wait") or collect()

    monkeypatch.setattr(stage, "forward", lambda step: order.append("start") or forward(step))
    monkeypatch.setattr(type(stage.device.queue), "download", noted_download)
    run(engine, request([5, 6], 4, frequency_penalty=penalty))
    assert order == ["start", "start", "wait", "start", "wait", "start", "wait", "wait"]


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
