"""What follows a matmul, in one pass and in float32: the activation, the gate and the residual, or a scale."""

from typing import get_args

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.codes import ALIGNED, round_up
from tokenloom_worker.ops.interface import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation, GateFunction

ACTIVATIONS = get_args(Activation)
_SILU, _GELU, _GELU_TANH, _RELU, _CLAMPED_SWIGLU = (
    tl.constexpr(ACTIVATIONS.index(name)) for name in ("silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu")
)
_LIMIT, _SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)
_COLUMNS = 1024


@triton.jit
def activated(x: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """`activation` is an index into ACTIVATIONS, and may be a constant."""
    if activation == _SILU:
        x = x / (1 + tl.exp(-x))
    elif activation == _GELU:
        x = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif activation == _GELU_TANH:
        x = x / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
    elif activation == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif activation == _CLAMPED_SWIGLU:
        x = tl.where(x > _LIMIT, _LIMIT, x)
        x = x / (1 + tl.exp(-_SLOPE * x))
    return x


@triton.jit
def gated_operand(up: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """What an activated gate multiplies."""
    if activation == _CLAMPED_SWIGLU:
        up = 1 + tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up))
    return up


@triton.jit(do_not_specialize=["y_stride", "residual_stride", "width", "up", "activation", "gated", "added"])
def _activate(
    y: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    y_stride: tl.tensor,  # these four count in UNITs, which tells the compiler how they are aligned
    residual_stride: tl.tensor,
    width: tl.tensor,
    up: tl.tensor,  # where what the gate multiplies starts
    activation: tl.tensor,
    gated: tl.tensor,
    added: tl.tensor,
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    y_stride, residual_stride, width, up = y_stride * UNIT, residual_stride * UNIT, width * UNIT, up * UNIT
    # Neighbouring programs take neighbouring memory.
    row = (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    x = tl.load(y + row * y_stride + columns, inside, 0.0).to(tl.float32)
    operand = tl.load(y + row * y_stride + up + columns, inside & (gated != 0), 0.0).to(tl.float32)
    summand = tl.load(residual + row * residual_stride + columns, inside & (added != 0), 0.0).to(tl.float32)
    x = activated(x, activation)
    if gated:
        x *= gated_operand(operand, activation)
    tl.store(out + row * width + columns, x + summand, inside)


def activate(y: Tensor, width: int, activation: Activation, gated: bool, residual: Tensor | None) -> Tensor:
    """It has only two binaries, for aligned rows and for others, so those that are checked are those that serve."""
    out = torch.empty((len(y), width), dtype=y.dtype, device=y.device)
    added = out if residual is None else residual
    sizes = y.stride(0), added.stride(0), width, y.shape[1] // 2 if gated else 0
    unit = 1 if any(size % ALIGNED for size in sizes) else ALIGNED
    _activate[(len(y) * triton.cdiv(width, _COLUMNS),)](
        *(y, added, out, *(size // unit for size in sizes)),
        *(ACTIVATIONS.index(activation), int(gated), int(residual is not None), unit, _COLUMNS),
    )
    return out


@triton.jit(do_not_specialize=["stride", "gate_stride", "width", "first", "step", "activation"])
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    gate_stride: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,  # from one gate to the next: 0 if one serves the whole row
    activation: tl.tensor,  # -1 for the sigmoid
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.load(gates + row * gate_stride + first + columns * step, columns < width, 0.0).to(tl.float32)
    factor = tl.sigmoid(own) if activation < 0 else activated(own, activation)
    y = tl.load(x + row * stride + columns, columns < width, 0.0).to(tl.float32) * factor
    tl.store(out + row * width + columns, y, columns < width)


def gate(x: Tensor, gates: Tensor, first: int, function: GateFunction) -> Tensor:
    (rows, width), out = x.shape, x.new_empty(x.shape)
    _gate[rows, triton.cdiv(width, _COLUMNS)](
        *(x, gates, out, x.stride(0), gates.stride(0), width, first, int(gates.shape[1] > 1)),
        *(-1 if function == "sigmoid" else ACTIVATIONS.index(function), _COLUMNS),
    )
    return out


@triton.jit(do_not_specialize=["width"])
def _scale(
    x: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    cap: tl.tensor,  # 0 for none
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    y = tl.load(x + row * stride + columns, columns < width, 0.0).to(tl.float32) * factor
    if cap != 0:
        y = cap * (2 * tl.sigmoid(2 / cap * y) - 1)
    tl.store(out + row * out_stride + columns, y, columns < out_stride)


def scale(x: Tensor, factor: float, cap: float | None) -> Tensor:
    """The result has aligned rows, as the sampler expects of logits."""
    rows, width = x.shape
    out = x.new_empty((rows, round_up(width, ALIGNED)))
    _scale[rows, triton.cdiv(width, _COLUMNS)](
        x, out, x.stride(0), out.stride(0), width, float(factor), float(cap or 0), _COLUMNS
    )
    return out[:, :width]
