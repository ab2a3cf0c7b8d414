"""Gets a rank's weights onto its device: from the checkpoint, from the weight cache, or as a transformers module."""

import logging
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.identity import spell
from tokenloom.sizes import format_size
from tokenloom_worker.adapters.merging import MergedCheckpoint
from tokenloom_worker.kv_cache.spec import CacheSpec
from tokenloom_worker.loading.gguf import open_gguf
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.models.kv_scales import read_kv_scales
from tokenloom_worker.models.layer import cache_specs
from tokenloom_worker.models.loader import Loader, Progress
from tokenloom_worker.models.network import Network
from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.models.views import as_named
from tokenloom_worker.ops.codes import BOUNDED, RUNS, Coding
from tokenloom_worker.ops.device import Claim, Device, Traits
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.ops.registry import default_dtype, traits_of
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.parallel.world import World
from tokenloom_worker.weights.cache import Converted, WeightCache, cache_folder
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.delta import DeltaCheckpoint
from tokenloom_worker.weights.dummy import DummyCheckpoint
from tokenloom_worker.weights.files import find_weight_files
from tokenloom_worker.weights.formats.coded import CodedFormat
from tokenloom_worker.weights.formats.dense import DenseFormat
from tokenloom_worker.weights.formats.flipped import FlippingFormat
from tokenloom_worker.weights.formats.paddle import as_torch
from tokenloom_worker.weights.formats.storage import Settings
from tokenloom_worker.weights.gguf.source import GgufSource
from tokenloom_worker.weights.hub import HubSettings
from tokenloom_worker.weights.quantization import Quantization
from tokenloom_worker.weights.source import Source, open_source
from tokenloom_worker.weights.stored import StoredCheckpoint, checksum

if TYPE_CHECKING:
    from tokenloom_worker.models.fallback.architecture import Architecture
    from tokenloom_worker.models.fallback.quantized import ModuleQuantization

log = logging.getLogger(__name__)

_CACHE_SIZE = 32 << 30


@dataclass(frozen=True)
class WeightEstimate:
    """What a rank will hold."""

    weight_bytes: int
    cache: CacheKind
    codings: tuple[Coding, ...] = ()
    quantization: str = ""  # for people
    loading_bytes: int = 0  # of host memory, that it takes for a while before that


@dataclass(frozen=True)
class Fetched:
    network: Network
    checksums: Mapping[str, int]  # of what it was made from
    kv_scales: Mapping[int, Tensor] = field(default_factory=dict)  # by layer, as `LayerCache.static_scales`
    format: CodedFormat | None = None  # None for a transformers module


def foresee(
    options: EngineOptions, model: ModelDescription, checkpoint: Checkpoint, dtype: torch.dtype, traits: Traits
) -> WeightEstimate:
    """It reads no tensor. With a `DummyCheckpoint` it goes by the config alone."""
    if options.activation_rounding == "amx" and not traits.has_amx:
        raise StartupError("--activation-rounding is amx, but this device has no AMX, or these kernels do not use it")
    quantization = _quantization(options, model, checkpoint, traits)
    cache_dtype = quantization.cache_dtype or _cache_type(options, model, dtype, traits)
    cache = CacheKind(cache_dtype, static=quantization.kv_scales is not None)
    if not isinstance(model.build, TensorNames):
        module = _outline(model.build, model, quantization, dtype)
        return WeightEstimate(module.nbytes(), cache, module.codings(), quantization.name, module.copied_bytes())
    loader, _ = _loader(model, model.build, quantization, dtype)
    return WeightEstimate(loader.nbytes(), cache, loader.codings(), quantization.name)


def _cache_type(options: EngineOptions, model: ModelDescription, dtype: torch.dtype, traits: Traits) -> torch.dtype:
    """For `--kv-cache-dtype auto`."""
    if not traits.attends_in_words or options.activation_rounding == "off" or model.pooling:
        return dtype
    caches = [each for each in cache_specs(model.spec, model.shard) if isinstance(each, CacheSpec)]
    if any(each.latent for each in caches):
        return dtype
    return traits.cache_type(dtype, (each.head_size for each in caches))


