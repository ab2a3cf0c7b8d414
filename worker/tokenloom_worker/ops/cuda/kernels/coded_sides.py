"""Reads what lies beside a quantized weight's codes: zeros, scales and mins, and the super scales of block formats."""

import torch
import triton
import triton.language as tl

from tokenloom_worker.ops.cuda.kernels.coded_layout import CHUNK
from tokenloom_worker.ops.cuda.kernels.eight_bits import widen

# Kernels see every one-byte scale as int8, and these tell the types apart. Any other is the number that it seems.
SCALE_KINDS = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0", torch.uint8: "nibbles"}


@triton.jit
def beside(
    table: tl.tensor,
    chunk: tl.tensor,
    output: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    SHARED: tl.constexpr,
) -> tl.tensor:
    """A side's values for one chunk, [outputs, CHUNK / SHARED]."""
    first = tl.arange(0, CHUNK // SHARED)[None, :] * SHARED + chunk * CHUNK
    group = first * 0 if GROUP is None else tl.minimum(first // GROUP, groups - 1)
    return tl.load(table + group * outputs + output[:, None], (output < outputs)[:, None], 0)


@triton.jit
def spread(each: tl.tensor) -> tl.tensor:
    """From `beside` to [outputs, CHUNK]."""
    runs = tl.broadcast_to(each[:, :, None], (each.shape[0], each.shape[1], CHUNK // each.shape[1]))
    return tl.reshape(runs, (each.shape[0], CHUNK))


@triton.jit
def scale_of(stored: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """In float32, as is `min_of`."""
    if KIND == "e4m3":
        scale = widen(stored, True)
    elif KIND == "e8m0":  # the least, 2 ** -127, is subnormal
        scale = tl.maximum((stored.to(tl.int32) & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif KIND == "nibbles":
        scale = (stored & 15).to(tl.float32)
    else:
        scale = stored.to(tl.float32)
    return scale


@triton.jit
def min_of(stored: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Nibbles have it in the scale's byte."""
    return scale_of(stored >> 4 if KIND == "nibbles" else stored, KIND)
