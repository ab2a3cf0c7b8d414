"""Loads a drafter beside the served model, on its device. It runs whole on rank 0."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.loading.weights import Weights, cache_limit, declared_dtype, foresee
from tokenloom_worker.memory.cache_size import drafter_obstacle, memory_fraction
from tokenloom_worker.memory.needs import Rank
from tokenloom_worker.models.decoder import Decoder
from tokenloom_worker.models.drafters.eagle3 import TOKEN_OFFSETS
from tokenloom_worker.models.drafters.network import DrafterNetwork
from tokenloom_worker.models.network import Network
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.models.views import as_named, subset
from tokenloom_worker.ops.device import Device
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.hidden_states import Tap
from tokenloom_worker.weights.checkpoint import Checkpoint, TensorInfo
from tokenloom_worker.weights.dummy import DummyCheckpoint
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.gguf.source import GgufSource
from tokenloom_worker.weights.stored import StoredCheckpoint


def load_drafter(rank: Rank, served: Network, device: Device, colocated: int) -> tuple[Rank, DrafterNetwork | None]:
    """Once the served model is loaded. The rank comes back with what has become of its drafter."""
    rank = rank.with_usable_drafter()
    if not rank.drafter:
        return rank, None
    assert isinstance(served, Decoder)
    try:
        return _load(rank, served, device, colocated)
    except StartupError as error:
        return replace(rank, model=rank.model.without_drafter(str(error))), None


def agree_on_tap(rank: Rank, drafter: DrafterNetwork | None, world: World) -> Tap | None:
    """Every rank calls this, since a tap can decide which rows a layer computes."""
    layers = world.collect(list(drafter.drafter.taps) if drafter else [])[0]
    if drafter:
        return Tap(layers, drafter.merge, drafter.spec.hidden_size, rank.dtype)
    return Tap(layers) if layers else None


def _load(rank: Rank, served: Decoder, device: Device, colocated: int) -> tuple[Rank, DrafterNetwork]:
    model, checkpoint = _open(rank.options, rank.model)
    own = replace(rank, model=model).drafter
    assert own
    estimate = foresee(own.options, own.model, checkpoint, rank.dtype, device)
    rank = replace(rank, model=model, drafter_bytes=estimate.weight_bytes)
    if model.drafter and model.drafter.optional:
        free = device.free_memory(memory_fraction(rank.options))
        if obstacle := drafter_obstacle(rank, device.host_memory(), free):
            raise StartupError(obstacle)
    # If the weight cache had room for either but not for both, they would evict each other at every start.
    served_bytes, limit = rank.estimate.weight_bytes * rank.split.local_ranks, cache_limit(rank.options)
    options = (
        replace(own.options, weight_cache=False) if 0 <= limit - served_bytes < estimate.weight_bytes else own.options
    )
    alone = World(Split(), lost=lambda reason: None, stop=lambda: None)
    weights = Weights(options, own.model, checkpoint, rank.dtype, device, alone, None, colocated)
    token_ids = _token_ids(own.model.spec, checkpoint)
    decoder = weights.load(lambda done, total: None).network
    assert isinstance(decoder, Decoder)
    return rank, DrafterNetwork(decoder, served, None if token_ids is None else token_ids.to(device.place))


def _open(options: EngineOptions, model: ModelDescription) -> tuple[ModelDescription, Checkpoint]:
    """The served model with its drafter as the files show it, and the drafter's tensors."""
    assert model.drafter
    assert isinstance(model.build, TensorNames)
    if options.load_format == "dummy":
        return model, DummyCheckpoint(declared_dtype(model))
    files = model.drafter.files()
    drafter = replace(model.drafter, stored={name for file in files for name in file.infos()})
    spec, names = drafter.describe(drafter.stored)
    files = [*as_named(files, names)]
    if model.shard.count > 1 and spec.drafter and spec.drafter.borrowed:  # this rank has only its part of those tables
        if isinstance(model.source, GgufSource):
            raise StartupError(
                "with --tensor-parallel-size it needs an embedding and a head of its own for a GGUF model"
            )
        modules = {"embedding": names.embedding, "head": names.head.module}
        tables = {f"{modules[table]}.": f"{modules[table]}." for table in spec.drafter.borrowed}
        files += subset(subset(find_weight_files(model.source, options.variant), model.build.within), tables)
    return replace(model, drafter=drafter), StoredCheckpoint(drafter.source.name, files, "")


def _token_ids(spec: ModelSpec, checkpoint: Checkpoint) -> Tensor | None:
    assert spec.drafter
    count, stored = spec.drafter.draft_vocab_size, checkpoint.info(TOKEN_OFFSETS)
    if not stored and (count == spec.vocab_size or not checkpoint.paths):
        return None
    if stored not in (TensorInfo((count,), "int64"), TensorInfo((count,), "int32")):
        raise StartupError(f"its tensor {TOKEN_OFFSETS} must hold a whole number for each of its {count} tokens")
    ids = torch.arange(count) + checkpoint.read(TOKEN_OFFSETS)[0]
    if ids.min() < 0 or ids.max() >= spec.vocab_size:
        raise StartupError(f"its tensor {TOKEN_OFFSETS} names tokens outside 0 to {spec.vocab_size - 1}")
    return ids.int()
