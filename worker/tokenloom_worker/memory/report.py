"""`tokenloom plan`: prints a memory plan, as a table and a picture or as JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from tokenloom.config.engine import EngineOptions
from tokenloom.config.presets import apply_preset
from tokenloom.config.worker import PlanOptions
from tokenloom.errors import StartupError, TokenloomError
from tokenloom.sizes import format_size
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.memory.needs import MemoryNeeds
from tokenloom_worker.memory.planner import Changes, Machine, MemoryPlan, find_remedies, plan_memory
from tokenloom_worker.memory.pooling_report import report_pooling
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.ops.device import Claim
from tokenloom_worker.ops.registry import memory_sizes, resolve
from tokenloom_worker.parallel.split import Split

_BAR = 64  # characters
_PARTS = {  # by field of `MemoryNeeds`: its letter in the picture, and its name
    "runtime": ("r", "runtime"),
    "weights": ("W", "weights"),
    "image_cache": ("i", "image cache"),
    "image_work": ("i", "image encoding"),
    "activations": ("a", "activations"),
    "logits": ("l", "logits and logprobs"),
    "graphs": ("g", "graphs"),
    "swapping": ("s", "swapping"),
    "adapters": ("d", "adapters"),
    "requests": ("q", "queued requests"),
    "draft": ("m", "drafting"),
    "kv_cache": ("K", "KV cache"),
    "states": ("S", "recurrent states"),
}


def report(options: EngineOptions, given: PlanOptions) -> None:
    options, machine = apply_preset(options), _machine(options, given)
    model = find_model(options, Split(options.tensor_parallel_size, options.pipeline_parallel_size))
    if not isinstance(model.build, TensorNames):
        from tokenloom_worker.models.fallback.rehearsal import rehearse  # transformers takes seconds to import

        rehearse(model.build)
    if model.pooling:
        report_pooling(options, model, machine, given.json)
        return
    plan = plan_memory(options, model, machine)
    remedies = find_remedies(options, model, machine, plan) if plan.problem else []
    if given.json:
        print(json.dumps(_document(options, machine, plan, remedies), indent=2))
    else:
        print(*_lines(options, machine, plan, remedies), sep="\n")
    if not plan.blocks:
        raise TokenloomError(f"{options.model} does not fit: {plan.problem}")


def _machine(options: EngineOptions, given: PlanOptions) -> Machine:
    device = "cuda" if options.device == "auto" and given.device_memory else resolve(Claim(options.device)).name
    own, host = memory_sizes(device)
    if device.startswith("cpu"):
        host = own = given.host_memory or given.device_memory or host
    elif not (own := given.device_memory or own):
        raise StartupError(f"this machine has no {device}; say how large it is with --device-memory")
    return Machine(device, own, given.host_memory or host, given.colocated)


def _parts(plan: MemoryPlan, needs: MemoryNeeds) -> dict[str, int]:
    sizes = asdict(needs) | {"kv_cache": plan.blocks * needs.block_bytes, "states": plan.states * needs.state_bytes}
    return {field: sizes[field] for field in _PARTS}


def _capacity(plan: MemoryPlan) -> dict[int, int]:
    """Requests at once, by their length."""
    lengths = [length for length in (512 << 2 * power for power in range(8)) if length < plan.context]
    return {length: plan.requests_at_once(length) for length in (*lengths, plan.context) if length}


def _flags(changes: Changes) -> str:
    flags = ((f"--{field.replace('_', '-')}", value) for field, value in changes.items())
    return " ".join(f"(no {flag})" if value is None else f"{flag} {value}" for flag, value in flags)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _document(
    options: EngineOptions, machine: Machine, plan: MemoryPlan, remedies: Sequence[tuple[Changes, MemoryPlan]]
) -> dict[str, Any]:
    return {
        "model": options.model,
        **asdict(machine),
        "dtype": _name(plan.dtype),
        "kv_cache_dtype": _name(plan.cache_dtype),
        "fits": plan.blocks > 0,
        "problem": plan.problem,
        "drafter": plan.drafter,
        "budget": plan.budget,
        "ranks": [
            _parts(plan, needs) | {"peak": plan.peak(needs), "block_bytes": needs.block_bytes} for needs in plan.ranks
        ],
        "block_size": plan.block_size,
        "cache_groups": [
            {"window": window, "layers": plan.groups.of_layer.count(group)}
            for group, window in enumerate(plan.groups.windows)
        ],
        "device_blocks": plan.blocks,
        "host_blocks": plan.host_blocks,
        "recurrent_layers": plan.recurrent_layers,
        "state_slots": plan.states,
        "max_model_len": plan.context,
        "requests_at_once": [{"tokens": length, "requests": count} for length, count in _capacity(plan).items()],
        "remedies": [
            {"options": changes, "device_blocks": tried.blocks, "max_model_len": tried.context}
            for changes, tried in remedies
        ],
    }


def _windows(plan: MemoryPlan, block_bytes: int) -> Iterator[str]:
    groups = plan.groups
    for window, layers in Counter(groups.windows[group] for group in groups.of_layer if group is not None).items():
        if window:
            yield f"{layers} of {len(groups.of_layer)} layers keep only a window of {window:,} tokens."
    held = format_size(plan.blocks_for(plan.context) * block_bytes)
    yield f"So a stream of {plan.context:,} tokens holds {held}, in {len(groups)} block table{'s' * (len(groups) > 1)}."


def _lines(
    options: EngineOptions, machine: Machine, plan: MemoryPlan, remedies: Sequence[tuple[Changes, MemoryPlan]]
) -> Iterator[str]:
    shards, count = options.tensor_parallel_size, len(plan.ranks)
    # Of each stage, the rank that needs most.
    stages = {
        f"ranks {first}-{first + shards - 1}" if shards > 1 else f"rank {first}": max(
            plan.ranks[first : first + shards], key=plan.peak
        )
        for first in range(0, count, shards)
    }
    columns = {name: _parts(plan, needs) for name, needs in stages.items()}
    yield (
        f"{options.model} in {_name(plan.dtype)}: {count} rank{'s' * (count > 1)} on {machine.device} "
        f"with {format_size(machine.device_memory)}\n"
    )

    def row(label: str, cells: Sequence[str | int]) -> str:
        return f"{label:<24}" + "".join(f"{cell if isinstance(cell, str) else format_size(cell):>13}" for cell in cells)

    yield row("", list(columns))
    for field, (letter, name) in _PARTS.items():
        if any(sizes := [parts[field] for parts in columns.values()]):
            yield row(f"{letter} {name}", sizes)
    yield row("  peak", [plan.peak(needs) for needs in stages.values()])
    yield row("  budget", [plan.budget] * len(stages))
    yield ""
    whole = max(plan.budget, *map(plan.peak, plan.ranks))
    for name, parts in columns.items():
        bar, used, end = "", 0, round(_BAR * plan.budget / whole)
        for field, size in parts.items():
            bar = bar.ljust(round(_BAR * (used := used + size) / whole), _PARTS[field][0])
        yield f"{name:<12}[{bar[:end].ljust(end, '.')}]{bar[end:]}"
    yield ""

    if plan.blocks:
        block_bytes, size = max(needs.block_bytes for needs in plan.ranks), plan.block_size
        yield f"A block of {size} tokens takes {format_size(block_bytes)} in {_name(plan.cache_dtype)}."
        yield f"The cache holds {plan.blocks:,} blocks ({plan.cached_tokens:,} tokens), and swap {plan.host_blocks:,}."
        if any(plan.groups.windows):
            yield from _windows(plan, block_bytes)
        if plan.states:
            state = format_size(max(needs.state_bytes for needs in plan.ranks))
            layers = f"{plan.recurrent_layers} of {len(plan.groups.of_layer)} layers"
            yield f"{layers} are recurrent. A request's state in them takes {state}, at any length."
            yield f"The cache holds {plan.states:,} states, for running requests and as snapshots of prefixes."
        if plan.drafter:
            yield f"It is {plan.drafter}."
        yield f"Requests at once, in a batch of at most {plan.batch_size}:"
        yield from (f"{requests:>8,} of {length:,} tokens" for length, requests in _capacity(plan).items())
    if plan.problem:
        yield f"\nThe context is cut: {plan.problem.partition(', so ')[0]}." if plan.blocks else "It does not fit."
        yield "Each of these would do better:" if remedies else "No change of options would help."
    for changes, tried in remedies:
        yield f"  {_flags(changes)}: a context of {tried.context:,}, a cache of {tried.cached_tokens:,} tokens"
