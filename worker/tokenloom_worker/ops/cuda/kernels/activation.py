"""What follows a matmul: the activation, the gate and the residual, in one pass and in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.interface import Activation

_COLUMNS = 1024


@triton.jit
def _activate(
    y: tl.tensor,
    residual: tl.tensor,  # or None
    out: tl.tensor,
    y_stride: tl.tensor,
    residual_stride: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    # Neighbouring programs take neighbouring memory.
    row = (tl.program_id(0) // ((WIDTH + COLUMNS - 1) // COLUMNS)).to(tl.int64)
    columns = tl.program_id(0) % ((WIDTH + COLUMNS - 1) // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    x = tl.load(y + row * y_stride + columns, inside, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    if GATED:
        x *= tl.load(y + row * y_stride + WIDTH + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        x += tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, x, inside)


def activate(y: Tensor, width: int, activation: Activation, gated: bool, residual: Tensor | None) -> Tensor:
    out = torch.empty((len(y), width), dtype=y.dtype, device=y.device)
    _activate[(len(y) * triton.cdiv(width, _COLUMNS),)](
        y, residual, out, y.stride(0), 0 if residual is None else residual.stride(0), width, _COLUMNS, activation, gated
    )
    return out
