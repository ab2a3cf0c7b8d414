"""`tokenloom plan` for a model that embeds or reranks, which has no cache to size."""

import json
from dataclasses import asdict

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError, TokenloomError
from tokenloom.sizes import format_size
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.loading.weights import choose_dtype, declared_dtype, foresee
from tokenloom_worker.memory.cache_size import memory_fraction
from tokenloom_worker.memory.planner import Machine
from tokenloom_worker.memory.pooling import pooling_needs
from tokenloom_worker.ops.device import Claim
from tokenloom_worker.ops.registry import traits_of
from tokenloom_worker.weights.dummy import DummyCheckpoint


def report_pooling(options: EngineOptions, model: ModelDescription, machine: Machine, as_json: bool) -> None:
    assert model.pooling
    claim, checkpoint = Claim(machine.device), DummyCheckpoint(declared_dtype(model))
    dtype, traits = choose_dtype(options, model, claim, checkpoint.dtype), traits_of(claim)
    needs = pooling_needs(options, model, dtype, foresee(options, model, checkpoint, dtype, traits), traits)
    budget, problem = int(memory_fraction(options) * (machine.device_memory // machine.colocated)), None
    try:
        needs = needs.within(budget - needs.runtime - needs.weights, may_shorten=options.max_model_len is None)
    except StartupError as error:
        problem = str(error)
    parts = {name: getattr(needs, name) for name in ("runtime", "weights", "activations", "requests")}
    parts["peak"], task, dtype_name = sum(parts.values()), model.pooling.task, str(dtype).removeprefix("torch.")
    if as_json:
        document = {"model": options.model, **asdict(machine), "task": task, "dtype": dtype_name, "fits": not problem}
        document |= {"problem": problem, "budget": budget, "ranks": [parts], "max_model_len": needs.context}
        print(json.dumps(document, indent=2))
    else:
        print(f"{options.model} in {dtype_name}: on {machine.device} with {format_size(machine.device_memory)}\n")
        print(*(f"{name:<24}{format_size(size):>13}" for name, size in (parts | {"budget": budget}).items()), sep="\n")
        if not problem:
            print(f"\nIt can {task} texts of up to {needs.context:,} tokens, in steps of {needs.step_tokens:,}.")
            print("It has no KV cache, and takes no more than its peak.")
    if problem:
        raise TokenloomError(f"{options.model} does not fit: {problem}")
