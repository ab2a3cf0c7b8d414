"""Decides from options and config how each module is quantized, and where the KV cache's static steps come from."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom_worker.ops.codes import LARGEST, SPAN, Rounding
from tokenloom_worker.ops.interface import Traits
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.formats import at_load
from tokenloom_worker.weights.formats.awq import Awq
from tokenloom_worker.weights.formats.bitsandbytes import THRESHOLD, Bitsandbytes, four_bits_at_load
from tokenloom_worker.weights.formats.chatglm import ChatGlm
from tokenloom_worker.weights.formats.compressed_tensors import CompressedTensors
from tokenloom_worker.weights.formats.gptq import Gptq, gptq, moss
from tokenloom_worker.weights.formats.paddle import Paddle, ScaleFolder, paddle
from tokenloom_worker.weights.formats.placeholder import Placeholder
from tokenloom_worker.weights.formats.storage import (
    LAYER_ROLES,
    Module,
    Scheme,
    Settings,
    Storage,
    outlier_rounding,
    read_scales,
)
from tokenloom_worker.weights.source import Source, open_source, read_json

log = logging.getLogger(__name__)

METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "gptq": gptq,
}
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # from before config.json had the section
_PADDLE_TYPES = ("", "a8w8", "a8w8c8")
CACHE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
# Of the head, and of an embedding that is not tied to it.
_USUAL_TABLES = {"int8": ("int8", "int8"), "w8a8": ("int8", "int8"), "int4": ("int8", "int4")}
_PLACEHOLDER_KEY = 4.0  # the largest, and so of values


@dataclass(frozen=True)
class StaticSteps:
    # From an attention module's name, k or v, and the lengths that will do, to its steps.
    read: Callable[[str, str, list[int]], Tensor]
    per_rank: bool = False  # they are this rank's heads', not all heads'


@dataclass(frozen=True)
class Quantization:
    options: EngineOptions
    config: Settings
    source: Source
    checkpoint: Checkpoint
    traits: Traits
    tied: bool
    shard: int = 0

    @property
    def name(self) -> str:
        """For people; empty if the layers are not quantized."""
        name = self.scheme.name if self.scheme else self._mode or ""
        return f"{name} static" if self._static_w8a8 else name

    @property
    def adds_biases(self) -> bool:
        """Old GPTQ files have one of zeros in every module, and Paddle's shift needs them."""
        return isinstance(self.scheme, Gptq | Paddle)

    @property
    def cache_dtype(self) -> torch.dtype | None:
        return CACHE_TYPES.get(self.options.kv_cache_dtype)

    @cached_property
    def scheme(self) -> Scheme | None:
        if self._stored or self._mode != "w8a8":
            return self._stored
        required = bool(self._paddle_type) or self.options.activation_rounding == "static"
        return paddle(self._scales, required=required and not self._dummy)

    def wanted(self) -> str | None:
        """For people: the first thing that is asked for beyond an 8-bit cache with dynamic steps."""
        if self._stored:
            return f"a quantized checkpoint ({self._stored.name})"
        if self._mode or self._mode_of("head") or self._mode_of("embedding"):
            return "--quantize, --quantize-head or --quantize-embeddings"
        return "static KV scales; see --kv-cache-scales" if self.cache_steps else None

    def check(self) -> None:
        options = self.options
        if options.quantize not in (None, self._mode, self.name):
            log.warning("the checkpoint is already quantized (%s), so --quantize is ignored", self.name)
        if options.scales_dir and not isinstance(self.scheme, Paddle) and not self.cache_steps:
            raise StartupError(
                f"--scales-dir is {options.scales_dir}, but nothing there is used: act_scales.json serves "
                "--quantize w8a8, and cachekv_scales.json an 8-bit --kv-cache-dtype"
            )

    def storage(self, module: Module) -> Storage | None:
        storage = self.scheme.storage(module) if self.scheme else None
        if storage is None and (mode := self._mode_of(module.source.role)):
            storage = self._at_load(mode, module)
        if storage is None:
            return None
        coding = replace(storage.coding, rounding=self._rounding(storage, module))
        return Placeholder(coding, scattered=storage.scattered) if self._dummy else replace(storage, coding=coding)

    @cached_property
    def cache_steps(self) -> StaticSteps | None:
        """None for a cache of floats, or one with dynamic steps."""
        wanted, dtype = self.options.kv_cache_scales, self.cache_dtype
        if dtype is None and wanted == "static":
            raise StartupError("--kv-cache-scales is static, which needs a --kv-cache-dtype of int8 or fp8")
        if dtype is None or wanted == "dynamic":
            return None
        stored = self._stored.cache_type() if isinstance(self._stored, CompressedTensors) else None
        file = self._scales.find("cachekv_scales") if not stored or self.options.scales_dir else None
        required, largest = wanted == "static" or self._paddle_type.endswith("c8"), LARGEST[dtype]
        if self._dummy and (stored or file or required):
            return StaticSteps(lambda *_: torch.tensor([_PLACEHOLDER_KEY / largest]))
        if file:
            key = "{}.cache{}_matmul.activation_quanter".format
            return StaticSteps(lambda name, part, lengths: file.read(key(name, part), lengths) / largest, file.per_rank)
        if stored:
            return StaticSteps(lambda *which: self._stored_steps(*which) * (LARGEST[stored] / largest))
        if required:
            raise self._scales.missing("cachekv_scales")
        return None

    def _stored_steps(self, attention: str, part: str, lengths: list[int]) -> Tensor:
        if (name := f"{attention}.{part}_scale") not in self.checkpoint:
            raise StartupError(f"the tensor {name} is missing; --kv-cache-scales dynamic needs none")
        steps = read_scales(self.checkpoint, name, positive=True)
        if steps.numel() not in lengths:
            raise StartupError(f"the tensor {name} is {list(steps.shape)}, not one scale, or one a head or a channel")
        return steps.flatten()

    @property
    def _dummy(self) -> bool:
        return not self.checkpoint.paths

    @property
    def _section(self) -> Settings:
        older = self.config.get("compression_config") and not self.config.get("quantization_config")
        return self.config.section("compression_config" if older else "quantization_config")

    @property
    def _is_paddles(self) -> bool:
        """It has this section whether or not it is quantized."""
        keys = self._section.values.keys()
        return "quant_method" not in keys and bool(keys & {"quant_type", "weight_quantize_algo"})

    @property
    def _paddle_type(self) -> str:
        if not self._is_paddles:
            return ""
        key = "quant_type" if self._section.get("quant_type") else "weight_quantize_algo"
        return self._section.choice(key, _PADDLE_TYPES, "")

    @cached_property
    def _stored(self) -> Scheme | None:
        config, section = self.config, self._section
        if section.values and not self._is_paddles:
            early = "bitsandbytes" if section.values.keys() & {"load_in_8bit", "load_in_4bit"} else None
            return METHODS[section.choice("quant_method", list(METHODS), early)](section)
        if config.get("quantization_bit"):
            return ChatGlm(config)
        if config.get("wbits", 32) not in (0, 16, 32):
            return moss(config)
        if self._dummy or any(name.endswith(".qweight") for name in self.checkpoint):
            for file, method in _OWN_FILES.items():
                if values := read_json(self.source, file):
                    return METHODS[method](Settings(values, file))
        return None

    @cached_property
    def _scales(self) -> ScaleFolder:
        folder, single = self.options.scales_dir, self.config.get("single_card_ptq") is True
        if folder and not Path(folder).expanduser().is_dir():
            raise StartupError(f"--scales-dir is {folder}, which is not a folder")
        source = open_source(folder) if folder else self.source
        return ScaleFolder(source, self.shard, self.options.tensor_parallel_size, single)

    @property
    def _mode(self) -> str | None:
        return None if self._stored else "w8a8" if self._paddle_type else self.options.quantize

    @property
    def _static_w8a8(self) -> bool:
        wanted = self.options.activation_rounding
        stored = bool(self.scheme or self._paddle_type)
        return self._mode == "w8a8" and (wanted == "static" or (wanted in ("auto", "amx") and stored))

    def _mode_of(self, role: str) -> str | None:
        if role in LAYER_ROLES:
            return None if self.scheme else self._mode
        if role not in ("head", "embedding"):
            return None
        chosen = [self.options.quantize_head, self.options.quantize_embeddings]
        usual = _USUAL_TABLES.get(self._mode or "", ("none", "none"))
        if self.tied and len({*chosen} - {"auto"}) > 1:
            raise StartupError(
                "--quantize-head and --quantize-embeddings differ, but this model has one table for both"
            )
        own = int(role == "embedding")
        choices = (*chosen, usual[0]) if self.tied else (chosen[own], usual[own])
        mode = next(choice for choice in choices if choice != "auto")
        return None if mode == "none" else mode

    def _at_load(self, mode: str, module: Module) -> Storage:
        if mode in ("nf4", "fp4"):
            return four_bits_at_load(module, mode, self.options.double_quantization)
        if mode == "int4":
            return at_load.int4(self.traits.rounding_for(4))
        if mode == "fp8":
            return at_load.ByOutput(module.coding(8, levels="e4m3", rounding=Rounding(torch.float8_e4m3fn)))
        static = self._static_w8a8 and module.source.role in LAYER_ROLES
        roundings = {"bnb-int8": outlier_rounding(THRESHOLD), "w8a8": Rounding(steps="static" if static else "row")}
        return at_load.ByOutput(module.coding(8, rounding=roundings.get(mode, self.traits.rounding_for(8))))

    def _fine_rounding(self, storage: Storage, module: Module) -> Rounding | None:
        """A float32 model keeps floats. So do a rank's scattered groups, which pad best if small."""
        padded = storage.scattered and self.options.tensor_parallel_size > 1
        return self.traits.fine_rounding(storage.coding) if module.dtype.itemsize == 2 and not padded else None

    def _rounding(self, storage: Storage, module: Module) -> Rounding | None:
        """The format's own, unless the operator or the device rules it out."""
        coding, wanted, threshold = storage.coding, self.options.activation_rounding, self.options.outlier_threshold
        if wanted == "static" and module.source.role in LAYER_ROLES and not storage.static:
            raise StartupError(
                f"--activation-rounding is static, but {module.full_name} has no static scale; "
                "that takes --quantize w8a8 and PaddleNLP's scale files, or a checkpoint with input_scale"
            )
        if wanted == "amx" and coding.bits != 4:
            wanted = "auto"
        own = coding.rounding
        if (
            own
            and own.dtype == torch.float8_e4m3fn
            and own.dtype not in self.traits.fast_roundings
            and wanted != "static"
        ):
            own = None  # where it is no faster, it only loses accuracy
        if wanted == "amx":
            own = coding.unit_rounding
        elif coding.levels == "integer" and wanted == "span":
            own = Rounding(steps="span")
        elif coding.levels == "integer" and wanted == "token" and coding.plain and module.source.role in LAYER_ROLES:
            own = Rounding(outliers=own.outliers if own else None)
        elif own is None and wanted == "auto":
            own = self._fine_rounding(storage, module)
        if own is None or wanted == "off" or (coding.group or 0) % SPAN:
            return None
        if own.dtype != torch.int8 or own.steps != "row" or isinstance(self.scheme, CompressedTensors):
            return own
        # A few channels of a norm's output dwarf the rest. Unless calibration has smoothed them, they need finer steps.
        if wanted == "auto" and module.source.role in ("qkv", "mlp_in"):
            return Rounding(steps="span")
        llm_int8 = own.outliers is not None or isinstance(self.scheme, Bitsandbytes)
        return outlier_rounding(threshold) if llm_int8 and threshold is not None else own
