"""Arranges a rank's inputs so that each group's lie together and every group but the last is full, as kernels need."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_worker.ops.codes import SPAN, Coding, Packing, round_up
from tokenloom_worker.weights.formats.storage import Module, Storage

_SMALLER_GROUPS = (64, 32, 16)


@dataclass(frozen=True)
class Extent:
    """A matrix's form once loaded. It follows from the config alone."""

    coding: Coding
    depth: int  # with padding


@dataclass(frozen=True)
class Columns:
    order: Tensor  # [depth with padding] of the rank's inputs
    live: Tensor  # [depth with padding] false for padding
    groups: Tensor  # [groups as loaded] of the stored ones
    super_groups: Tensor  # likewise

    @property
    def moved(self) -> bool:
        return not (self.live.all() and torch.equal(self.order, torch.arange(len(self.order))))


def extent_of(storage: Storage, module: Module) -> Extent:
    coding, inputs = storage.coding, module.source.inputs
    if not coding.group or len(inputs) == module.depth:
        return Extent(coding, len(inputs))
    if not storage.scattered:
        return Extent(coding, len(inputs) + inputs.start % (coding.super_group or coding.group))
    # A rank then has some inputs of every group. Each lot is padded to whole groups, so smaller ones waste less.
    groups, whole = coding.groups(module.depth), coding.group
    sizes = [size for size in _SMALLER_GROUPS if whole % size == 0 and not (coding.rounding and size % SPAN)]
    choices = [
        Extent(replace(coding, group=size), min(groups * whole, round_up(len(inputs) + groups * (size - 1), size)))
        for size in (whole, *sizes)
    ]
    return min(choices, key=lambda each: Packing().nbytes(1, each.depth, False, each.coding))


def arrange(storage: Storage, module: Module, stored_groups: Tensor | None) -> Columns:
    extent, inputs = extent_of(storage, module), module.source.inputs
    if storage.coding.blocked:
        return _whole_blocks(extent, inputs)
    if stored_groups is None:
        stored_groups = torch.arange(module.depth) // (storage.coding.group or module.depth)
    groups, order = stored_groups[inputs.start : inputs.stop].long().sort(stable=True)
    size, (present, counts) = extent.coding.group or extent.depth, groups.unique_consecutive(return_counts=True)
    padding = -counts % size
    places = torch.arange(len(order)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
    if places[-1] >= extent.depth:
        hint = "" if storage.scattered else "; if they are reordered, the config must have desc_act"
        raise module.refusal("g_idx", f"does not make groups of {storage.coding.group} inputs{hint}")
    padded, live = torch.zeros(extent.depth, dtype=torch.int64), torch.zeros(extent.depth, dtype=torch.bool)
    loaded = present[:1].repeat(extent.coding.groups(extent.depth))
    padded[places], live[places], loaded[places // size] = order, True, groups
    return Columns(padded, live, loaded, loaded[:0])


def _whole_blocks(extent: Extent, inputs: range) -> Columns:
    """The padding comes first, so that every input keeps its place in its group and its super group."""
    coding, stored = extent.coding, torch.arange(inputs.stop - extent.depth, inputs.stop)
    groups, super_groups = (
        stored[::size] // size if size else torch.zeros(1, dtype=torch.int64)
        for size in (coding.group, coding.super_group)
    )
    return Columns((stored - inputs.start).clamp(min=0), stored >= inputs.start, groups, super_groups)
