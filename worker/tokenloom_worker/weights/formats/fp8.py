"""FP8 checkpoints: e4m3 weights with a scale for the whole matrix, for each output, or for each block."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import CHUNK, Codes, Coding, Rounding
from tokenloom_worker.weights.checkpoint import Shapes, TensorInfo
from tokenloom_worker.weights.formats.storage import Inputs, Module, Opened, Settings, Storage

Block = tuple[int | None, int | None]  # the outputs and the inputs that share a scale; None for all
TENSOR: Block = (None, None)
OUTPUT: Block = (1, None)
MXFP8: Block = (1, 32)

EXPONENT_TYPES = ("uint8", "float8_e8m0fnu")  # both hold a scale of 2 ** (byte - 127)
# The first multiplies too, whatever its name says.
_SCALE_KINDS = ("weight_scale_inv", "weight_scale", "scale")
_INPUT_SCALE_KINDS = ("input_scale", "activation_scale", "act_scale")


@spelled("Float8(coding={coding}, scattered={scattered}, block={block}, divides={divides})")
@dataclass(frozen=True)
class _Float8(Storage):
    block: Block
    divides: bool  # whether a weight is its level over the stored scale

    def shapes(self, module: Module) -> Shapes:
        kind, (rows, groups) = _stored_kind(module, _SCALE_KINDS), self._grid(module)
        # Writers differ in the dimensions of size 1 that they keep.
        grids = [(rows, groups), (rows, 1, groups, 1)]
        grids += [(rows,)] * (groups == 1) + [()] * (rows == groups == 1)
        grid, stored = module.either(kind, *grids), module.info(kind)
        shapes: dict[str, tuple[int, ...] | TensorInfo] = {
            "weight": TensorInfo((module.width, module.depth), "float8_e4m3fn"),
            kind: TensorInfo(grid, stored.dtype) if stored and stored.dtype in EXPONENT_TYPES else grid,
        }
        if self.static:
            kind = _stored_kind(module, _INPUT_SCALE_KINDS)
            shapes[kind] = module.either(kind, (), (1,))
        return shapes

    def open(self, module: Module) -> Opened:
        kind = _stored_kind(module, _SCALE_KINDS)
        if (stored := module.info(kind)) and stored.dtype in EXPONENT_TYPES:
            scales = read_exponents(module, kind).float()
        else:
            scales = module.scales(kind, positive=self.divides)
        scales = (1 / scales if self.divides else scales).view(self._grid(module))

        def read(rows: slice) -> Codes:
            blocks = torch.arange(rows.start, rows.stop) // (self.block[0] or module.width)
            return Codes(self.coding, read_e4m3(module, "weight", rows).view(torch.uint8), scales[blocks])

        if not self.static:
            return Opened(read)
        return Opened(
            read, Inputs(scale=module.scales(_stored_kind(module, _INPUT_SCALE_KINDS), positive=True).view(1))
        )

    def _grid(self, module: Module) -> tuple[int, int]:
        return -(-module.width // (self.block[0] or module.width)), self.coding.groups(module.depth)


class Fp8:
    """`quant_method: fp8`, as DeepSeek, Qwen, Mistral, AutoFP8, transformers and GPTQModel write it."""

    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
        settings.choice("expert_dtype", ["fp8"], "fp8")
        self._static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
        self._block = read_block(settings, "weight_block_size") if settings.get("weight_block_size") else TENSOR
        self._divides = settings.get("weight_scale_semantics") is not None  # only GPTQModel has this key
        settings.choice("weight_scale_semantics", ["inverse"], "inverse")
        self._skipped = (*settings.names("modules_to_not_convert"), *settings.names("ignored_layers"))
        self.name = "fp8" if self._block == TENSOR else f"fp8 in blocks of {self._block[0]}x{self._block[1]}"

    def storage(self, module: Module) -> Storage | None:
        if not (stores_fp8(module) or module.holds(_stored_kind(module, _SCALE_KINDS), self._skipped)):
            return None
        return fp8_storage(module, self._block, self._static, self._divides)


def fp8_storage(module: Module, block: Block, static: bool = False, divides: bool = False) -> Storage:
    """`block` is the config's. A module may have other scales than the rest, if their shape leaves no doubt."""
    block = _stored_block(module, block)
    short = torch.bfloat16 if block == MXFP8 else torch.float32  # which holds a power of two exactly
    coding = module.coding(8, block[1], short, levels="e4m3")
    return _Float8(with_fp8_inputs(coding, static and not module.source.is_table), block, divides)


def with_fp8_inputs(coding: Coding, static: bool) -> Coding:
    """A token gets one scale, also where the weights have blocks: e4m3's exponent already spans a factor of 2 ** 14."""
    rounding = Rounding(torch.float8_e4m3fn, "static" if static else "row")
    return coding if (coding.group or 0) % CHUNK else replace(coding, rounding=rounding)


def stores_fp8(module: Module) -> bool:
    return (stored := module.info("weight")) is not None and stored.dtype == "float8_e4m3fn"


def read_block(settings: Settings, key: str) -> tuple[int, int]:
    block = settings.get(key)
    if not isinstance(block, list) or len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        raise settings.error(key, "two positive whole numbers")
    return block[0], block[1]


def read_e4m3(module: Module, kind: str, *region: slice) -> Tensor:
    stored = module.read(kind, *region)
    if (stored.view(torch.uint8) & 127).max() == 127:
        raise module.refusal(kind, "holds NaN")
    return stored


def read_exponents(module: Module, kind: str, *region: slice) -> Tensor:
    stored = module.read(kind, *region).view(torch.uint8)
    if stored.max() == 255:
        raise module.refusal(kind, "holds the exponent 255, which stands for NaN")
    return stored.view(torch.float8_e8m0fnu)


def _stored_kind(module: Module, kinds: tuple[str, ...]) -> str:
    return next(filter(module.info, kinds), kinds[0])


def _stored_block(module: Module, declared: Block) -> Block:
    stored = module.info(_stored_kind(module, _SCALE_KINDS))
    if stored is None:
        return declared
    if stored.shape in ((), (1,)) or (stored.shape == (1, 1) and declared[1] is None):
        return TENSOR
    if stored.shape in ((module.width,), (module.width, 1)):
        return OUTPUT
    by_output = (
        stored.shape[0] == module.width
    )  # as those of a stack of experts come, whose blocks may span two modules
    return (1 if by_output else declared[0]), declared[1]
