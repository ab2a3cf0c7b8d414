"""From a model to one rank's loaded stage. Every rank runs this, and they agree on what must be equal."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from tokenloom.config.adapters import AdapterOptions
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.identity import digest
from tokenloom_worker.adapters import budget
from tokenloom_worker.loading.encoder import load_encoder
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.loading.weights import WeightEstimate, Weights, choose_dtype, foresee, open_checkpoint
from tokenloom_worker.memory.needs import Rank
from tokenloom_worker.memory.profiler import find_limits, run_largest_step
from tokenloom_worker.models.blueprint import Blueprint
from tokenloom_worker.models.drafters.network import DrafterNetwork
from tokenloom_worker.models.loader import Progress
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.ops.adapter_line import LINE_BYTES
from tokenloom_worker.ops.checks.probe import Probe, Sizes
from tokenloom_worker.ops.device import Claim, Device
from tokenloom_worker.ops.registry import open_device, traits_of
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.adapters import PoolShape
from tokenloom_worker.runner.stage import Stage
from tokenloom_worker.scheduling.plan import Limits
from tokenloom_worker.startup.drafter import agree_on_tap, load_drafter
from tokenloom_worker.weights.cache import cache_folder
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.formats.coded import CodedFormat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """A rank's stage, and what holds of all ranks together."""

    stage: Stage
    dtype: torch.dtype
    digest: str  # of the weights' content, and of how they are divided
    reproducible: bool
    fallbacks: tuple[str, ...]
    weight_bytes: Sequence[int]  # by rank
    quantization: str
    adapters: PoolShape | None
    format: CodedFormat | None
    rank: Rank
    drafter: DrafterNetwork | None


def load_stage(
    options: EngineOptions, model: ModelDescription, world: World, colocated: int, progress: Progress
) -> Loaded:
    split, checkpoint = world.split, open_checkpoint(options, model)
    dtype, estimate, device = open_for(options, model, checkpoint, split, colocated)
    _require_equal(
        world,
        {
            "config.json": digest((model.arithmetic,)),
            "--dtype": str(dtype),
            "--limit-images-per-request": repr(model.spec.images),
            "--block-size": str(options.block_size),
            "--device": device.place.type,
            "--load-format": options.load_format,
            "--quantize": estimate.quantization,
            "--kv-cache-dtype": str(estimate.cache),
            "--tensor-parallel-size": str(split.shards),
            "the adapter options": str((model.added_tokens, options.max_loaded_adapters, options.max_lora_rank)),
        },
    )
    # On GPUs, a sum in rank order over more than two ranks takes several times as long as an all-reduce.
    orders_sums = device.on_host or split.shards <= 2 or options.ordered_sums
    reproducible = all(world.collect(device.reproducible and orders_sums))
    if not all(world.collect(device.capture is not None)):
        device = replace(device, capture=None)
    links = world.link(device.place, ordered=reproducible)

    encoder = load_encoder(model, options, dtype, split, device)
    weights = Weights(options, model, checkpoint, dtype, device, world, links.peers, colocated)
    fetched = weights.load(progress)
    network, checksums = fetched.network, fetched.checksums
    rank, drafter = load_drafter(Rank(options, model, split, dtype, estimate, device), network, device, colocated)
    tap = agree_on_tap(rank, drafter, world)

    pool = _pool_shape(options, model, dtype, min(world.collect(estimate.weight_bytes)))

    def build(limits: Limits, pool: PoolShape | None) -> Stage:
        cache = (estimate.cache.dtype, fetched.kv_scales)
        return Stage(network, device, limits, *cache, split, links, model.inputs, encoder, pool, tap)

    trial = partial(build, pool=pool and replace(pool, lines=1))  # the real one is a reserve, not part of a step
    limits = find_limits(rank, device, world, trial)
    device = device.check_weights()  # before the KV cache takes the memory
    reproducible = all(world.collect(device.reproducible)) and reproducible
    device = replace(device, variant="; ".join(dict.fromkeys(world.collect(device.variant))))
    stage = build(replace(limits, answers_differ=device.answers_differ and reproducible and network.recordable), pool)
    fallbacks = {op for ops in world.collect(list(device.fallbacks)) for op in ops}
    if device.capture:
        log.info("capturing graphs")
        with world.first_steps(options.step_timeout):
            if not all(world.collect(stage.capture())) or not all(world.collect(stage.replays_rightly())):
                stage.graphs, stage.prompt_graphs = {}, {}
                fallbacks.add("graph")
            run_largest_step(stage)  # the graphs' memory was only estimated
    read = {name: value for each in world.collect(dict(checksums)) for name, value in each.items()}
    content = digest((sorted(read.items()), split.shards))
    sizes = world.collect(
        network.nbytes + (encoder.weight_bytes if encoder else 0) + (drafter.nbytes if drafter else 0)
    )
    reproducible = reproducible and network.recordable
    return Loaded(
        stage,
        dtype,
        content,
        reproducible,
        tuple(sorted(fallbacks)),
        sizes,
        estimate.quantization,
        pool,
        fetched.format,
        rank,
        drafter,
    )


