"""The memory plan of a worker, from config files and options alone."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.sizes import format_size
from tokenloom_worker.kv_cache.groups import CacheGroups
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.loading.weights import WeightEstimate, declared_dtype, foresee
from tokenloom_worker.memory.cache_size import drafter_obstacle, memory_fraction, size_cache
from tokenloom_worker.memory.needs import MemoryNeeds, Rank
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.ops.device import Claim
from tokenloom_worker.ops.registry import default_dtype, traits_of
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.weights.dummy import DummyCheckpoint

# By all that remedies change of the weights. Each takes seconds for a model with tens of thousands of experts.
Estimates = dict[tuple[Split, torch.dtype, str | None, str], WeightEstimate]
Changes = dict[str, Any]  # to the options, by field

_SPLITS = (2, 3, 4, 6, 8, 16, 32)
_MOST_REMEDIES = 6


@dataclass(frozen=True)
class Machine:
    device: str
    device_memory: int  # of each device
    host_memory: int
    colocated: int = 1


@dataclass(frozen=True)
class MemoryPlan:
    dtype: torch.dtype
    cache_dtype: torch.dtype
    budget: int  # of each rank
    ranks: Sequence[MemoryNeeds]
    block_size: int
    batch_size: int
    groups: CacheGroups
    recurrent_layers: int
    blocks: int = 0
    states: int = 0
    context: int = 0
    problem: str | None = None  # why it does not fit; or if there are blocks, why the context is short
    drafter: str | None = None  # for people: whether it uses one, if there is one

    @property
    def host_blocks(self) -> int:
        return min(needs.host_blocks for needs in self.ranks)

    def peak(self, needs: MemoryNeeds) -> int:
        return (
            needs.loaded
            + needs.step
            + needs.reserves
            + self.blocks * needs.block_bytes
            + self.states * needs.state_bytes
        )

    @property
    def cached_tokens(self) -> int:
        """For all layers."""
        return self.blocks * self.block_size // len(self.groups)

    def blocks_for(self, length: int) -> int:
        """The most that a stream of this length holds."""
        return self.groups.most_blocks(length, self.block_size, chunk=1)

    def requests_at_once(self, length: int) -> int:
        return min(self.batch_size, self.blocks // self.blocks_for(length))


def plan_memory(options: EngineOptions, model: ModelDescription, machine: Machine) -> MemoryPlan:
    """All ranks are taken to be on one machine."""
    return _plan(options, model, machine, _splits(options), {})


def _splits(options: EngineOptions) -> list[Split]:
    split = Split(options.tensor_parallel_size, options.pipeline_parallel_size)
    return [replace(split, rank=rank) for rank in range(split.ranks)]


def _budget(options: EngineOptions, machine: Machine, ranks: int) -> int:
    """Of each rank."""
    on_host = traits_of(Claim(machine.device)).on_host
    own = machine.host_memory // (machine.colocated * ranks) if on_host else machine.device_memory // machine.colocated
    return int(memory_fraction(options) * own)


def _rank(options: EngineOptions, model: ModelDescription, machine: Machine, split: Split, known: Estimates) -> Rank:
    claim, checkpoint = Claim(machine.device), DummyCheckpoint(declared_dtype(model))
    dtype = default_dtype(claim, checkpoint.dtype) if options.dtype == "auto" else getattr(torch, options.dtype)
    own, traits, key = model.on(split), traits_of(claim), (split, dtype, options.quantize, options.kv_cache_dtype)
    if key not in known:
        known[key] = foresee(options, own, checkpoint, dtype, traits)
    return Rank(options, own, split, dtype, known[key], traits).with_usable_drafter()


def _plan(
    options: EngineOptions, model: ModelDescription, machine: Machine, splits: Sequence[Split], estimates: Estimates
) -> MemoryPlan:
    ranks = [_rank(options, model, machine, split, estimates) for split in splits]
    dtype, traits, count = ranks[0].dtype, ranks[0].traits, splits[0].ranks
    host, budget = machine.host_memory // (machine.colocated * count), _budget(options, machine, count)
    needs = [rank.needs(host) for rank in ranks]
    if traits.on_host and options.weight_cache and isinstance(model.build, TensorNames):  # workers map one copy
        shared = (rank.estimate.weight_bytes * (machine.colocated - 1) // machine.colocated for rank in ranks)
        needs = [replace(each, weights=each.weights - size) for each, size in zip(needs, shared, strict=True)]
    drafter, free = ranks[0].model.drafter, budget - needs[0].loaded + ranks[0].drafter_weights
    if ranks[0].drafter and drafter and drafter.optional and (obstacle := drafter_obstacle(ranks[0], host, free)):
        return _plan(options, model.without_drafter(obstacle), machine, splits, estimates)
    batch_size = ranks[0].batch_limits(model.context)[1]
    plan = MemoryPlan(
        dtype,
        ranks[0].estimate.cache.dtype,
        budget,
        needs,
        options.block_size,
        batch_size,
        ranks[0].groups,
        ranks[0].recurrent_layers,
        drafter=drafter.summary if drafter else None,
    )

    if (loaded := max(each.loaded for each in needs)) > budget:
        return replace(plan, problem=f"the loaded model takes {format_size(loaded)} of {format_size(budget)}")
    if (loading := max(rank.estimate.loading_bytes for rank in ranks)) > host:
        return replace(plan, problem=f"loading takes {format_size(loading)} of {format_size(host)} of host memory")
    try:
        sizes = [size_cache(rank, each, budget - each.loaded) for rank, each in zip(ranks, needs, strict=True)]
    except StartupError as error:
        return replace(plan, problem=str(error).partition(";")[0])
    least = min(sizes, key=lambda size: size.blocks)
    states = min(size.states for size in sizes)
    plan = replace(plan, states=states, batch_size=ranks[0].batch_limits(model.context, states)[1])
    return replace(plan, blocks=least.blocks, context=least.context, problem=least.warning)


def find_remedies(
    options: EngineOptions, model: ModelDescription, machine: Machine, plan: MemoryPlan
) -> list[tuple[Changes, MemoryPlan]]:
    """The fewest changes that serve the whole context, or failing that, a longer one. The mildest come first."""
    found: list[tuple[Changes, MemoryPlan]] = []
    partial: list[tuple[Changes, MemoryPlan]] = []
    ladders, estimates = _ladders(options, machine), Estimates()
    for count in range(1, 4):
        for chosen in itertools.combinations(ladders, count):
            fields = {field for ladder in chosen for field in ladder[0]}
            if any(changes.keys() <= fields for changes, _ in found):
                continue
            for changes, tried in _attempts(options, model, machine, chosen, estimates):
                if not tried.problem:
                    found.append((changes, tried))
                    break
                if tried.context > max([plan.context, *(each.context for _, each in partial)]):
                    partial.append((changes, tried))
        if len(found) >= _MOST_REMEDIES // 2:
            break
    return found[:_MOST_REMEDIES] or partial[-_MOST_REMEDIES:]


def _attempts(
    options: EngineOptions,
    model: ModelDescription,
    machine: Machine,
    ladders: Sequence[list[Changes]],
    estimates: Estimates,
) -> Iterator[tuple[Changes, MemoryPlan]]:
    for steps in itertools.product(*ladders):
        changes = {field: value for step in steps for field, value in step.items()}
        changed = replace(options, **changes)
        try:
            if _has_room_for_weights(changed, model, machine, estimates):
                context = changed.max_model_len or model.spec.max_positions
                # No rank needs more than these: the first has the requests, and the last the largest parts.
                ends = [split for split in _splits(changed) if split.shard in (0, split.shards - 1)]
                yield changes, _plan(changed, replace(model, context=context), machine, ends, estimates)
        except StartupError:  # such as a split that the heads do not allow
            continue


def _has_room_for_weights(options: EngineOptions, model: ModelDescription, machine: Machine, known: Estimates) -> bool:
    """Whether all ranks together do. That rules out most splits of a large model, for the price of one estimate."""
    alone = replace(options, tensor_parallel_size=1, pipeline_parallel_size=1, kv_cache_dtype="auto")
    weights, ranks = _rank(alone, model, machine, Split(), known).estimate.weight_bytes, len(_splits(options))
    return weights // machine.colocated <= ranks * _budget(options, machine, ranks)


def _ladders(options: EngineOptions, machine: Machine) -> list[list[Changes]]:
    """For each option that saves memory, its values from the mildest on."""
    on_host = traits_of(Claim(machine.device)).on_host
    values: dict[str, list[Any]] = {
        "kv_cache_memory": [None] * (options.kv_cache_memory is not None),
        "memory_fraction": [0.95] * (memory_fraction(options) < 0.95),
        "swap_space": [0] * bool(on_host and options.swap_space),
        "dtype": ["bfloat16"] * (options.dtype in ("auto", "float32")),
        "max_batch_tokens": [128 if on_host else 1024],
        "kv_cache_dtype": ["int8"] * (options.kv_cache_dtype == "auto"),
        "quantize": ["int8", "int4"],
        "tensor_parallel_size": [size for size in _SPLITS if size > options.tensor_parallel_size and not on_host],
        "pipeline_parallel_size": [
            size for size in _SPLITS[:3] if size > options.pipeline_parallel_size and not on_host
        ],
        "max_model_len": [None] * (options.max_model_len is not None),
    }
    return [[{field: value} for value in ladder] for field, ladder in values.items() if ladder]
