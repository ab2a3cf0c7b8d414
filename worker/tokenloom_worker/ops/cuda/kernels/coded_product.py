"""The inner loop of every quantized matmul, dense or by expert: it decodes a chunk of weights, and multiplies.

A block format's weight is worked out in float32 and rounded once, unless 16 bits hold it exactly. A super scale of a
whole output multiplies the sum. So does a block's scale on the 8-bit tensor cores, after each chunk.
"""

import math

import torch
import triton
import triton.language as tl

from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.cuda.kernels.coded_layout import CHUNK, chunk_number, load_plane
from tokenloom_worker.ops.cuda.kernels.coded_sides import SCALE_KINDS, beside, min_of, scale_of, spread
from tokenloom_worker.ops.cuda.kernels.levels import byte_levels, nibble_levels, nibble_offset, reader

DECODING_CONSTANTS = 9
_EXPONENTS_IN_BFLOAT16 = (torch.float8_e8m0fnu, torch.bfloat16)


def decoding(coding: Coding, dtype: torch.dtype) -> tuple[object, ...]:
    """The constants of `coded_product`."""
    # With one scale for a whole chunk, Triton would send the decoded weight through shared memory.
    shared = math.gcd(coding.group or 0, CHUNK.value // 2)
    levels = (coding.levels == "e4m3", reader(coding.bits, coding.levels, dtype), _zero(coding, dtype))
    scales = (_has_wide_scales(coding, dtype), SCALE_KINDS.get(coding.scale_dtype), coding.super_group)
    return (coding.bits, *levels, coding.group, shared, *scales)


def _zero(coding: Coding, dtype: torch.dtype) -> float:
    if coding.levels != "integer":
        return 0.0
    middle = 0 if coding.zeros or coding.mins else 1 << coding.bits - 1
    return (-128.0 if coding.bits == 8 else nibble_offset(dtype)) + middle


def _has_wide_scales(coding: Coding, dtype: torch.dtype) -> bool:
    if not coding.blocked:
        return coding.bits == 8 and dtype == torch.float16 != coding.scale_dtype  # or they could underflow
    exact = coding.scale_dtype == torch.float8_e4m3fn or (coding.scale_dtype, dtype) == _EXPONENTS_IN_BFLOAT16
    return not (exact and coding.levels == "e2m1" and coding.super_group is None)


@triton.jit
def _levels(
    rows: tl.tensor,  # [outputs, 1] pointers to a chunk
    real: tl.tensor,
    dtype: tl.constexpr,
    BITS: tl.constexpr,
    E4M3: tl.constexpr,
    READER: tl.constexpr,
    ZERO: tl.constexpr,
) -> tl.tensor:
    """[outputs, CHUNK], less ZERO."""
    LOW: tl.constexpr = 2 if BITS < 4 else 4
    if BITS == 8:
        levels = byte_levels(tl.load(rows + tl.arange(0, CHUNK // 2)[None, :], real, 0), dtype, READER, E4M3)
    else:
        words = load_plane(rows, real, LOW)
        if BITS > LOW:
            high = load_plane(rows + CHUNK * LOW // 16, real, BITS - LOW)
        if BITS == 3:
            words |= high << 2
        levels = nibble_levels(words, dtype, READER)
    if ZERO != 0:
        levels -= ZERO
    if BITS == 5 or BITS == 6:
        OFFSET: tl.constexpr = 0 if dtype == tl.float32 else 1 << dtype.fp_mantissa_width
        levels += (nibble_levels(high, dtype, READER) - OFFSET) * 16
    return levels


@triton.jit
def coded_product(
    extent: tl.tuple,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,  # this side and the next three may be None
    mins: tl.tensor,
    super_scales: tl.tensor,
    super_mins: tl.tensor,
    BITS: tl.constexpr,
    E4M3: tl.constexpr,
    READER: tl.constexpr,
    ZERO: tl.constexpr,  # what a level that is read has too much, besides its `zeros`
    GROUP: tl.constexpr,  # or None
    SHARED: tl.constexpr,  # so many inputs, from any multiple of it on, are in one group
    WIDE_SCALES: tl.constexpr,  # whether they multiply in float32
    SCALES: tl.constexpr,  # one of `SCALE_KINDS`, or None
    SUPER: tl.constexpr,  # the super group, or None
) -> tl.tensor:
    """[outputs, rows] in float32, over the chunks from `begin` to `end`. Without groups, it lacks the scales."""
    x, own, output, outputs, depth, groups, begin, end = extent  # x is [1, rows] pointers, and `own` their mask
    real = (output < outputs)[:, None]
    dtype: tl.constexpr = x.dtype.element_ty
    LENGTH: tl.constexpr = CHUNK if dtype == tl.int8 else CHUNK * BITS // 16
    RUN: tl.constexpr = CHUNK if dtype == tl.int8 else SHARED
    SUPER_RUN: tl.constexpr = CHUNK if SUPER is None else CHUNK if SUPER % CHUNK.value == 0 else SHARED
    SUPER_LAST: tl.constexpr = super_scales is not None and super_mins is None and SUPER is None
    weights = codes.to(tl.pointer_type(tl.int8)) if dtype == tl.int8 else codes
    super_groups = 1 if SUPER is None else tl.cdiv(groups * GROUP, SUPER)

    # Triton prefetches no load as small as a chunk's scales, so the loop asks for them a chunk ahead.
    if GROUP is not None:
        next_scale = beside(scales, begin, output, outputs, groups, GROUP, RUN)
    if zeros is not None:
        next_zero = beside(zeros, begin, output, outputs, groups, GROUP, RUN)
    if mins is not None:
        next_min = beside(mins, begin, output, outputs, groups, GROUP, RUN)
    if super_scales is not None:
        next_super_scale = beside(super_scales, begin, output, outputs, super_groups, SUPER, SUPER_RUN)
    if super_mins is not None:
        next_super_min = beside(super_mins, begin, output, outputs, super_groups, SUPER, SUPER_RUN)
    summed: tl.constexpr = tl.int32 if dtype == tl.int8 and not E4M3 else tl.float32
    total = tl.zeros((output.shape[0], x.shape[1]), summed)
    for chunk in range(begin, end):
        column = (tl.arange(0, CHUNK) + chunk * CHUNK)[:, None]
        inputs = tl.load(x + column, own if dtype == tl.int8 else own & (column < depth), 0)
        rows = weights + (chunk_number(output, chunk, outputs, depth, BITS) * LENGTH)[:, None]
        if GROUP is not None:
            stored, next_scale = next_scale, beside(scales, chunk + 1, output, outputs, groups, GROUP, RUN)
            scale = scale_of(stored, SCALES)
        if dtype == tl.int8:
            weight = tl.load(rows + tl.arange(0, CHUNK)[None, :], real, 0)
            if E4M3:
                weight, inputs = weight.to(tl.float8e4nv, bitcast=True), inputs.to(tl.float8e4nv, bitcast=True)
        else:
            weight = _levels(rows, real, dtype, BITS, E4M3, READER, ZERO if zeros is None else 0)
            if zeros is not None:
                zero, next_zero = next_zero, beside(zeros, chunk + 1, output, outputs, groups, GROUP, RUN)
                weight -= spread((zero.to(tl.float32) + ZERO).to(dtype))
            if super_scales is not None and not SUPER_LAST:
                scale *= next_super_scale.to(tl.float32)
                next_super_scale = beside(super_scales, chunk + 1, output, outputs, super_groups, SUPER, SUPER_RUN)
            if mins is not None:
                stored, next_min = next_min, beside(mins, chunk + 1, output, outputs, groups, GROUP, RUN)
            if mins is not None or SCALES == "nibbles":
                least = min_of(stored, SCALES)
                if super_mins is not None:
                    least *= next_super_min.to(tl.float32)
                    next_super_min = beside(super_mins, chunk + 1, output, outputs, super_groups, SUPER, SUPER_RUN)
                weight = tl.fma(weight.to(tl.float32), spread(scale.to(tl.float32)), -spread(least))
            elif GROUP is not None:
                weight = weight * spread(scale.to(tl.float32 if WIDE_SCALES else dtype))
            weight = weight.to(dtype)
        if dtype == tl.int8 and GROUP is not None:
            total = tl.fma(tl.dot(weight, inputs), scale.to(tl.float32), total)
        else:  # Hopper sums e4m3 in 14 bits, so each chunk's sum is added apart
            total = tl.dot(weight, inputs, total, "ieee", max_num_imprecise_acc=CHUNK if E4M3 else 0, out_dtype=summed)
    if SUPER_LAST:
        total *= next_super_scale.to(tl.float32)
    return total.to(tl.float32)