def _quantization(
    options: EngineOptions, model: ModelDescription, checkpoint: Checkpoint, traits: Traits
) -> Quantization:
    build, config = model.build, Settings(model.config.values, "config.json")
    tied = isinstance(build, TensorNames) and build.head.tied
    if model.pooling and traits.for_bytes == RUNS:  # its time goes to arithmetic, and a vector bears coarser inputs
        traits = replace(traits, for_bytes=BOUNDED)
    shards = (model.shard.index, options.tensor_parallel_size)
    quantization = Quantization(options, config, model.source, checkpoint, traits, tied, *shards, bool(model.pooling))
    if not isinstance(build, TensorNames) and (wanted := quantization.wanted()):
        raise build.refusal(f"such a module cannot take {wanted}")
    return quantization


def _outline(
    architecture: "Architecture", model: ModelDescription, quantization: Quantization, dtype: torch.dtype
) -> "ModuleQuantization":
    from tokenloom_worker.models.fallback.loader import outline_of
    from tokenloom_worker.models.fallback.quantized import ModuleQuantization

    return ModuleQuantization(outline_of(architecture, model.shard), quantization, dtype)


def _loader(
    model: ModelDescription, names: TensorNames, quantization: Quantization, dtype: torch.dtype
) -> tuple[Loader, CodedFormat]:
    checkpoint, dense = quantization.checkpoint, DenseFormat(quantization.traits.packing, dtype)
    format = CodedFormat(dense, checkpoint, names.prefix, quantization.storage, names.within)
    flipping, biases = FlippingFormat(format), quantization.adds_biases
    return Loader(model.spec, names, model.shard, checkpoint, flipping, biases, model.adapted), format


