"""Lays a weight out in the panels that native/kernels/linear.h describes."""

import torch
from torch import Tensor

from tokenloom_worker.ops.cpu.arena import Arena
from tokenloom_worker.ops.interface import Matrix


def pack_panels(weight: Tensor, bias: Tensor | None, gated: bool, panel_width: int, arena: Arena) -> Matrix:
    parts = 2 if gated else 1
    width, depth = len(weight) // parts, weight.shape[1]
    outputs = panel_width // parts  # in one panel
    panels, even_depth = -(-width // outputs), depth + depth % 2

    # Straight from one strided view to another: temporary copies would stay behind as holes in the heap.
    data = arena.zeros((panels, even_depth * panel_width), weight.dtype)
    together = 2 if weight.dtype == torch.bfloat16 else 1  # consecutive inputs that are stored side by side
    for offset, target in enumerate(data.view(panels, -1, parts, outputs, together).unbind(4)):
        _fill(target, weight[:, offset::together])
    if bias is not None:
        padded = torch.zeros(panels, 1, parts, outputs, dtype=torch.float32)
        _fill(padded, bias[:, None])
        bias = padded.flatten()
    return Matrix(data, bias, width, depth, gated)


def _fill(
    target: Tensor,  # [panels, at least the inputs, parts, outputs in a panel]
    rows: Tensor,  # [parts * width, inputs]
) -> None:
    _, _, parts, outputs = target.shape
    source = torch.unflatten(rows, 0, (parts, len(rows) // parts))
    whole, rest = divmod(source.shape[1], outputs)
    target = target[:, : rows.shape[1]]
    target[:whole] = torch.unflatten(source[:, : whole * outputs], 1, (whole, outputs)).permute(1, 3, 0, 2)
    if rest:
        target[whole, :, :, :rest] = source[:, whole * outputs :].permute(2, 0, 1)
