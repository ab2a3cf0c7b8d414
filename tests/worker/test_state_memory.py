"""How recurrent states share the cache's budget, in the plan and in a worker."""

import json

import pytest

from tests.support.architectures import FAMILIES
from tests.support.engines import engine_for, random_tokens, request, run
from tests.support.plans import plan_for
from tokenloom.config.engine import EngineOptions
from tokenloom.config.worker import PlanOptions
from tokenloom.errors import StartupError
from tokenloom_worker.memory.report import report

# Two recurrent layers of 6 matrices, with 3 inputs of the convolution; one attention layer of 2 heads. All float32.
STATE = 2 * 4 * (6 * 21 * 37 + 3 * (2 * 2 * 21 + 6 * 37))
BLOCK = 16 * 2 * 2 * 24 * 4


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    FAMILIES["qwen3_5"](folder := tmp_path_factory.mktemp("hybrid"))
    return folder


@pytest.mark.parametrize("memory", [300_000, 1 << 20, 64 << 20])
def test_states_and_blocks_together_fill_the_cache_as_planned(hybrid, memory):
    plan, engine = plan_for(hybrid, kv_cache_memory=memory), engine_for(hybrid, kv_cache_memory=memory)
    limits, held = engine.scheduler.limits, engine.runner.stage.memory
    assert 0 <= memory - sum(part.nbytes for part in (*held.by_block, *held.by_slot)) < BLOCK
    assert (limits.blocks, limits.states, limits.max_model_len) == (plan.blocks, plan.states, plan.context)
    assert engine.card.max_batch_size == plan.batch_size < limits.states
    answers = run(engine, *(request(random_tokens(20, seed), 4, n=2) for seed in range(5)))
    assert [len(answer.tokens) for answer in answers] == [4] * 10


def test_states_give_way_to_a_context_that_was_asked_for_but_three_must_fit(hybrid):
    state = plan_for(hybrid).ranks[0].state_bytes
    assert STATE <= state <= 1.5 * STATE  # the kernels pad rows
    plan = plan_for(hybrid, kv_cache_memory=32 * BLOCK + 3 * state, max_model_len=512)
    assert (plan.problem, plan.blocks, plan.states, plan.batch_size) == (None, 32, 3, 1)
    with pytest.raises(StartupError, match="cannot hold one block and 3 recurrent states"):
        engine_for(hybrid, kv_cache_memory=3 * state)


def test_the_plan_names_the_states(hybrid, capsys):
    options = EngineOptions(str(hybrid), device="cpu", kv_cache_memory=1 << 20)
    report(options, PlanOptions(host_memory=8 << 30))
    assert "2 of 3 layers are recurrent" in capsys.readouterr().out
    report(options, PlanOptions(host_memory=8 << 30, json=True))
    plan = json.loads(capsys.readouterr().out)
    assert 0 <= (1 << 20) - plan["ranks"][0]["states"] - plan["ranks"][0]["kv_cache"] < BLOCK
    assert plan["state_slots"] == plan["ranks"][0]["states"] // plan_for(hybrid).ranks[0].state_bytes > 3
