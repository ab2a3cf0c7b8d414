"""A matmul that gives a row the same bits in any batch, which cuBLAS does not.

cuBLAS picks tiles and splits sums by the number of rows. Here every batch runs one compiled kernel with one tile,
and an output is one float32 sum over its inputs, first to last. The weight is [outputs, inputs], contiguous.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 64  # rows and outputs


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    out: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Programs that run together take the same outputs of different rows, and so find their weights in L2.
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    output = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    inputs = tl.arange(0, STEP)
    left, right = x + row * stride + inputs[None, :], weight + output * depth + inputs[:, None]
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, depth, STEP):
        inside = first + inputs < depth
        a = tl.load(left + first, (row < rows) & inside[None, :], 0.0)
        b = tl.load(right + first, (output < width) & inside[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output, output < width, 0.0).to(tl.float32)
    tl.store(out + row * width + output, total, (row < rows) & (output < width))


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, (width, depth) = len(x), weight.shape
    out = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    _matmul[triton.cdiv(rows, _TILE), triton.cdiv(width, _TILE)](
        x, weight, bias, out, rows, x.stride(0), width, depth, _TILE, 128 // x.itemsize, num_stages=5
    )
    return out
