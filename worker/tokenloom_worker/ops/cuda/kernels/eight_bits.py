"""Rounds to int8 and e4m3 as `Rounding` defines it, and reads both back.

Kernels see either type as int8, since Triton has no e4m3 before sm_89. Adding a large power of two rounds to even, and
leaves the code in the sum's last bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.codes import LARGEST

_LARGEST_INT8 = tl.constexpr(LARGEST[torch.int8])
_LARGEST_E4M3 = tl.constexpr(LARGEST[torch.float8_e4m3fn])


def as_stored(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int8) if tensor.dtype.itemsize == 1 else tensor


@triton.jit
def largest(E4M3: tl.constexpr) -> tl.tensor:
    return tl.full((), _LARGEST_E4M3 if E4M3 else _LARGEST_INT8, tl.float32)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """NaN counts as infinite, since a maximum would skip it."""
    return tl.where(x == x, tl.abs(x), float("inf"))


@triton.jit
def step_for(peak: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    """NaN for an infinite magnitude, which spoils whatever is computed from it."""
    return tl.div_rn(peak, largest(E4M3)) + peak * 0


@triton.jit
def narrow(x: tl.tensor, step: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    """Of float32 values."""
    scaled = x * tl.where(step > 1e-37, tl.div_rn(1.0, step), 0.0)
    size = tl.minimum(magnitude(scaled), largest(E4M3))
    if E4M3:
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        code = tl.where(size < 2.0**-6, (size + 2.0**14).to(tl.int32, bitcast=True), normal)
        code |= scaled.to(tl.int32, bitcast=True) >> 24 & 0x80
    else:
        code = (size + 2.0**23).to(tl.int32, bitcast=True)
        code = tl.where(scaled < 0, -code, code)
    return code.to(tl.int8)


@triton.jit
def widen(code: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    """To float32, where speed does not matter; levels.py has the fast way."""
    level = (code.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256 if E4M3 else code
    return level.to(tl.float32)
