"""MXFP4 and NVFP4: e2m1 levels, two in a byte with the first in the low half, and a one-byte scale for each group.

MXFP4 has a power of two for 32 weights. NVFP4 has an e4m3 for 16, and one more factor for the whole matrix. Their
activations stay in 16 bits, so the scales that files hold for rounding those to 4 bits go unused.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import MXFP4, NVFP4, Codes
from tokenloom_worker.weights.checkpoint import Shapes, TensorInfo
from tokenloom_worker.weights.formats.fp8 import EXPONENT_TYPES, read_e4m3, read_exponents
from tokenloom_worker.weights.formats.storage import Inputs, Module, Opened, Settings, Storage, unpack

_INPUT_FACTORS = "pre_quant_scale"  # ModelOpt's AWQ multiplies the inputs by these


@spelled("Float4(coding={coding}, scattered={scattered}, codes={codes}, factor={factor}, divides={divides})")
@dataclass(frozen=True)
class _Float4(Storage):
    codes: str  # these two are kinds
    factor: str | None = None  # of the whole matrix
    divides: bool = False  # whether a weight is divided by that

    def shapes(self, module: Module) -> Shapes:
        width, groups, scales = module.width, self.coding.groups(module.depth), module.info("weight_scale")
        rows = module.either(self.codes, (width, -(-module.depth // 2)), (width, groups, 16))
        exponents = scales.dtype if scales and scales.dtype in EXPONENT_TYPES else "uint8"
        shapes: dict[str, tuple[int, ...] | TensorInfo] = {
            self.codes: TensorInfo(rows, "uint8"),
            "weight_scale": TensorInfo((width, groups), "float8_e4m3fn" if self.factor else exponents),
        }
        if self.factor:
            shapes[self.factor] = module.either(self.factor, (), (1,))
        return shapes | ({_INPUT_FACTORS: (module.depth,)} if module.info(_INPUT_FACTORS) else {})

    def open(self, module: Module) -> Opened:
        factor = self._factor(module)

        def read(rows: slice) -> Codes:
            codes = unpack(module.read(self.codes, rows), 4, module.depth)
            if factor is None:
                return Codes(self.coding, codes, read_exponents(module, "weight_scale", rows))
            scales = read_e4m3(module, "weight_scale", rows)
            return Codes(self.coding, codes, scales, super_scales=factor.expand(len(codes), 1))

        return Opened(read, Inputs(factor=module.scales(_INPUT_FACTORS) if module.info(_INPUT_FACTORS) else None))

    def _factor(self, module: Module) -> Tensor | None:
        if self.factor is None:
            return None
        stored = module.scales(self.factor, positive=self.divides).view(1, 1)
        return 1 / stored if self.divides else stored


class Mxfp4:
    """`quant_method: mxfp4`, which is gpt-oss's. Only experts are quantized."""

    name = "mxfp4"

    def __init__(self, settings: Settings) -> None:
        """Nothing in its config changes a weight."""

    def storage(self, module: Module) -> Storage | None:
        quantized = module.holds("weight_packed") or module.holds("weight_scale")
        return mxfp4_storage("weight_packed") if quantized and ".experts." in module.name else None


def mxfp4_storage(codes: str) -> Storage:
    return _Float4(MXFP4, codes)


def compressed_nvfp4() -> Storage:
    """compressed-tensors' dialect, which auto-round writes too."""
    return _Float4(NVFP4, "weight_packed", "weight_global_scale", divides=True)


def modelopt_nvfp4(group: int) -> Storage:
    return _Float4(replace(NVFP4, group=group), "weight", "weight_scale_2")
