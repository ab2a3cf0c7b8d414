"""bitsandbytes' NF4, FP4 and LLM.int8, from its checkpoints or from floats.

At 4 bits its blocks run over the flattened matrix. Where they cross rows, a group is what divides both.
"""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import CODEBOOKS, Codes, Coding, round_up
from tokenloom_worker.weights.checkpoint import Shapes, TensorInfo
from tokenloom_worker.weights.formats.storage import (
    CACHED_FLOATS,
    Module,
    Opened,
    Settings,
    Storage,
    outlier_rounding,
    unsigned,
)

THRESHOLD = 6.0
_BLOCK = 64
_NESTED_BLOCK = 256
_BLOCKS = (_BLOCK, 32, 128, 256, 512, 1024, 2048, 4096)
_STATE = "weight.quant_state.bitsandbytes__{}"


@spelled("FourBitsAtLoad(coding={coding}, scattered={scattered}, double={double})")
@dataclass(frozen=True)
class FourBitsAtLoad(Storage):
    double: bool

    def shapes(self, module: Module) -> Shapes:
        return module.float_shapes()

    def open(self, module: Module) -> Opened:
        """It reads the whole module for the scales, which depend on their mean, so that every rank gets the same."""
        depth = _padded_depth(module)
        pieces = (self._floats(module, rows, depth) for rows in module.pieces(slice(0, module.width)))
        tops = scales = torch.cat([_in_blocks(piece, _BLOCK).abs_().amax(1) for piece in pieces])
        if self.double:
            mean, levels = tops.double().mean().float(), _nested_levels()  # the same with any number of threads
            centered = _in_blocks(tops - mean, _NESTED_BLOCK)
            nested = centered.abs().amax(1, keepdim=True)
            nearest = _nearest(centered * (1 / nested.clamp(min=1e-38)), levels)
            scales = (levels[nearest.int()] * nested).flatten()[: len(tops)] + mean
        book = torch.tensor(CODEBOOKS[self.coding.levels])

        def read(rows: slice) -> Codes:
            blocks = _blocks_of(rows, depth, self.coding, _BLOCK)
            groups = torch.unflatten(self._floats(module, rows, depth), 1, (blocks.shape[1], -1))
            codes = _nearest(groups.mul_(1 / tops[blocks, None].clamp(min=1e-38)), book)
            return Codes(self.coding, codes.flatten(1)[:, : module.depth], scales[blocks])

        return Opened(read)

    def _floats(self, module: Module, rows: slice, depth: int) -> Tensor:
        floats = module.floats(rows)
        return floats if depth == module.depth else functional.pad(floats, (0, depth - module.depth))


