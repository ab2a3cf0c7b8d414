"""A matmul that gives a row the same bits in any batch, for the shapes where cuBLAS does not.

An output is one float32 sum over its inputs, first to last, in steps of one size, so the tile may follow the batch. The
weight is [outputs, inputs], contiguous. As the left operand, it gives every tile the same instruction on Hopper.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.tiles import Tile

_ONE_TILE = Tile(64, 64, 4, 4)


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
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Programs that run together take the same outputs of different rows, and so find their weights in L2.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)[:, None]
    inputs = tl.arange(0, STEP)
    left, right = weight + output * depth + inputs[None, :], x + row * stride + inputs[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for first in range(0, depth, STEP):
        inside = first + inputs < depth
        a = tl.load(left + first, (output < width) & inside[None, :], 0.0)
        b = tl.load(right + first, (row < rows) & inside[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output, output < width, 0.0).to(tl.float32)
    tl.store(out + row * width + output, total, (row < rows) & (output < width))


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, chip: Chip, careful: bool) -> Tensor:
    """If `careful`, every batch runs one compiled kernel."""
    rows, (width, depth), tile = len(x), weight.shape, _ONE_TILE
    if not careful and x.dtype != torch.float32:
        tile = chip.tile_for("matmul", rows)
    out = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    _matmul[triton.cdiv(rows, tile.rows), triton.cdiv(width, tile.columns)](
        *(x, weight, bias, out, rows, x.stride(0), width, depth, tile.rows, tile.columns, 128 // x.itemsize),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
