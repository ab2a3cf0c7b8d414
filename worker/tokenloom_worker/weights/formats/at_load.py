"""Floats made into int8, FP8 or int4 as they are read."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional

from tokenloom.identity import spelled
from tokenloom_worker.ops.codes import LARGEST, SPAN, Codes, Coding, Rounding, round_up
from tokenloom_worker.ops.scale_search import SUPER_GROUP, search_scales, searched_coding
from tokenloom_worker.weights.checkpoint import Shapes
from tokenloom_worker.weights.formats.storage import Module, Opened, Storage, unsigned
from tokenloom_worker.weights.linear import LAYER_ROLES, LinearSource

_NARROW = 1024  # a model with a smaller hidden size loses too much at 4 bits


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


@spelled("ByGroup(coding={coding}, scattered={scattered})")
@dataclass(frozen=True)
class ByGroup(Storage):
    """Int8 in which each group's largest weight gets the largest level, so that an outlier coarsens only its group."""

    def shapes(self, module: Module) -> Shapes:
        return module.float_shapes()

    def open(self, module: Module) -> Opened:
        size, depth = self.coding.group or module.depth, module.depth

        def read(rows: slice) -> Codes:
            groups = torch.unflatten(functional.pad(module.floats(rows), (0, -depth % size)), 1, (-1, size))
            scales = groups.abs().amax(2) / LARGEST[torch.int8]
            levels = groups.div_(scales.clamp(min=1e-30)[..., None]).round_().flatten(1)
            return Codes(self.coding, unsigned(levels)[:, :depth], scales)

        return Opened(read)


@spelled("Searched(coding={coding}, scattered={scattered})")
@dataclass(frozen=True)
class Searched(Storage):
    """Ranks read whole super groups, and so agree on the scales."""

    def shapes(self, module: Module) -> Shapes:
        return module.float_shapes()

    def open(self, module: Module) -> Opened:
        inputs = module.source.inputs
        own = range(inputs.start - inputs.start % SUPER_GROUP, min(round_up(inputs.stop, SUPER_GROUP), module.depth))
        return Opened(lambda rows: search_scales(module.floats(rows, own), self.coding), first=own.start)


@spelled("SearchedByGroup(coding={coding}, scattered={scattered})")
@dataclass(frozen=True)
class SearchedByGroup(Storage):
    """With no super groups, for a module whose ranks see only their own inputs, and must still agree on the scales."""

    def shapes(self, module: Module) -> Shapes:
        return module.float_shapes()

    def open(self, module: Module) -> Opened:
        def read(rows: slice) -> Codes:
            weights = functional.pad(module.floats(rows), (0, -module.depth % SPAN))
            alone = search_scales(weights.view(-1, SPAN), searched_coding(4, None))
            scales, _ = alone.factors()
            return Codes(self.coding, alone.codes.view(weights.shape)[:, : module.depth], scales.view(len(weights), -1))

        return Opened(read)


def int4(source: LinearSource, rounding: Rounding | None) -> Storage:
    if source.place is None and source.role in LAYER_ROLES:  # of a transformers module
        return SearchedByGroup(Coding(4, group=SPAN, scale_dtype=torch.float16, rounding=rounding))
    return Searched(searched_coding(_bits_for(source), rounding))


def _bits_for(source: LinearSource) -> Literal[4, 5, 6]:
    """More for the matrices whose errors cost most, within the bytes of llama.cpp's Q4_K_M."""
    if (place := source.place) is None:
        return 4
    narrow, edge = place.hidden_size < _NARROW, max(1, place.layers // 12)
    first, last = place.layer < edge, place.layer >= place.layers - edge
    if source.role == "block_output" and not place.in_mixer:
        return 6 if narrow or first or last else 5
    early_mixer_input = place.in_mixer and source.role == "block_input" and place.layer < place.layers // 4
    return 5 if narrow or last or early_mixer_input else 4
