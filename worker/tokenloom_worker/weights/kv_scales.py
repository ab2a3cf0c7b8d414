"""Finds the static scales of an 8-bit KV cache: in the checkpoint, or in PaddleNLP's file."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.config.weights import QuantizationOptions
from tokenloom.errors import StartupError
from tokenloom_worker.ops.codes import LARGEST
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.formats.compressed_tensors import CompressedTensors
from tokenloom_worker.weights.formats.paddle import ScaleFolder
from tokenloom_worker.weights.formats.storage import Scheme, read_scales

CACHE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_PLACEHOLDER_KEY = 4.0  # the largest, and so of values


@dataclass(frozen=True)
class StaticKVScales:
    # From an attention module's name, k or v, and the lengths that will do, to its scales.
    read: Callable[[str, str, list[int]], Tensor]
    per_rank: bool = False  # they are this rank's heads', not all heads'


def find_kv_scales(
    options: QuantizationOptions, checkpoint: Checkpoint, scheme: Scheme | None, folder: ScaleFolder, promised: bool
) -> StaticKVScales | None:
    """None for a cache of floats, or one with dynamic scales. With `promised`, the config says that there are some."""
    wanted, dtype = options.kv_cache_scales, CACHE_TYPES.get(options.kv_cache_dtype)
    if dtype is None and wanted == "static":
        raise StartupError("--kv-cache-scales is static, which needs a --kv-cache-dtype of int8 or fp8")
    if dtype is None or wanted == "dynamic":
        return None
    stored = scheme.cache_type() if isinstance(scheme, CompressedTensors) else None
    file = folder.find("cachekv_scales") if not stored or options.scales_dir else None
    required, largest = wanted == "static" or promised, LARGEST[dtype]
    if not checkpoint.paths and (stored or file or required):
        return StaticKVScales(lambda *_: torch.tensor([_PLACEHOLDER_KEY / largest]))
    if file:
        key = "{}.cache{}_matmul.activation_quanter".format
        return StaticKVScales(lambda name, part, lengths: file.read(key(name, part), lengths) / largest, file.per_rank)
    if stored:
        return StaticKVScales(lambda *which: _read_stored(checkpoint, *which) * (LARGEST[stored] / largest))
    if required:
        raise folder.missing("cachekv_scales")
    return None


def _read_stored(checkpoint: Checkpoint, attention: str, part: str, lengths: list[int]) -> Tensor:
    if (name := f"{attention}.{part}_scale") not in checkpoint:
        raise StartupError(f"the tensor {name} is missing; --kv-cache-scales dynamic needs none")
    scales = read_scales(checkpoint, name, positive=True)
    if scales.numel() not in lengths:
        raise StartupError(f"the tensor {name} is {list(scales.shape)}, not one scale, or one a head or a channel")
    return scales.flatten()
