"""Checkpoints of Intel's auto-round. It packs as other formats do, and any module may have settings of its own."""

import re

from tokenloom_worker.weights.formats import fp8
from tokenloom_worker.weights.formats.awq import awq_storage
from tokenloom_worker.weights.formats.fp4 import compressed_nvfp4, mxfp4_storage
from tokenloom_worker.weights.formats.gptq import Gptq
from tokenloom_worker.weights.formats.overrides import compile_pattern, overridden
from tokenloom_worker.weights.formats.storage import Module, Settings, Storage

_MARKS = ("qweight", "weight_scale", "weight_scale_inv")  # a quantized module has one of these tensors
_PLAIN_NAME = re.compile(r"[\w.]*\.\d+\.[\w.]+")  # of one layer's module; there may be tens of thousands
_DATA_TYPES = {"int": "int", "nv_fp": "nvfp4", "mx_fp": "mxfp", "fp": "fp8", "block_fp8": "fp8"}  # by how they begin


class AutoRound:
    def __init__(self, settings: Settings) -> None:
        for key in ("rotation_config", "spinquant_config"):
            if settings.get(key):
                raise settings.error(key, "absent, since rotated weights cannot be served")
        key = "backend" if settings.get("backend") and not settings.get("packing_format") else "packing_format"
        self._packing = str(settings.get(key, "auto_round:auto_gptq"))
        if not re.fullmatch(r"auto|auto_round(:.*)?|(auto_)?(gptq|awq)(:.*)?", self._packing) or "mlx" in self._packing:
            raise settings.error(key, "auto_round, or one of its layouts such as auto_round:auto_gptq")
        self._settings, self._extra = settings, settings.section("extra_config")
        patterns = (name for name in self._extra.values if not _PLAIN_NAME.fullmatch(name))
        self._patterns = {name: compile_pattern(settings, "extra_config", name) for name in patterns}
        self._skipped = settings.names("modules_to_not_convert")
        kind, bits = _data_type(settings), settings.choice("bits", range(2, 9))
        self.name = "auto-round " + {"int": f"{bits}-bit", "mxfp": f"mxfp{bits}"}.get(kind, kind)

    def storage(self, module: Module) -> Storage | None:
        own = self._own_settings(module)
        settings = overridden(self._settings, own) if own else self._settings
        if (bits := settings.choice("bits", [*range(2, 9), 16, 32])) > 8:
            return None
        kind = _data_type(settings)
        if not any(module.holds(each, self._skipped, head=bool(own)) for each in _MARKS):
            return None
        if kind == "int":
            return self._integers(module, settings, bits)
        if kind == "nvfp4":
            return compressed_nvfp4()
        if kind == "mxfp":
            four = settings.choice("bits", [4, 8]) == 4
            return mxfp4_storage("weight_packed") if four else fp8.fp8_storage(module, fp8.MXFP8)
        blocked = isinstance(settings.get("group_size"), list)
        block = fp8.read_block(settings, "group_size") if blocked else fp8.TENSOR
        return fp8.fp8_storage(module, block, static=not settings.flag("act_dynamic", True))

    def _integers(self, module: Module, settings: Settings, bits: int) -> Storage:
        group = settings.group("group_size")
        if "awq" in self._packing:
            settings.choice("bits", [4])
            return awq_storage(module, group)
        offset = self._packing == "auto" or ("gptq" in self._packing and "gptqmodel" not in self._packing)
        return Gptq(bits, group, reordered=False, zero_offset=int(offset), wraps=False).packed(module)

    def _own_settings(self, module: Module) -> Settings | None:
        """A name wins over a pattern, and of those the first."""
        names = module.spellings
        key = next((name for name in names if name in self._extra.values), None)
        key = key or next((key for key, pattern in self._patterns.items() if any(map(pattern.search, names))), None)
        return None if key is None else self._extra.section(key)


def _data_type(settings: Settings) -> str:
    stored = str(settings.get("data_type", "int"))
    kind = next((kind for start, kind in _DATA_TYPES.items() if stored.startswith(start)), None)
    if kind is None:
        raise settings.error("data_type", "int, nv_fp, mx_fp or fp")
    return kind
