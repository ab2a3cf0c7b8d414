"""Lays a weight out in the panels that native/kernels/linear.h describes."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.cpu.arena import Arena
from tokenloom_worker.ops.interface import Matrix

_PANELS_AT_ONCE = 256  # bounds the temporary copies


def pack_panels(weight: Tensor, bias: Tensor | None, gated: bool, panel_width: int, arena: Arena) -> Matrix:
    parts = 2 if gated else 1
    width, depth = len(weight) // parts, weight.shape[1]
    outputs = panel_width // parts  # in one panel
    panels, even_depth = -(-width // outputs), depth + depth % 2

    def by_panel(rows: Tensor, columns: int) -> Tensor:  # [parts, outputs, any] -> [panels, panel_width, columns]
        padded = functional.pad(rows, (0, columns - rows.shape[2], 0, -rows.shape[1] % outputs))
        return torch.unflatten(padded, 1, (-1, outputs)).transpose(0, 1).flatten(1, 2).contiguous()

    data = arena.zeros((panels, even_depth * panel_width), weight.dtype)
    # Moving bfloat16 as 32-bit words keeps each pair of inputs together.
    unit = torch.int32 if weight.dtype == torch.bfloat16 else weight.dtype
    pieces = weight.unflatten(0, (parts, width)).split(_PANELS_AT_ONCE * outputs, dim=1)
    for target, piece in zip(data.view(unit).split(_PANELS_AT_ONCE), pieces, strict=True):
        target.unflatten(1, (-1, panel_width)).copy_(by_panel(piece, even_depth).view(unit).transpose(1, 2))
    if bias is not None:
        bias = by_panel(bias.float().view(parts, width, 1), 1).flatten()
    return Matrix(data, bias, width, depth, gated)