def _pool_shape(
    options: AdapterOptions, model: ModelDescription, dtype: torch.dtype, weight_bytes: int
) -> PoolShape | None:
    if model.added_tokens is None or not isinstance(model.build, TensorNames):
        return None
    places, known = Blueprint(model.spec, model.build, model.shard).sites(), model.spec.vocab_size
    lines, tokens = budget.device_bytes(options, weight_bytes) // LINE_BYTES, range(known, known + model.added_tokens)
    return PoolShape(places, lines, options.max_loaded_adapters, dtype, options.max_lora_rank, tokens)


def open_for(
    options: EngineOptions, model: ModelDescription, checkpoint: Checkpoint, split: Split, colocated: int
) -> tuple[torch.dtype, WeightEstimate, Device]:
    """Opens the device, and has it check the kernels that this model will run."""
    claim = Claim(
        *(options.device, options.threads, colocated, split.local_rank, split.local_ranks),
        batch_invariant=options.batch_invariant,
        graphs=options.cuda_graphs and isinstance(model.build, TensorNames),
        floats=options.activation_rounding == "off",
        records=cache_folder(options),
    )
    dtype = choose_dtype(options, model, claim, checkpoint.dtype)
    traits = traits_of(claim)
    estimate = foresee(options, model, checkpoint, dtype, traits)
    probe = _probe(model, dtype, estimate, options)
    # A GPU sets attention up for each shape. A CPU takes any, and chooses its arithmetic by the served model's alone.
    if not traits.on_host and (drafter := model.drafter_model()):
        probe = drafter.layers[0].mixer.extend_probe(probe)
    return dtype, estimate, open_device(claim, probe)


def _probe(model: ModelDescription, dtype: torch.dtype, estimate: WeightEstimate, options: EngineOptions) -> Probe:
    sizes = Sizes(model.spec.hidden_size, vocabulary=model.spec.vocab_size + (model.added_tokens or 0))
    narrow = estimate.cache if estimate.cache.dtype != dtype else None
    rank = options.max_lora_rank * model.adapted
    probe = Probe(dtype, 0, 0, 0, 0, model.context, sizes, options.block_size, narrow, estimate.codings, rank)
    probe = replace(probe, gates=model.spec.layer_inputs is not None)
    probe = replace(probe, capped=not isinstance(model.build, TensorNames))  # only a module's own calls would tell
    for layer in model.layers:
        for block in layer.blocks:
            probe = block.extend_probe(probe)
    # A pipeline stage may have recurrent layers alone, and attention is tried all the same.
    return probe if probe.heads else replace(probe, heads=1, kv_heads=1, head_size=32)


def _require_equal(world: World, settings: dict[str, str]) -> None:
    first, *others = world.collect(settings)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if first[name] != theirs[name]]:
            raise StartupError(f"ranks 0 and {rank} differ in {', '.join(differing)}; give every machine the same")
