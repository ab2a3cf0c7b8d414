"""How weights are quantized, and where converted ones are kept."""

import math
from dataclasses import dataclass

from tokenloom.config.flags import number, one_of, option
from tokenloom.sizes import parse_size

_MODES = ("int8", "int4", "w8a8", "fp8", "nf4", "fp4", "bnb-int8")


def _magnitude(text: str) -> float:
    if not 0 <= number(text) < math.inf:
        raise ValueError("expected a number from 0 up")
    return float(text)


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions:
    kv_cache_dtype: str = option(
        "auto",
        "Type of the KV cache: int8, fp8, or auto for that of --dtype (on AVX2, int16 for bfloat16).",
        one_of("auto", "int8", "fp8"),
        "TYPE",
        heading="quantization",
    )
    kv_cache_scales: str = option(
        "auto",
        "Scales of an 8-bit KV cache: static, dynamic, or auto for static ones where the model has them.",
        one_of("auto", "static", "dynamic"),
        "KIND",
    )
    quantize: str | None = option(None, f"Quantize the weights at load: {', '.join(_MODES)}.", one_of(*_MODES), "MODE")
    quantize_head: str = option(
        "auto",
        "For the output head: a --quantize mode, or none. auto is int8 under int8, int4 and w8a8, else none.",
        one_of("auto", "none", *_MODES),
        "MODE",
    )
    quantize_embeddings: str = option(
        "auto",
        "The same for the embeddings, except that auto is int4 under int4. Tied embeddings follow the head.",
        one_of("auto", "none", *_MODES),
        "MODE",
    )
    activation_rounding: str = option(
        "auto",
        "Round activations: span (a scale for each 32 values), token, static, off, or auto by format. "
        "With amx, 4-bit weights use AMX too: faster prompts, slower single streams.",
        one_of("auto", "off", "span", "token", "static", "amx"),
        "KIND",
    )
    outlier_threshold: float | None = option(
        None,
        "In bnb-int8, activations this large stay floats; 0 for none. Unset: the checkpoint's, or 6.",
        _magnitude,
        "X",
    )
    double_quantization: bool = option(True, "In nf4 and fp4, round the scales to 8 bits as bitsandbytes does.")
    scales_dir: str | None = option(None, "Where PaddleNLP's scale files are. Unset: in MODEL.", metavar="FOLDER")


@dataclass(frozen=True, kw_only=True)
class WeightCacheOptions:
    weight_cache: bool = option(
        True, "Keep converted weights on disk, and map them at the next start.", heading="loading"
    )
    weight_cache_dir: str | None = option(
        None, "Folder of the weight cache. Unset: tokenloom/weights in the user's cache folder.", metavar="FOLDER"
    )
    weight_cache_size: int | None = option(
        None, "The most that the weight cache may hold. Unset: 32GiB.", parse_size, "SIZE"
    )
