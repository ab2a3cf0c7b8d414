"""Memory plans, and what a loaded engine really holds."""

from tokenloom.config.engine import EngineOptions
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.memory.planner import Machine, plan_memory
from tokenloom_worker.parallel.split import Split


def plan_for(model, device="cpu", memory=64 << 30, colocated=1, **settings):
    options = EngineOptions(str(model), **settings)
    return plan_memory(options, find_model(options, Split()), Machine(device, memory, memory, colocated))


def assert_as_planned(engine, model, device="cpu", **settings):
    plan, stage = plan_for(model, device, **settings), engine.runner.stage
    assert [needs.weights for needs in plan.ranks] == list(engine.weight_bytes)
    assert plan.ranks[0].block_bytes == sum(part[0].nbytes for part in stage.memory.by_block)
    assert plan.ranks[0].state_bytes == sum(part[0].nbytes for part in stage.memory.by_slot)
    assert plan.ranks[0].image_cache == (stage.encoder.features.nbytes if stage.encoder else 0)
