"""From options to one rank's loaded stage. Every rank runs this, and they agree on what must be equal."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import torch

from tokenloom.errors import StartupError
from tokenloom.options import EngineOptions
from tokenloom.sizes import format_size
from tokenloom_worker.memory.cache_size import BLOCK_SIZE, count_blocks, fit_context
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import describe
from tokenloom_worker.models.loader import Loader, Progress
from tokenloom_worker.models.share import Share, share_of
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.ops.devices import open_device
from tokenloom_worker.ops.interface import Claim, Device, Probe
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.stage import Stage
from tokenloom_worker.scheduling.scheduler import Limits
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.dummy import DummyCheckpoint
from tokenloom_worker.weights.formats.dense import DenseFormat
from tokenloom_worker.weights.safetensors_files import SafetensorsCheckpoint
from tokenloom_worker.weights.source import Source, open_source, read_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """What is known before any weight is fetched."""

    source: Source
    config: Config
    spec: ModelSpec
    names: TensorNames
    share: Share
    context: int


@dataclass(frozen=True)
class Loaded:
    """A rank's stage, and what holds of all ranks together."""

    stage: Stage
    dtype: torch.dtype
    digest: str  # of the weights' content
    reproducible: bool
    fallbacks: tuple[str, ...]
    weight_bytes: Sequence[int]  # by rank


def find_model(options: EngineOptions, split: Split) -> Model:
    source = open_source(options.model)
    config = Config(read_json(source, "config.json") or {})
    if not config.values:
        raise StartupError(f"model {options.model!r} has no config.json")
    spec, names = describe(config)
    context = options.max_model_len or spec.max_positions
    if context > spec.max_positions:
        raise StartupError(f"--max-model-len is {context}, but the model has only {spec.max_positions} positions")
    return Model(source, config, spec, names, share_of(spec, split), context)


def load_stage(options: EngineOptions, model: Model, world: World, colocated: int, progress: Progress) -> Loaded:
    spec, share, split = model.spec, model.share, world.split
    checkpoint = _open_checkpoint(options, model)
    dtype: torch.dtype = checkpoint.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    rotary_size = spec.rotary.size if spec.rotary else 0
    probe = Probe(dtype, len(share.heads), len(share.kv_heads), spec.attention.head_size, rotary_size, model.context)
    claim = Claim(
        *(options.device, options.threads, colocated, split.local_rank, split.local_ranks),
        batch_invariant=options.batch_invariant,
        graphs=options.cuda_graphs,
    )
    device = open_device(claim, probe)
    _require_equal(
        world,
        {
            "config.json": _digest(replace(spec, rotary=None), rotary_size),  # frequencies may round by CPU
            "--dtype": str(dtype),
            "--device": device.place.type,
            "--load-format": options.load_format,
            "--tensor-parallel-size": str(split.shards),
        },
    )
    reproducible = all(world.collect(device.reproducible))
    if not all(world.collect(device.capture is not None)):
        device = replace(device, capture=None)
    links = world.link(device.place, ordered=reproducible)

    loader = Loader(spec, model.names, share, checkpoint, DenseFormat(device.ops, dtype), device)
    checkpoint.expect(loader.shapes())
    if (needed := loader.nbytes()) > (free := device.free_memory()):
        raise StartupError(
            f"the weights need {format_size(needed)}, but {device.place} has {format_size(free)} free; "
            "--tensor-parallel-size or --pipeline-parallel-size would spread them"
        )
    decoder = loader.load(model.context, links.peers, progress)
    limits = Limits(*map(min, zip(*world.collect(astuple(_limits(options, model, dtype, device))), strict=True)))
    stage = Stage(decoder, device, limits, dtype, split, links)
    stage.capture()
    fallbacks = {op for ops in world.collect(list(device.fallbacks)) for op in ops}
    if not all(world.collect(bool(stage.graphs))) and device.capture:
        stage.graphs = {}
        fallbacks.add("graph")
    checksums = {name: value for read in world.collect(dict(checkpoint.checksums)) for name, value in read.items()}
    digest = _digest(sorted(checksums.items()))
    return Loaded(stage, dtype, digest, reproducible, tuple(sorted(fallbacks)), world.collect(decoder.nbytes))


def _open_checkpoint(options: EngineOptions, model: Model) -> Checkpoint:
    if options.load_format != "dummy":
        return SafetensorsCheckpoint(model.source, model.names.prefix)
    log.warning("--load-format is dummy, so the weights are random and the answers mean nothing")
    declared = model.config.values.get("dtype", model.config.values.get("torch_dtype"))
    return DummyCheckpoint(getattr(torch, declared) if declared in ("bfloat16", "float16") else torch.float32)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _require_equal(world: World, settings: dict[str, str]) -> None:
    first, *others = world.collect(settings)
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first if first[name] != theirs[name]]:
            raise StartupError(f"ranks 0 and {rank} differ in {', '.join(differing)}; give every machine the same")


def _limits(options: EngineOptions, model: Model, dtype: torch.dtype, device: Device) -> Limits:
    spec, share = model.spec, model.share
    block_bytes = 2 * len(share.layers) * len(share.kv_heads) * spec.attention.head_size * BLOCK_SIZE * dtype.itemsize
    budget = options.kv_cache_memory
    if budget is None:
        budget = device.default_cache_memory(-(-model.context // BLOCK_SIZE) * block_bytes)
    blocks = count_blocks(budget, device.free_memory(), block_bytes)
    tokens = options.max_batch_tokens or device.batch_tokens
    return Limits(
        blocks=blocks,
        block_size=BLOCK_SIZE,
        max_model_len=fit_context(options.max_model_len, spec.max_positions, blocks, block_bytes),
        max_batch_tokens=tokens,
        max_batch_size=min(options.max_batch_size or device.batch_size, tokens),
    )
