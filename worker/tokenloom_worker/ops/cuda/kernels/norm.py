"""RMSNorm and LayerNorm, with the residual sum before them in the same pass.

A program holds one row, or some heads of one, in registers.
The sum is rounded to the activations' type before it is normalized.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.interface import Norm


@triton.jit
def _norm(
    x: tl.tensor,
    update: tl.tensor,  # or None
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    total: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    update_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CENTER: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside)  # early, so that it does not wait for the sums
    values = tl.load(x + row * x_stride + columns, inside, 0.0)
    if update is not None:
        added = tl.load(update + row * update_stride + columns, inside, 0.0)
        values = (values.to(tl.float32) + added.to(tl.float32)).to(values.dtype)
        tl.store(total + row * WIDTH + columns, values, inside)
    wide = values.to(tl.float32)
    if CENTER:
        wide = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    result = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gain
    if bias is not None:
        result += tl.load(bias + columns, inside)
    tl.store(out + row * WIDTH + columns, result, inside)


def add_norm(x: Tensor, update: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    padded = triton.next_power_of_2(width)
    out = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    total = x if update is None else torch.empty_like(out)
    _norm[(rows,)](
        *(x, update, norm.weight, norm.bias, total, out, x.stride(0), 0 if update is None else update.stride(0)),
        *(norm.eps, width, padded, norm.center),
        num_warps=min(max(padded // 512, 1), 16),
    )
    return total, out


@triton.jit
def _norm_heads(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    out: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    CENTER: tl.constexpr,
) -> None:
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    columns = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None] * SIZE + within
    inside, normed = (columns < WIDTH) & (within < SIZE), (columns < NORMED) & (within < SIZE)
    values = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    wide = values
    if CENTER:
        wide = tl.where(inside, wide - tl.sum(wide, 1)[:, None] / SIZE, 0.0)
    result = wide * tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + eps)[:, None] * tl.load(weight + columns, normed, 0.0)
    if bias is not None:
        result += tl.load(bias + columns, normed, 0.0)
    tl.store(out + row * WIDTH + columns, tl.where(normed, result, values), inside)


def norm_heads(x: Tensor, norm: Norm, size: int) -> Tensor:
    (rows, width), padded = x.shape, triton.next_power_of_2(size)
    out, tile_heads = torch.empty((rows, width), dtype=x.dtype, device=x.device), max(1024 // padded, 1)
    _norm_heads[rows, triton.cdiv(width, size * tile_heads)](
        *(x, norm.weight, norm.bias, out, x.stride(0), norm.eps),
        *(width, len(norm.weight), size, tile_heads, padded, norm.center),
    )
    return out
