"""The quantized formats, and how a checkpoint says which of them it is in."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenloom_worker.weights.formats.auto_round import AutoRound
from tokenloom_worker.weights.formats.awq import Awq
from tokenloom_worker.weights.formats.bitsandbytes import Bitsandbytes
from tokenloom_worker.weights.formats.chatglm import ChatGlm
from tokenloom_worker.weights.formats.compressed_tensors import CompressedTensors
from tokenloom_worker.weights.formats.fp4 import Mxfp4
from tokenloom_worker.weights.formats.fp8 import Fp8
from tokenloom_worker.weights.formats.gguf import Gguf
from tokenloom_worker.weights.formats.gptq import gptq, moss
from tokenloom_worker.weights.formats.modelopt import ModelOpt
from tokenloom_worker.weights.formats.storage import Scheme, Settings
from tokenloom_worker.weights.source import Source, read_json

METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gguf": Gguf,
    "gptq": gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
_OTHER_NAMES = {"intel/auto-round": "auto-round", "modelopt_fp4": "modelopt", "modelopt_mixed": "modelopt"}
# From before config.json had the section.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_PADDLE_TYPES = ("", "a8w8", "a8w8c8")


def find_scheme(config: Settings, source: Source | None) -> Scheme | None:
    """None for floats, and for PaddleNLP's. With a `source`, a format's own config file counts too."""
    section = quantization_section(config)
    if section.values and not _is_paddles(section):
        return METHODS[_method(section)](section)
    if config.get("quantization_bit"):
        return ChatGlm(config)
    if config.get("wbits", 32) not in (0, 16, 32):
        return moss(config)
    for file, method in _OWN_FILES.items():
        if source and (values := read_json(source, file)):
            return METHODS[method](Settings(values, file))
    return None


def paddle_type(config: Settings) -> str:
    """Empty unless PaddleNLP has quantized it."""
    if not _is_paddles(section := quantization_section(config)):
        return ""
    return section.choice("quant_type" if section.get("quant_type") else "weight_quantize_algo", _PADDLE_TYPES, "")


def declares_quantization(config: Mapping[str, Any], source: Source) -> bool:
    settings = Settings(config, "config.json")
    return bool(find_scheme(settings, source) or paddle_type(settings))


def quantization_section(config: Settings) -> Settings:
    older = config.get("compression_config") and not config.get("quantization_config")
    section = config.section("compression_config" if older else "quantization_config")
    return section if section.values else config.section("text_config").section("quantization_config")  # as Kimi K2.5


def _method(section: Settings) -> str:
    """Early versions of some libraries did not name it."""
    if other := _OTHER_NAMES.get(str(section.get("quant_method"))):
        return other
    early = "bitsandbytes" if section.values.keys() & {"load_in_8bit", "load_in_4bit"} else None
    return section.choice("quant_method", list(METHODS), "modelopt" if section.get("quant_algo") else early)


def _is_paddles(section: Settings) -> bool:
    """It has this section whether or not it is quantized."""
    keys = section.values.keys()
    return "quant_method" not in keys and bool(keys & {"quant_type", "weight_quantize_algo"})
