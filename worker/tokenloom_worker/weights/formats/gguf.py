"""The quantized matrices of a GGUF file. Each has a type of its own, which loading writes into the config."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import SPAN, Codes
from tokenloom_worker.weights.checkpoint import Shapes
from tokenloom_worker.weights.formats.ggml_blocks import CODINGS, decode
from tokenloom_worker.weights.formats.storage import Module, Opened, Settings, Storage


def keeps_blocks(type: str, part: int | None) -> bool:
    """Whether the kernels take a matrix of this type, if its inputs must be reordered in parts of that size."""
    return type in CODINGS and (part is None or part % SPAN == 0)


@spelled("GgufBlocks(coding={coding}, type={type}, input_order={input_order})", omitted=["scattered"])
@dataclass(frozen=True)
class GgufBlocks(Storage):
    type: str
    input_order: tuple[int, ...] = ()  # the inputs lie in so many equal parts, and this is where each is stored
    rounds_inputs: ClassVar[bool] = True

    def shapes(self, module: Module) -> Shapes:
        stored = module.info("weight")  # which was checked when its name was found
        return {"weight": stored} if stored else {}

    def open(self, module: Module) -> Opened:
        def read(rows: slice) -> Codes:
            codes = decode(self.type, module.read("weight", rows))
            return self._reordered(codes) if self.input_order else codes

        return Opened(read)

    def _reordered(self, stored: Codes) -> Codes:
        """A part may be half of a super group. The coding then has smaller ones, which repeat its super scales."""
        depth = stored.codes.shape[1]

        def arrange(values: Tensor, count: int) -> Tensor:
            values = values.repeat_interleave(count // values.shape[1], 1).contiguous()
            parts = values.view(torch.uint8).view(len(values), len(self.input_order), -1)
            return parts[:, list(self.input_order)].flatten(1).view(values.dtype)

        sides = {name: arrange(stored.sides[name], side.count(depth)) for name, side in self.coding.sides.items()}
        return Codes(self.coding, arrange(stored.codes, depth), **sides)


class Gguf:
    def __init__(self, settings: Settings) -> None:
        self.name = str(settings.get("name", "gguf"))
        self._types, self._orders = settings.section("types"), settings.section("input_orders")

    def storage(self, module: Module) -> Storage | None:
        if self._types.get(module.name) is None:
            return None
        type, order = str(self._types.get(module.name)), tuple(self._orders.get(module.name, ()))
        coding = CODINGS[type]
        if order and coding.super_group:
            coding = replace(coding, super_group=math.gcd(coding.super_group, module.depth // len(order)))
        return GgufBlocks(coding, type, order)
