"""Gets a rank's weights onto its device: from the checkpoint, from the weight cache, or as a transformers module."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.options import EngineOptions
from tokenloom.sizes import format_size
from tokenloom_worker.discovery import Model
from tokenloom_worker.models.loader import Loader, Progress
from tokenloom_worker.models.network import Network
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.models.subset import subset
from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.interface import CacheKind, Device, Traits
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.parallel.world import World
from tokenloom_worker.weights.cache import Converted, WeightCache, default_folder
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.dummy import DummyCheckpoint
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.formats.dense import DenseFormat
from tokenloom_worker.weights.stored import StoredCheckpoint

if TYPE_CHECKING:
    from tokenloom_worker.models.fallback.architecture import Architecture

log = logging.getLogger(__name__)

_CACHE_SIZE = 32 << 30


@dataclass(frozen=True)
class Outlook:
    """What a rank will hold."""

    weight_bytes: int
    cache: CacheKind
    codings: tuple[Coding, ...] = ()


@dataclass(frozen=True)
class Fetched:
    network: Network
    checksums: Mapping[str, int]  # of what it was made from
    cache_steps: Mapping[int, Tensor] = field(default_factory=dict)  # by layer, as `LayerCache.static_steps`


def foresee(
    options: EngineOptions, model: Model, checkpoint: Checkpoint, dtype: torch.dtype, traits: Traits
) -> Outlook:
    """It reads no tensor. With a `DummyCheckpoint` it goes by the config alone."""
    narrow = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
    cache = CacheKind(narrow.get(options.kv_cache_dtype, dtype))
    if not isinstance(model.build, TensorNames):
        from tokenloom_worker.models.fallback.loader import count_weights

        return Outlook(count_weights(model.build) * dtype.itemsize // options.tensor_parallel_size, cache)
    loader = Loader(model.spec, model.build, model.share, checkpoint, DenseFormat(traits.packing, dtype))
    return Outlook(loader.nbytes(), cache, loader.codings())


@dataclass(frozen=True)
class Weights:
    options: EngineOptions
    model: Model
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: Device
    world: World
    peers: Peers | None
    colocated: int

    def load(self, progress: Progress) -> Fetched:
        model, checkpoint, cache = self.model, self.checkpoint, self._cache()
        if not isinstance(model.build, TensorNames):
            return Fetched(*self._load_module(model.build))
        loader = Loader(model.spec, model.build, model.share, checkpoint, DenseFormat(self.device.packing, self.dtype))
        checkpoint.expect(loader.shapes())
        shared = cache and cache.holds(loader.nbytes()) and self.device.on_host
        self._require_room(loader.nbytes() // (self.colocated if shared else 1))

        def convert() -> Converted:
            return Converted(loader.convert(self.device, progress), checkpoint.checksums)

        recipe = f"dense {self.dtype} {self.device.layout} {loader.recipe()}"
        converted = cache.get(checkpoint.paths, recipe, convert) if cache else convert()
        return Fetched(loader.build(self.device, converted.tensors, model.context, self.peers), converted.checksums)

    def _load_module(self, architecture: "Architecture") -> tuple[Network, Mapping[str, int]]:
        from tokenloom_worker.models.fallback import loader as fallback

        split, share = self.world.split, self.model.share
        self._require_room(fallback.count_weights(architecture) * self.dtype.itemsize // split.shards)
        module = fallback.read_module(architecture, self.checkpoint.paths, self.options.variant, self.dtype)
        checksums = self.world.collect(fallback.checksums(module))[0]  # and so all have loaded
        with self.world.first_steps(self.options.step_timeout):
            return fallback.serve_module(architecture, module, share, self.device, split.shard, self.peers), checksums

    def _require_room(self, needed: int) -> None:
        if needed > (free := self.device.free_memory()):
            raise StartupError(
                f"the weights need {format_size(needed)}, but {self.device.place} has {format_size(free)} free; "
                "--tensor-parallel-size or --pipeline-parallel-size would spread them"
            )

    def _cache(self) -> WeightCache | None:
        options, paths = self.options, self.checkpoint.paths
        # Such files are already what the cache would hold, and a device with memory of its own shares no pages.
        ready = self.dtype == self.checkpoint.dtype and self.world.split.shards == 1
        ready = ready and not self.device.on_host and all(path.suffix == ".safetensors" for path in paths)
        if not options.weight_cache or not paths or ready:
            return None
        folder = Path(options.weight_cache_dir).expanduser() if options.weight_cache_dir else default_folder()
        return WeightCache(folder, options.weight_cache_size or _CACHE_SIZE, self.world.split.local_ranks)


def open_checkpoint(options: EngineOptions, model: Model) -> Checkpoint:
    if options.load_format != "dummy":
        prefix, within = (
            (model.build.prefix, model.build.within) if isinstance(model.build, TensorNames) else ("", None)
        )
        files = subset(find_weight_files(model.source, options.variant), within)
        return StoredCheckpoint(model.source.name, files, prefix)
    log.warning("--load-format is dummy, so the weights are random and the answers mean nothing")
    declared = model.config.values.get("dtype", model.config.values.get("torch_dtype"))
    return DummyCheckpoint(getattr(torch, declared) if declared in ("bfloat16", "float16") else torch.float32)