@spelled("_FourBits(coding={coding}, scattered={scattered}, block={block})")
@dataclass(frozen=True)
class _FourBits(Storage):
    block: int

    def shapes(self, module: Module) -> Shapes:
        count, state = module.width * module.depth, _STATE.format(self.coding.levels)
        blocks, stored, described = -(-count // self.block), module.info("weight"), module.info(state)
        dtype = getattr(torch, stored.dtype) if stored and stored.is_float else torch.uint8  # the same bytes in any
        shapes: Shapes = {
            "weight": TensorInfo((-(-count // 2 // dtype.itemsize), 1), str(dtype).removeprefix("torch.")),
            "weight.absmax": (blocks,),
            "weight.quant_map": (16,),
            state: TensorInfo(described.shape if described else (), "uint8"),
        }
        nested: Shapes = {
            "weight.absmax": TensorInfo((blocks,), "uint8"),
            "weight.nested_absmax": (-(-blocks // _NESTED_BLOCK),),
            "weight.nested_quant_map": (256,),
        }
        return {**shapes, **nested} if self._nested(module) else shapes

    def open(self, module: Module) -> Opened:
        state, book = self._state(module), torch.tensor(CODEBOOKS[self.coding.levels])
        if not torch.allclose(module.read("weight.quant_map").float(), book, atol=4e-3):
            raise module.refusal("weight.quant_map", f"is not the table of {self.coding.levels}")
        if self._nested(module):
            levels = module.scales("weight.nested_quant_map")[module.read("weight.absmax").int()]
            nested = module.scales("weight.nested_absmax").repeat_interleave(_NESTED_BLOCK)[: len(levels)]
            scales = levels * nested + state["nested_offset"]
        else:
            scales = module.scales("weight.absmax")
        stored = module.info("weight")
        each = 2 * getattr(torch, stored.dtype).itemsize if stored else 2  # codes in an element

        def read(rows: slice) -> Codes:
            start, stop = rows.start * module.depth, rows.stop * module.depth
            pairs = module.read("weight", slice(start // each, -(-stop // each))).view(torch.uint8)
            codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten()[start % each :][: stop - start]
            blocks = _blocks_of(rows, module.depth, self.coding, self.block)
            return Codes(self.coding, codes.view(-1, module.depth), scales[blocks])

        return Opened(read)

    def _nested(self, module: Module) -> bool:
        return (stored := module.info("weight.absmax")) is not None and not stored.is_float

    def _state(self, module: Module) -> dict[str, Any]:
        kind = _STATE.format(self.coding.levels)
        try:
            state = dict(json.loads(module.read(kind).numpy().tobytes()))
        except (ValueError, TypeError):
            raise module.refusal(kind, "is not a JSON object") from None
        wanted: dict[str, object] = {"shape": [module.width, module.depth], "blocksize": self.block}
        if self._nested(module):
            wanted["nested_blocksize"] = _NESTED_BLOCK
            if not isinstance(offset := state.get("nested_offset"), int | float) or not math.isfinite(offset):
                raise module.refusal(kind, f"gives nested_offset as {offset}, which cannot be a scale")
        for key, value in wanted.items():
            if state.get(key) != value:
                raise module.refusal(kind, f"gives {key} as {state.get(key)}, not {value}")
        return state


@spelled("_EightBits(coding={coding}, scattered={scattered})")
@dataclass(frozen=True)
class _EightBits(Storage):
    def shapes(self, module: Module) -> Shapes:
        return {"weight": TensorInfo((module.width, module.depth), "int8"), "SCB": (module.width,)}

    def open(self, module: Module) -> Opened:
        if module.info("weight_format") and module.read("weight_format").any():
            raise module.refusal("weight_format", "names a GPU's tiling; save it again with a current bitsandbytes")
        scales = module.scales("SCB")[:, None] / 127
        return Opened(lambda rows: Codes(self.coding, unsigned(module.read("weight", rows)), scales[rows]))


class Bitsandbytes:
    def __init__(self, settings: Settings) -> None:
        four, eight = (settings.flag(f"load_in_{n}bit", settings.flag(f"_load_in_{n}bit")) for n in (4, 8))
        if four == eight:
            raise settings.error("load_in_4bit", "true if load_in_8bit is not, and only then")
        self._levels = settings.choice("bnb_4bit_quant_type", list(CODEBOOKS), "fp4") if four else None
        self._skipped = settings.names("llm_int8_skip_modules")
        self._threshold = settings.get("llm_int8_threshold", THRESHOLD)
        if not isinstance(self._threshold, int | float) or not 0 <= self._threshold < math.inf:
            raise settings.error("llm_int8_threshold", "a number from 0 up")
        # A list of modules to skip replaces the default one, which holds the head.
        self._head = settings.get("llm_int8_skip_modules") is not None
        self.name = self._levels or "bnb-int8"

    def storage(self, module: Module) -> Storage | None:
        stored = module.info("weight")
        integers = stored is not None and not stored.is_float
        if not module.holds("weight.absmax" if self._levels else "SCB", self._skipped, self._head) and not integers:
            return None
        if not self._levels:
            return _EightBits(module.coding(8, rounding=outlier_rounding(self._threshold)))
        scales, count = module.info("weight.absmax"), module.width * module.depth
        block = next((size for size in _BLOCKS if scales and scales.shape == (-(-count // size),)), _BLOCK)
        return _FourBits(module.coding(4, math.gcd(module.depth, block), levels=self._levels), block)


def four_bits_at_load(module: Module, levels: str, double: bool) -> Storage:
    return FourBitsAtLoad(module.coding(4, math.gcd(_padded_depth(module), _BLOCK), levels=levels), double)


def _padded_depth(module: Module) -> int:
    """Rows that no group of the kernels divides are padded to whole blocks."""
    return round_up(module.depth, _BLOCK) if module.depth % 4 else module.depth


def _in_blocks(values: Tensor, size: int) -> Tensor:
    return (functional.pad(values.flatten(), (0, rest)) if (rest := -values.numel() % size) else values).view(-1, size)


def _blocks_of(rows: slice, depth: int, coding: Coding, block: int) -> Tensor:  # [rows, groups]
    return (
        torch.arange(rows.start, rows.stop)[:, None] * depth + torch.arange(0, depth, coding.group or depth)
    ) // block


def _nearest(values: Tensor, levels: Tensor) -> Tensor:
    ranked, codes = levels.sort(stable=True)
    bounds = (ranked[1:] + ranked[:-1]) / 2
    if len(levels) > 16:
        return codes.byte()[torch.bucketize(values, bounds)]
    # Comparisons vectorize, and a search does not. Each bound that a value passes moves it on to the next code.
    found = []
    for piece in values.flatten().split(CACHED_FLOATS * torch.get_num_threads()):
        code, passed = torch.full_like(piece, int(codes[0])), torch.empty_like(piece)
        for bound, change in zip(bounds, codes.diff().tolist(), strict=True):
            code.add_(torch.gt(piece, bound, out=passed), alpha=change)
        found.append(code.to(torch.int8))
    return torch.cat(found).view(torch.uint8).view(values.shape)


def _nested_levels() -> Tensor:
    decades = [10.0 ** (power - 6) * (0.1 + 0.9 * (torch.arange(2**power) + 0.5) / 2**power) for power in range(7)]
    return torch.cat([*decades, *(-each for each in decades), torch.tensor([0.0, 1.0])]).sort().values
