"""Floats made into int8, FP8 or int4 as they are read."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import LARGEST, Codes, Coding, Rounding, round_up
from tokenloom_worker.weights.checkpoint import Shapes
from tokenloom_worker.weights.formats.storage import CACHED_FLOATS, Module, Opened, Storage, unsigned

_GROUP = 32
_EXTREME_LEVELS = (8.0, 7.0, 7.5, 8.5)  # tried for a group's largest weight; the first wins a tie


@spelled("ByOutput(coding={coding}, scattered={scattered})")
@dataclass(frozen=True)
class ByOutput(Storage):
    """An output's largest weight gets the largest level. Ranks read whole rows, and so agree on that."""

    def shapes(self, module: Module) -> Shapes:
        return module.float_shapes()

    def open(self, module: Module) -> Opened:
        floating = self.coding.levels == "e4m3"
        largest = LARGEST[torch.float8_e4m3fn if floating else torch.int8]

        def read(rows: slice) -> Codes:
            weights = module.floats(rows)
            tops = torch.maximum(weights.amax(1, keepdim=True), -weights.amin(1, keepdim=True))
            weights.mul_(largest / tops.clamp(min=1e-30))
            codes = weights.to(torch.float8_e4m3fn).view(torch.uint8) if floating else unsigned(weights.round_())
            return Codes(self.coding, codes, tops / largest)

        return Opened(read)


@spelled("Searched(coding={coding}, scattered={scattered})")
@dataclass(frozen=True)
class Searched(Storage):
    """Levels -8 to 7. A scale's sign puts the group's largest weight on the longer side."""

    def shapes(self, module: Module) -> Shapes:
        return module.float_shapes()

    def open(self, module: Module) -> Opened:
        inputs = module.source.inputs
        own = range(inputs.start - inputs.start % _GROUP, min(round_up(inputs.stop, _GROUP), module.depth))

        def read(rows: slice) -> Codes:
            weights, padding = module.floats(rows, own), -len(own) % _GROUP
            groups = (functional.pad(weights, (0, padding)) if padding else weights).view(-1, _GROUP)
            found = map(_search, groups.split(CACHED_FLOATS // _GROUP * torch.get_num_threads()))
            codes, scales = (torch.cat(each).view(len(weights), -1) for each in zip(*found, strict=True))
            return Codes(self.coding, codes[:, : len(own)], scales)

        return Opened(read, first=own.start)


def int4(rounding: Rounding | None) -> Storage:
    return Searched(Coding(4, group=_GROUP, scale_dtype=torch.float16, rounding=rounding))


def _search(groups: Tensor) -> tuple[Tensor, Tensor]:
    """For levels q the best scale is x.q / q.q, and it leaves an error of x.x less that times x.q."""
    weights = groups.t().contiguous()  # sums then run across vector lanes, not along them
    low, high = weights.amin(0), weights.amax(0)
    extreme = torch.where(high > -low, high, low)
    inverse = torch.where(extreme.abs() > 1e-30, -1 / extreme, 0)
    levels, products, gains, scales = torch.empty_like(weights), torch.empty_like(weights), -high.abs() - 1, extreme
    for level in _EXTREME_LEVELS:
        torch.mul(weights, inverse * level, out=levels).round_().clamp_(-8, 7)
        overlap = torch.mul(levels, weights, out=products).sum(0)
        scale = overlap / levels.square_().sum(0).clamp_(min=1)
        scales, gains = torch.where(scale * overlap > gains, scale, scales), torch.maximum(scale * overlap, gains)
    scales = scales.half().float()
    weights.mul_(torch.where(scales == 0, 0, 1 / scales)).round_().clamp_(-8, 7).add_(8)
    return weights.to(torch.int8).view(torch.uint8).t(), scales
