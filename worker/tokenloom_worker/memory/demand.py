"""What `tokenloom serve` asks about each of several models, to divide a device's memory among them."""

from dataclasses import replace

from tokenloom.config.engine import EngineOptions
from tokenloom.config.presets import apply_preset
from tokenloom.memory_shares import Demand
from tokenloom.protocol.pooling import Task
from tokenloom_worker.kv_cache.states import LEAST_SLOTS
from tokenloom_worker.loading.model import ModelDescription, find_model
from tokenloom_worker.loading.weights import choose_dtype, declared_dtype, foresee
from tokenloom_worker.memory.cache_size import memory_fraction
from tokenloom_worker.memory.planner import Machine, plan_memory
from tokenloom_worker.memory.pooling import pooling_needs
from tokenloom_worker.ops.device import Claim
from tokenloom_worker.ops.registry import memory_sizes, resolve, traits_of
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.weights.dummy import DummyCheckpoint

_TYPICAL_TOKENS = 4096  # of a request


def find_kind(options: EngineOptions) -> tuple[Task, int]:
    """Its task and its context."""
    model = find_model(apply_preset(options), Split(1, 1))
    return model.pooling.task if model.pooling else Task.GENERATE, model.context


def find_demand(options: EngineOptions, workers: int) -> Demand:
    options = apply_preset(options)
    split = Split(options.tensor_parallel_size, options.pipeline_parallel_size)
    model, device = find_model(options, split), resolve(Claim(options.device)).name
    own, host = memory_sizes(device)
    on_host = traits_of(Claim(device)).on_host
    machine = Machine(device, host if on_host else own, host, workers)
    one = _of_pooling(options, model, machine) if model.pooling else _of_generating(options, model, machine)
    processes = workers * (split.ranks if on_host else 1)
    return replace(
        one, budget=one.budget * processes, least=one.least * processes, per_request=one.per_request * processes
    )


def _of_generating(options: EngineOptions, model: ModelDescription, machine: Machine) -> Demand:
    """For its largest rank. The cache must hold a typical request, or a whole context if that was asked for."""
    if model.drafter and model.drafter.optional:  # its worker takes that only if its share has room
        model = replace(model, drafter=None)
    plan = plan_memory(options, model, machine)
    block, state = max(each.block_bytes for each in plan.ranks), max(each.state_bytes for each in plan.ranks)
    chunk = options.max_batch_tokens or traits_of(Claim(machine.device)).batch_tokens

    def cache_for(tokens: int) -> int:
        return plan.groups.most_blocks(tokens, plan.block_size, chunk) * block + LEAST_SLOTS * state

    typical = cache_for(min(_TYPICAL_TOKENS, model.context))
    cache = options.kv_cache_memory or (cache_for(model.context) if options.max_model_len else typical)
    least = cache + max(each.loaded + each.step + each.reserves for each in plan.ranks)
    return Demand(options.model, plan.budget, least, 0 if options.kv_cache_memory else cache_for(_TYPICAL_TOKENS))


def _of_pooling(options: EngineOptions, model: ModelDescription, machine: Machine) -> Demand:
    claim, checkpoint = Claim(machine.device), DummyCheckpoint(declared_dtype(model))
    dtype, traits = choose_dtype(options, model, claim, checkpoint.dtype), traits_of(claim)
    needs = pooling_needs(options, model, dtype, foresee(options, model, checkpoint, dtype, traits), traits)
    budget = int(memory_fraction(options) * machine.device_memory / machine.colocated)
    return Demand(options.model, budget, needs.runtime + needs.weights + needs.requests + needs.activations)
