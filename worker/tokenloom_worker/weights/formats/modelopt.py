"""Checkpoints of NVIDIA's ModelOpt: FP8, NVFP4 and the MX formats, alone or mixed."""

from fnmatch import fnmatchcase

from tokenloom_worker.weights.formats import fp8
from tokenloom_worker.weights.formats.fp4 import modelopt_nvfp4, mxfp4_storage
from tokenloom_worker.weights.formats.storage import Module, Settings, Storage

_FP8_BLOCKS = {
    "fp8": fp8.TENSOR,
    "fp8_per_channel_per_token": fp8.OUTPUT,
    "fp8_pb_wo": (128, 128),
    "fp8_block_scales": (128, 128),
    "mxfp8": fp8.MXFP8,
}
_NVFP4 = ("nvfp4", "w4a16_nvfp4", "nvfp4_awq", "w4a8_nvfp4_fp8")
_MXFP4 = ("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8")
_ALGORITHMS = (*_FP8_BLOCKS, *_NVFP4, *_MXFP4)
_MIXED = "mixed_precision"


class ModelOpt:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings = settings.section("quantization") if settings.get("quantization") else settings
        self._mixed = settings.choice("quant_algo", [*_ALGORITHMS, _MIXED]) == _MIXED
        self._layers = settings.section("quantized_layers")
        self._skipped = (*settings.names("ignore"), *settings.names("exclude_modules"))
        parts = map(self._layers.section, self._layers.values) if self._mixed else [settings]
        algorithms = sorted({part.choice("quant_algo", _ALGORITHMS) for part in parts})
        self.rescaled = "nvfp4_awq" in algorithms
        self.name = " ".join(["modelopt", *algorithms])

    def storage(self, module: Module) -> Storage | None:
        settings = self._settings_of(module)
        algorithm = settings.choice("quant_algo", _ALGORITHMS) if settings else None
        if fp8.stores_fp8(module) and algorithm not in _FP8_BLOCKS:  # a part that was left as its FP8 release had it
            return fp8.fp8_storage(module, (128, 128), static=bool(module.info("input_scale")))
        if settings is None or algorithm is None or not self._is_quantized(module):
            return None
        if algorithm in _NVFP4:
            return modelopt_nvfp4(settings.choice("group_size", [16, 32], 16))
        if algorithm in _MXFP4:
            return mxfp4_storage("weight")
        return fp8.fp8_storage(module, _FP8_BLOCKS[algorithm], static=algorithm == "fp8")

    def _settings_of(self, module: Module) -> Settings | None:
        """An entry may name a module above this one, such as all of a layer's experts."""
        if not self._mixed:
            return self._settings
        for name in module.spellings:
            while name and name not in self._layers.values:
                name = name.rpartition(".")[0]
            if name:
                return self._layers.section(name)
        return None

    def _is_quantized(self, module: Module) -> bool:
        if stored := module.info("weight"):
            return not stored.is_float or module.holds("weight_scale")
        skipped = any(fnmatchcase(name, pattern) for pattern in self._skipped for name in module.spellings)
        return module.holds("weight_scale", self._skipped, head=self._mixed) and not skipped
