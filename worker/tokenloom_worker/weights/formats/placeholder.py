"""Random codes and placeholder scales in any coding, for `--load-format dummy`."""

import zlib
from dataclasses import dataclass

import torch

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import LARGEST, Codes, sides_near
from tokenloom_worker.weights.checkpoint import Shapes
from tokenloom_worker.weights.formats.storage import Inputs, Module, Opened, Storage

_LARGEST_WEIGHT = 0.04
_LARGEST_INPUT = 4.0
_ROW_STEP = 17


@spelled("Placeholder(coding={coding}, scattered={scattered})")
@dataclass(frozen=True)
class Placeholder(Storage):
    """Rows are overlapping windows on one seeded pool: billions cost no time, and every rank sees the same model."""

    def shapes(self, module: Module) -> Shapes:
        return {}

    def open(self, module: Module) -> Opened:
        coding, groups, half = self.coding, self.coding.groups(module.depth), 2 ** (self.coding.bits - 1)
        generator = torch.Generator().manual_seed(zlib.crc32(module.name.encode()))
        size = (module.width * _ROW_STEP + module.depth,)
        if coding.levels == "e4m3":
            top = LARGEST[torch.float8_e4m3fn]
            pool = ((torch.rand(size, generator=generator) * 2 - 1) * top).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            top = half if coding.levels == "integer" else max(coding.codebook)
            pool = torch.randint(1, 2 * half, size, generator=generator, dtype=torch.uint8)
        codes = pool.as_strided((module.width, module.depth), (_ROW_STEP, 1))

        def read(rows: slice) -> Codes:
            scales = torch.full((rows.stop - rows.start, groups), _LARGEST_WEIGHT / top)
            return Codes(coding, codes[rows], **sides_near(coding, scales))

        static = coding.rounding if self.static else None
        input_scale = torch.tensor([_LARGEST_INPUT / LARGEST[static.dtype]]) if static else None
        # By depth alone, as modules with the same input share their order.
        shuffled = torch.randperm(module.depth, generator=generator.manual_seed(0)) // (coding.group or module.depth)
        return Opened(read, Inputs(shuffled if self.scattered else None, scale=input_scale))
