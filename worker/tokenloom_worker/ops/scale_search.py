"""Quantizes floats to a block format with centred integer levels, trying several scales for each group.

This is the definition. The CPU kernel gives the same bits many times faster, so the order of each sum matters.
"""

from functools import reduce
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.codes import Codes, Coding, Rounding

SUPER_GROUP = 256
_GROUPS = {4: 32, 5: 32, 6: 16}  # by bits, as the CPU kernels need
_LARGEST_SCALE = 127


def searched_coding(bits: Literal[4, 5, 6], rounding: Rounding | None) -> Coding:
    return Coding(
        bits,
        "integer",
        _GROUPS[bits],
        torch.int8,
        rounding=rounding,
        super_dtype=torch.float16,
        super_group=SUPER_GROUP,
    )


def search_scales(weights: Tensor, coding: Coding, instruction_set: str | None = None) -> Codes:
    """`weights` is [outputs, inputs] in float32, and `coding` a `searched_coding`.

    Where a weight is not finite, neither is its super scale. Every instruction set gives the same result.
    """
    try:
        from tokenloom_worker.ops.cpu import _native
    except ImportError:  # installed without a compiler
        return search_in_torch(weights, coding)
    (outputs, depth), group = weights.shape, _GROUPS[coding.bits]
    padded = functional.pad(weights, (0, missing)) if (missing := -depth % group) else weights.contiguous()
    codes = torch.empty(padded.shape, dtype=torch.uint8)
    scales = torch.empty(outputs, coding.groups(depth), dtype=torch.int8)
    super_scales = torch.empty(outputs, -(-depth // SUPER_GROUP))
    settings = (coding.bits, group, _peak_levels(coding.bits))
    instruction_set = instruction_set or _native.instruction_sets()[0]
    _native.search_scales(instruction_set, padded, *settings, codes, scales, super_scales)
    return Codes(coding, codes[:, :depth], scales, super_scales=super_scales)


def search_in_torch(weights: Tensor, coding: Coding) -> Codes:
    (outputs, depth), middle, peak_levels = weights.shape, 2 ** (coding.bits - 1), _peak_levels(coding.bits)
    groups, group = functional.pad(weights, (0, -depth % SUPER_GROUP)), _GROUPS[coding.bits]
    groups = groups.view(outputs, -1, SUPER_GROUP // group, group)
    low, high = groups.amin(3, keepdim=True), groups.amax(3, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    super_scales = _up_to_half(peaks.abs().amax(2, keepdim=True) / (_LARGEST_SCALE * min(peak_levels)))
    per_unit = torch.where(super_scales > 0, 1 / super_scales, 0)
    groups, best, least = groups * per_unit, torch.zeros_like(peaks), torch.full_like(peaks, torch.inf)
    for level in peak_levels:
        size = (peaks.abs() * per_unit / level).round().clamp(1, _LARGEST_SCALE)
        scales = torch.where(peaks > 0, -size, size)  # which puts the peak on the longer side
        exact = groups * (1 / scales)
        misses = (exact - exact.clamp(-middle, middle - 1).round()).square()
        first, second, third, fourth = reduce(torch.add, misses.split(4, 3)).split(1, 3)
        errors = (first + third + (second + fourth)) * size.square()
        best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
    codes = ((groups * (1 / best)).clamp(-middle, middle - 1).round() + middle).byte().flatten(1)[:, :depth]
    scales = best.to(torch.int8).flatten(1)[:, : coding.groups(depth)]
    return Codes(coding, codes, scales, super_scales=super_scales.flatten(1))


def _peak_levels(bits: int) -> list[float]:
    """The levels that are tried for the largest magnitude in a group. The first wins a tie."""
    return [2 ** (bits - 1) + offset for offset in (0, -1, 0.25, -0.25, 0.5, -0.75)]


def _up_to_half(values: Tensor) -> Tensor:
    """The least float16 that is no smaller, if there is one."""
    spacing = torch.ldexp(torch.ones_like(values), (torch.frexp(values).exponent - 11).clamp(min=-24))
    return (values / spacing).ceil() * spacing