@dataclass(frozen=True)
class Weights:
    options: EngineOptions
    model: ModelDescription
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: Device
    world: World
    peers: Peers | None
    colocated: int

    def load(self, progress: Progress) -> Fetched:
        model, checkpoint, device = self.model, self.checkpoint, self.device
        quantization = _quantization(self.options, model, checkpoint, device)
        quantization.check()
        if not isinstance(model.build, TensorNames):
            module, read = self._load_module(model.build, quantization)
            return Fetched(module, {**read, **_marks(quantization)})
        loader, format = _loader(model, model.build, quantization, self.dtype)
        forms = self._forms(model.build)
        cache = self._cache(quantized=bool(forms))
        checkpoint.expect(loader.shapes())
        shared = cache and cache.holds(loader.nbytes()) and self.device.on_host
        self._require_room(loader.nbytes() // (self.colocated if shared else 1))
        if model.rotation_bytes > device.free_memory():
            raise StartupError(
                f"a context of {model.context} needs {format_size(model.rotation_bytes)} for its rotary table, "
                f"but {device.place} has {format_size(device.free_memory())} free; lower --max-model-len"
            )

        def convert() -> Converted:
            return Converted(loader.convert(self.device, progress), checkpoint.checksums)

        recipe = f"dense {self.dtype} {self.device.layout} {loader.recipe()}"
        recipe += f" {forms}" if forms else ""
        converted = cache.get(checkpoint.paths, recipe, convert) if cache else convert()
        checksums, shard = dict(converted.checksums), model.shard.index  # before the cache's scales are read
        kv_scales = read_kv_scales(loader.blueprint, quantization.kv_scales) if quantization.kv_scales else {}
        checksums |= {f"form of {name} {shard}": zlib.crc32(form.encode()) for name, form in forms.items()}
        checksums |= {f"cache steps {index} {shard}": checksum(each) for index, each in kv_scales.items()}
        network = loader.build(device, converted.tensors, model.context, self.peers)
        return Fetched(network, checksums | _marks(quantization), kv_scales, format)

    def _forms(self, names: TensorNames) -> dict[str, str]:
        """How each quantized module is held, said alike on every x86 CPU, so that a mixed fleet has one fingerprint."""
        quantization = _quantization(self.options, self.model, self.checkpoint, replace(self.device, for_bytes=None))
        loader, format = _loader(self.model, names, quantization, self.dtype)
        return {module.name: spell(storage) for part in loader.sources() for module, storage in format.storages(part)}

    def _load_module(self, architecture: "Architecture", quantization: Quantization) -> tuple[Network, dict[str, int]]:
        from tokenloom_worker.models.fallback import loader as fallback

        outline, shard = _outline(architecture, self.model, quantization, self.dtype), self.model.shard
        self._require_room(outline.nbytes())
        if (needed := outline.copied_bytes()) > (free := self.device.host_memory()):
            raise StartupError(
                f"transformers reads this model into {format_size(needed)} of host memory before it is quantized or "
                f"divided, but {format_size(free)} is free"
            )
        module = fallback.read_module(architecture, self.checkpoint.paths, self.options.variant, self.dtype)
        checksums = self.world.collect(fallback.checksums(module))[0]  # and so all have loaded
        on_any_x86 = replace(quantization, traits=replace(self.device, for_bytes=None))
        forms = replace(outline, quantization=on_any_x86).forms()
        checksums |= {f"form of {name} {shard.index}": zlib.crc32(form.encode()) for name, form in forms.items()}
        with self.world.first_steps(self.options.step_timeout):
            own = replace(outline, module=module)
            network = fallback.serve_module(architecture, own, shard, self.device, self.peers, self.options.block_size)
            return network, checksums

    def _require_room(self, needed: int) -> None:
        if needed > (free := self.device.free_memory()):
            raise StartupError(
                f"the weights need {format_size(needed)}, but {self.device.place} has {format_size(free)} free; "
                "--tensor-parallel-size or --pipeline-parallel-size would spread them"
            )

    def _cache(self, quantized: bool) -> WeightCache | None:
        options, paths = self.options, self.checkpoint.paths
        # Such files are already what the cache would hold, and a device with memory of its own shares no pages.
        ready = self.dtype == self.checkpoint.dtype and self.world.split.shards == 1 and not quantized
        ready = ready and not (options.delta_base or options.merge_adapter)
        ready = ready and not self.device.on_host and all(path.suffix == ".safetensors" for path in paths)
        if (folder := cache_folder(options)) is None or not paths or ready:
            return None
        return WeightCache(folder, cache_limit(options), self.world.split.local_ranks)


def cache_limit(options: EngineOptions) -> int:
    return options.weight_cache_size or _CACHE_SIZE


def _marks(quantization: Quantization) -> dict[str, int]:
    """What else changes the answers."""
    marks = {f"cache of {quantization.cache_dtype}": 0} if quantization.cache_dtype else {}
    return marks | ({"floats": 0} if quantization.options.activation_rounding == "off" else {})


def open_checkpoint(options: EngineOptions, model: ModelDescription) -> Checkpoint:
    names = model.build if isinstance(model.build, TensorNames) else None

    def stored(source: Source, variant: str | None) -> Checkpoint:
        if isinstance(source, GgufSource) and names:
            dtype = declared_dtype(model) if options.dtype == "auto" else getattr(torch, options.dtype)
            return open_gguf(source, model.spec, names, dtype)
        files = as_torch(find_weight_files(source, variant))
        files = [*files, *model.pooling.weight_files(source)] if model.pooling else files
        return StoredCheckpoint(source.name, as_named(files, names) if names else files, names.prefix if names else "")

    if options.load_format == "dummy":
        log.warning("--load-format is dummy, so the weights are random and the answers mean nothing")
        return DummyCheckpoint(declared_dtype(model))
    checkpoint = stored(model.source, options.variant)
    if options.delta_base and names:
        try:
            base = stored(open_source(options.delta_base, HubSettings.for_others(options)), None)
        except StartupError as error:
            raise StartupError(f"--delta-base cannot be opened: {error}") from None
        checkpoint = DeltaCheckpoint(checkpoint, base, (names.embedding, names.head.module))
    return MergedCheckpoint(checkpoint, model.merge) if model.merge else checkpoint


def choose_dtype(options: EngineOptions, model: ModelDescription, claim: Claim, stored: torch.dtype) -> torch.dtype:
    if options.dtype != "auto":
        dtype: torch.dtype = getattr(torch, options.dtype)
        return dtype
    if model.pooling and traits_of(claim).on_host:  # up to twice as fast, and a vector hardly moves
        return torch.bfloat16
    if model.pooling and model.spec.norm.center and stored == torch.float32:
        return torch.float16  # a GPU rounds activations too; these encoders' are small, and need the precision
    return default_dtype(claim, stored)


def declared_dtype(model: ModelDescription) -> torch.dtype:
    declared = model.config.values.get("dtype", model.config.values.get("torch_dtype"))
    return getattr(torch, declared) if declared in ("bfloat16", "float16") else torch.float32
