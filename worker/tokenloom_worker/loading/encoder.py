"""What a model's vision tower and its cache take, and loading them. Rank 0 alone has these."""

from dataclasses import dataclass

import torch

from tokenloom.config.engine import EngineOptions
from tokenloom.config.images import ImageOptions
from tokenloom.errors import StartupError
from tokenloom.sizes import format_size
from tokenloom_worker.adapters.tower import TowerTuning
from tokenloom_worker.inputs.cutter import cutter_bytes
from tokenloom_worker.inputs.model_inputs import Images
from tokenloom_worker.inputs.tower import load_tower, outline_tower
from tokenloom_worker.loading.model import ModelDescription
from tokenloom_worker.ops.device import Device
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.runner.encoder import Encoder
from tokenloom_worker.weights.files import find_weight_files

_CACHED_REQUESTS = 8  # of the largest kind, by default
_MODEST_CACHE = 256 << 20
_SLOT_TOKENS = 32  # where tiles differ in size


@dataclass(frozen=True)
class EncoderMemory:
    """In bytes. On a CPU the two peaks add up, since one image is decoded while another is encoded."""

    weights: int = 0
    cache: int = 0
    working: int = 0  # the peak on the device, while a tile is encoded
    host: int = 0  # the peak of decoding and cutting images


def encoder_memory(model: ModelDescription, options: ImageOptions, dtype: torch.dtype, split: Split) -> EncoderMemory:
    """From config files alone. The peaks are estimates that err on the high side."""
    if not (images := _images(model, split)):
        return EncoderMemory()
    tower = outline_tower(images.processor)
    sizes = [weight.numel() for weight in tower.module.parameters()]
    in_use = max(sizes) * (4 if model.adapted else 1)  # a weight that is widened, and perhaps edited
    values = tower.live_values + in_use + 4 * 3 * images.tile_pixels  # the last is the tile's copies
    cache = _cache_shape(model, images, options, dtype).numel() * dtype.itemsize
    return EncoderMemory(sum(sizes) * dtype.itemsize, cache, 4 * values, cutter_bytes(images))


def load_encoder(
    model: ModelDescription, options: EngineOptions, dtype: torch.dtype, split: Split, device: Device
) -> Encoder | None:
    if not (images := _images(model, split)):
        return None
    shape, tower = _cache_shape(model, images, options, dtype), outline_tower(images.processor)
    needed = (shape.numel() + sum(weight.numel() for weight in tower.module.parameters())) * dtype.itemsize
    if needed > (free := device.free_memory()):
        raise StartupError(
            f"the vision tower and its cache need {format_size(needed)}, but {device.place} has {format_size(free)} "
            "free; lower --encoder-cache-memory, or serve text alone with --limit-images-per-request 0"
        )
    files = [] if options.load_format == "dummy" else find_weight_files(model.source, options.variant)
    tuning = TowerTuning(model.merge.tuning.tower if model.merge else {})
    checksums = load_tower(tower, model.source.name, files, dtype, device, tuning)
    features = torch.zeros(shape, dtype=dtype, device=device.place)
    return Encoder(images, tower.module, tuning, features, device, repr((images.settings, sorted(checksums.items()))))


def _images(model: ModelDescription, split: Split) -> Images | None:
    images = model.inputs.images
    return images if images and images.max_images and split.rank == 0 else None


def _cache_shape(model: ModelDescription, images: Images, options: ImageOptions, dtype: torch.dtype) -> torch.Size:
    rule, spec, asked = images.rule, model.spec, options.encoder_cache_memory
    width = (spec.embedding_size or spec.hidden_size) + spec.images.deepstack * spec.hidden_size
    slot = torch.Size((_SLOT_TOKENS if rule.scaling else rule.tile_tokens, width))
    slot_bytes, least = slot.numel() * dtype.itemsize, -(-rule.tile_tokens // slot[0])
    if asked is None:
        largest = images.max_images * least * max(rule.count_tiles(*size) for size in images.dummies)
        return torch.Size((max(least, min(_CACHED_REQUESTS * largest, _MODEST_CACHE // slot_bytes)), *slot))
    if asked < least * slot_bytes:
        raise StartupError(
            f"--encoder-cache-memory is {format_size(asked)}, but one tile takes {format_size(least * slot_bytes)}"
        )
    return torch.Size((asked // slot_bytes, *slot))
