"""Decides from options and config how each module is quantized: as its checkpoint has it, or at load."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from tokenloom.config.weights import QuantizationOptions
from tokenloom.errors import StartupError
from tokenloom_worker.ops.codes import Rounding
from tokenloom_worker.ops.device import Traits
from tokenloom_worker.weights.activation_rounding import choose_rounding
from tokenloom_worker.weights.checkpoint import Checkpoint
from tokenloom_worker.weights.formats import at_load
from tokenloom_worker.weights.formats.auto_round import AutoRound
from tokenloom_worker.weights.formats.bitsandbytes import THRESHOLD, four_bits_at_load
from tokenloom_worker.weights.formats.gptq import Gptq
from tokenloom_worker.weights.formats.paddle import Paddle, ScaleFolder, paddle
from tokenloom_worker.weights.formats.placeholder import Placeholder
from tokenloom_worker.weights.formats.registry import find_scheme, paddle_type
from tokenloom_worker.weights.formats.storage import (
    Module,
    Scheme,
    Settings,
    Storage,
    outlier_rounding,
)
from tokenloom_worker.weights.kv_scales import CACHE_TYPES, StaticKVScales, find_kv_scales
from tokenloom_worker.weights.linear import LAYER_ROLES
from tokenloom_worker.weights.source import Source, open_source

_ENCODER_GROUP = 128
_TABLE_OPTIONS = {"head": "quantize_head", "embedding": "quantize_embeddings"}
_MARKS = (
    ".qweight",
    ".weight_packed",
    ".weight_scale",
    "_scale_inv",
    "_proj_blocks",
)  # ends of quantized tensors' names
# Of the head, and of an embedding that is not tied to it.
_USUAL_TABLES = {"int8": ("int8", "int8"), "w8a8": ("int8", "int8"), "int4": ("int8", "int4")}


@dataclass(frozen=True)
class Quantization:
    options: QuantizationOptions
    config: Settings
    source: Source
    checkpoint: Checkpoint
    traits: Traits
    tied: bool
    shard: int = 0
    shards: int = 1
    pools: bool = False  # whether the model embeds or reranks

    def __post_init__(self) -> None:
        if (asked := self.options.quantize) not in (None, self._mode, self.name, self.name.partition(" ")[0]):
            raise StartupError(
                f"--quantize is {asked}, but {self.source.name} is quantized already ({self.name}); "
                "leave --quantize out, or give the 16-bit original"
            )

    @property
    def name(self) -> str:
        """For people; empty if the layers are not quantized."""
        name = self.scheme.name if self.scheme else self._mode or ""
        return f"{name} static" if self._static_w8a8 else name

    @property
    def adds_biases(self) -> bool:
        """Old GPTQ files have one of zeros in every module, and Paddle's shift needs them."""
        return isinstance(self.scheme, Gptq | AutoRound | Paddle)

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
        """For people: the first thing that is asked for beyond quantizing at load, with dynamic scales."""
        if self._stored:
            return f"a quantized checkpoint ({self._stored.name})"
        if self._static_w8a8 or self.scheme:
            return "static scales for its activations; see --activation-rounding"
        return "static KV scales; see --kv-cache-scales" if self.kv_scales else None

    def check(self) -> None:
        options = self.options
        if not self.scheme and (found := next(filter(self._shows_quantization, self.checkpoint), None)):
            raise StartupError(
                f"{self.source.name} holds quantized tensors, such as {found}, but its config.json has no "
                "quantization_config to say how they are stored"
            )
        if options.scales_dir and not isinstance(self.scheme, Paddle) and not self.kv_scales:
            raise StartupError(
                f"--scales-dir is {options.scales_dir}, but nothing there is used: act_scales.json serves "
                "--quantize w8a8, and cachekv_scales.json an 8-bit --kv-cache-dtype"
            )

    def storage(self, module: Module) -> Storage | None:
        storage = self.scheme.storage(module) if self.scheme else None
        if storage and module.source.role in _TABLE_OPTIONS:
            self._require_unasked(module)
        if storage is None and (mode := self._mode_of(module.source.role)):
            storage = self._at_load(mode, module)
        if storage is None:
            return None
        rounding = choose_rounding(storage, module, self.scheme, self.options, self.traits, self.shards)
        coding = replace(storage.coding, rounding=rounding)
        return Placeholder(coding, scattered=storage.scattered) if self._dummy else replace(storage, coding=coding)

    @cached_property
    def kv_scales(self) -> StaticKVScales | None:
        promised = self._paddle_type.endswith("c8")
        return find_kv_scales(self.options, self.checkpoint, self._stored, self._scales, promised)

    def _shows_quantization(self, name: str) -> bool:
        """A scale beside a weight in floats is only a stray."""
        if not name.endswith(_MARKS):
            return False
        weight = self.checkpoint.info(f"{name.rpartition('.')[0]}.weight")
        return weight is None or not weight.is_float

    def _require_unasked(self, table: Module) -> None:
        option = _TABLE_OPTIONS[table.source.role]
        if (asked := getattr(self.options, option)) not in ("auto", self.name):
            raise StartupError(
                f"--{option.replace('_', '-')} is {asked}, but {table.full_name} is quantized already ({self.name}); "
                "leave that option out, or give the 16-bit original"
            )

    @property
    def _dummy(self) -> bool:
        return not self.checkpoint.paths

    @cached_property
    def _paddle_type(self) -> str:
        return paddle_type(self.config)

    @cached_property
    def _stored(self) -> Scheme | None:
        packed = self._dummy or any(map(self._shows_quantization, self.checkpoint))
        return find_scheme(self.config, self.source if packed else None)

    @cached_property
    def _scales(self) -> ScaleFolder:
        folder, single = self.options.scales_dir, self.config.get("single_card_ptq") is True
        if folder and not Path(folder).expanduser().is_dir():
            raise StartupError(f"--scales-dir is {folder}, which is not a folder")
        source = open_source(folder) if folder else self.source
        return ScaleFolder(source, self.shard, self.shards, single)

    @cached_property
    def _mode(self) -> str | None:
        return None if self._stored else "w8a8" if self._paddle_type else self.options.quantize

    @cached_property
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
            return at_load.int4(module.source, self.traits.rounding_for(4))
        if mode == "fp8":
            return at_load.ByOutput(module.coding(8, levels="e4m3", rounding=Rounding(torch.float8_e4m3fn)))
        if mode == "int8" and self.pools and module.source.role == "block_output":
            # Encoders have weights of 50 standard deviations there, which would leave their rows few levels.
            coding = module.coding(8, _ENCODER_GROUP, torch.float32)
            rounding = coding.amx_rounding if self.traits.has_amx else self.traits.rounding_for(8)
            return at_load.ByGroup(replace(coding, rounding=rounding))
        static = self._static_w8a8 and module.source.role in LAYER_ROLES
        roundings = {"bnb-int8": outlier_rounding(THRESHOLD), "w8a8": Rounding(steps="static" if static else "row")}
        return at_load.ByOutput(module.coding(8, rounding=roundings.get(mode, self.traits.rounding_for(8))))
