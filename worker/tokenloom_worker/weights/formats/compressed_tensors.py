"""compressed-tensors checkpoints: integer, FP8 or FP4 weights, perhaps with scales for activations and the KV cache."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import Codes, Rounding
from tokenloom_worker.weights.checkpoint import Shapes, TensorInfo
from tokenloom_worker.weights.formats.fp4 import compressed_nvfp4, mxfp4_storage
from tokenloom_worker.weights.formats.fp8 import MXFP8, fp8_storage, read_block, read_e4m3, with_fp8_inputs
from tokenloom_worker.weights.formats.storage import (
    Inputs,
    Module,
    Opened,
    Settings,
    Storage,
    packed_words,
    unpack,
    unsigned,
)

_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_TYPES = {"int": torch.int8, "float": torch.float8_e4m3fn}


@spelled(
    "_Compressed(coding={coding}, scattered={scattered}, bits={bits}, packed={packed}, tile={tile}, "
    "shifted_inputs={shifted_inputs})"
)
@dataclass(frozen=True)
class _Compressed(Storage):
    bits: int  # as stored
    packed: bool
    tile: int | None  # outputs that share a scale; None for all
    shifted_inputs: bool

    def shapes(self, module: Module) -> Shapes:
        width, depth = module.width, module.depth
        grid = (-(-width // (self.tile or width)), self.coding.groups(depth))
        grids = [grid, *([grid[:1]] if grid[1] == 1 else []), *([()] if grid == (1, 1) else [])]
        shapes: dict[str, tuple[int, ...] | TensorInfo] = {"weight_scale": module.either("weight_scale", *grids)}
        if self.packed:
            shapes["weight_packed"] = TensorInfo((width, packed_words(depth, self.bits)), "int32")
        else:
            shapes["weight"] = TensorInfo((width, depth), "float8_e4m3fn" if self.coding.levels == "e4m3" else "int8")
        if self._packs_zeros(module):
            shapes["weight_zero_point"] = TensorInfo((packed_words(width, self.bits), grid[1]), "int32")
        elif self.coding.zeros:
            shapes["weight_zero_point"] = TensorInfo(module.either("weight_zero_point", *grids), "int8")
        if self.scattered:
            shapes["weight_g_idx"] = module.integers("weight_g_idx", depth)
        if self.static:
            shapes["input_scale"] = module.either("input_scale", (1,), ())
        if self.static and self.shifted_inputs:
            shapes["input_zero_point"] = TensorInfo(module.either("input_zero_point", (1,), ()), "int8")
        return shapes

    def open(self, module: Module) -> Opened:
        coding, groups, zeros = self.coding, self.coding.groups(module.depth), None
        scales = module.scales("weight_scale").view(-1, groups)
        if self._packs_zeros(module):
            zeros = self._unpack(module.read("weight_zero_point").t(), module.width).t()
        elif coding.zeros:
            zeros = self._codes(module, "weight_zero_point").view(-1, groups)

        def read(rows: slice) -> Codes:
            if self.packed:
                codes = self._unpack(module.read("weight_packed", rows), module.depth)
            else:
                codes = self._codes(module, "weight", rows)
            tiles = torch.arange(rows.start, rows.stop) // (self.tile or module.width)
            return Codes(coding, codes, scales[tiles], None if zeros is None else zeros[tiles])

        input_scale = module.scales("input_scale", positive=True).view(1) if self.static else None
        offset = (
            module.read("input_zero_point") * input_scale if input_scale is not None and self.shifted_inputs else None
        )
        return Opened(read, Inputs(module.groups("weight_g_idx", groups), scale=input_scale, offset=offset))

    def _packs_zeros(self, module: Module) -> bool:
        stored = module.info("weight_zero_point")  # early versions left them unpacked
        return self.coding.zeros and self.packed and self.tile == 1 and not (stored and stored.dtype == "int8")

    def _unpack(self, words: Tensor, count: int) -> Tensor:
        return unpack(words, self.bits, count) + ((1 << self.coding.bits) - (1 << self.bits)) // 2

    def _codes(self, module: Module, kind: str, *region: slice) -> Tensor:
        if self.coding.levels == "e4m3":
            return read_e4m3(module, kind, *region).view(torch.uint8)
        codes = unsigned(module.read(kind, *region)) - (0 if self.coding.bits == 8 else 120)
        if int(codes.max()) >= 2**self.coding.bits:
            raise module.refusal(kind, f"holds values that do not fit {self.bits} bits")
        return codes


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        self._format = settings.choice("format", _FORMATS)
        settings.section("sparsity_config").choice("format", ["dense"], "dense")
        if settings.section("transform_config").values:
            raise settings.error("transform_config", "empty, since rotated weights cannot be served")
        groups = settings.section("config_groups")
        self._groups = [groups.section(name) for name in groups.values]
        self._ignored, self._cache = _Targets(_targets(settings, "ignore")), settings.section("kv_cache_scheme")
        self._group_by_target = {target: group for group in self._groups for target in _targets(group, "targets")}
        self._targets = _Targets(self._group_by_target)
        kinds = dict.fromkeys(_kind(group) for group in self._groups if group.get("weights"))
        self.name = " ".join(["compressed-tensors", *kinds])

    def cache_type(self) -> torch.dtype | None:
        """What the stored KV scales are for."""
        if not self._cache.values or self._cache.get("dynamic"):
            return None
        self._cache.choice("num_bits", [8], 8)
        self._cache.choice("symmetric", [True], True)
        return _TYPES[self._cache.choice("type", list(_TYPES), "int")]

    def storage(self, module: Module) -> Storage | None:
        group = self._group_of(module)
        if group is None or not group.get("weights"):
            if module.info("weight_scale"):
                raise module.refusal("weight_scale", "belongs to none of the config_groups in config.json")
            return None
        stored = module.info("weight")
        if stored and stored.is_float and not module.info("weight_scale"):
            return None
        weights, inputs = (group.section(key) for key in ("weights", "input_activations"))
        weights = Settings(weights.values, f"{weights.place}, which describes {module.full_name}.weight,")
        floating = weights.choice("type", list(_TYPES), "int") == "float"
        bits = weights.choice("num_bits", [4, 8] if floating else range(2, 9), 8)
        zeros = not weights.choice("symmetric", [True] if floating else [True, False], True)
        if floating and bits == 4:
            nvfp4 = weights.choice("group_size", [16, 32]) == 16
            return compressed_nvfp4() if nvfp4 else mxfp4_storage("weight_packed")
        if floating and weights.get("scale_dtype") == "torch.uint8":
            weights.choice("group_size", [32])
            return fp8_storage(module, MXFP8)
        tile, size = _tile(weights)
        scale, rounding = module.info("weight_scale"), None
        short = getattr(torch, scale.dtype) if scale and scale.dtype in ("float16", "bfloat16") else module.dtype
        if inputs.values:
            inputs.choice("num_bits", [8], 8)
            dtype = _TYPES[inputs.choice("type", list(_TYPES), "int")]
            if (
                dtype.is_floating_point == floating
                and bits > 4
                and not zeros
                and (size or module.depth) >= module.depth
            ):
                rounding = Rounding(dtype, "row" if inputs.get("dynamic") else "static")
                if rounding.steps == "static":
                    inputs.choice("strategy", ["tensor"], "tensor")
            elif not floating:  # no kernel has one scale a row for these, and a finer one errs less
                rounding = Rounding(steps="span")
        levels = "e4m3" if floating else "integer"
        coding = module.coding(bits, size, short, levels=levels, zeros=zeros, rounding=rounding)
        if floating and coding.group and inputs.get("type") == "float" and inputs.get("dynamic"):
            coding = with_fp8_inputs(coding, static=False)
        packed = group.choice("format", _FORMATS, self._format) == "pack-quantized"
        packed = not floating and (packed or bool(module.info("weight_packed")))
        reordered = weights.get("actorder") in ("group", "dynamic", True) or bool(module.info("weight_g_idx"))
        shifted = not floating and not inputs.flag("symmetric", True)
        return _Compressed(coding, bits, packed, tile, shifted, scattered=reordered and bool(coding.group))

    def _group_of(self, module: Module) -> Settings | None:
        if module.source.role == "router" and not module.holds("weight_scale"):  # few have it as a Linear
            return None
        kind = "Embedding" if module.source.is_table else "Conv1D" if module.source.transposed else "Linear"
        target = None if self._ignored.best(module, kind) else self._targets.best(module, kind)
        return self._group_by_target[target] if target else None


class _Targets:
    """Names, patterns and classes. A mixture of experts may list thousands, and looks each of its modules up."""

    def __init__(self, targets: Collection[str]) -> None:
        self._plain = frozenset(targets)
        self._patterns = {each: re.compile(each[3:]) for each in sorted(targets) if each.startswith("re:")}

    def best(self, module: Module, kind: str) -> str | None:
        """A name wins over a pattern, and that over a class."""
        spellings = module.spellings
        if names := self._plain.intersection([*spellings, module.name]):
            return min(names)
        matching = (target for target, pattern in self._patterns.items() if any(map(pattern.match, spellings)))
        return next(matching, kind if kind in self._plain else None)


def _targets(settings: Settings, key: str) -> tuple[str, ...]:
    try:
        for target in settings.names(key):
            re.compile(target[3:] if target.startswith("re:") else "")
    except re.error as error:
        raise settings.error(key, f"names and valid patterns ({error})") from None
    return settings.names(key)


def _tile(weights: Settings) -> tuple[int | None, int | None]:
    """How many outputs and inputs share a scale."""
    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "block"], implied)
    if strategy != "block":
        return None if strategy == "tensor" else 1, weights.group("group_size") if strategy == "group" else None
    return read_block(weights, "block_structure")


def _kind(group: Settings) -> str:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if weights.get("type") == "float":
        return "fp8" if weights.get("num_bits") != 4 else "nvfp4" if weights.get("group_size") == 16 else "mxfp4"
    return f"w{weights.get('num_bits', 8)}a{inputs.get('num_bits', 8) if inputs.values else 16}"
