"""Lays a weight out in the panels that native/kernels/linear.h and coded.h describe."""

import torch
from torch import Tensor

from tokenloom_worker.ops.codes import SPAN, CodedMatrix, Codes, round_up
from tokenloom_worker.ops.cpu.arena import Arena
from tokenloom_worker.ops.interface import Matrix

_CODES_AT_ONCE = 1 << 20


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
    return Matrix(data, None if bias is None else _pack_bias(bias, panels, parts, outputs), width, depth, gated)


def pack_coded_panels(codes: Codes, bias: Tensor | None, gated: bool, panel_width: int, arena: Arena) -> CodedMatrix:
    parts, bits = 2 if gated else 1, codes.coding.bits
    width, depth = len(codes.codes) // parts, codes.codes.shape[1]
    outputs, padded = panel_width // parts, round_up(depth, SPAN)
    panels = -(-width // outputs)

    tensors = {"codes": arena.zeros((panels, padded * panel_width * bits // 8), torch.uint8)}
    source, step = torch.unflatten(codes.codes, 0, (parts, width)), max(1, _CODES_AT_ONCE // (padded * panel_width))
    for first, target in zip(range(0, width, step * outputs), tensors["codes"].split(step), strict=True):
        piece, rows = (
            source[:, first : first + step * outputs],
            codes.codes.new_zeros(parts, len(target) * outputs, padded),
        )
        rows[:, : piece.shape[1], :depth] = piece
        words = torch.unflatten(rows.view(torch.int32), 1, (-1, outputs)).transpose(0, 1).flatten(1, 2)
        words = words[:, : panel_width // 2] | words[:, panel_width // 2 :] << 4 if bits == 4 else words
        target.view(torch.int32).view(words.mT.shape).copy_(words.mT)
    for name, by_group in (("scales", codes.scales), ("zeros", codes.zeros)):
        if by_group is not None:
            tensors[name] = arena.zeros((panels, by_group.shape[1], panel_width), by_group.dtype)
            _fill(torch.unflatten(tensors[name], 2, (parts, outputs)), by_group)
    if bias is not None:
        tensors["bias"] = _pack_bias(bias, panels, parts, outputs)
    if codes.input_step is not None:
        tensors["input_step"] = codes.input_step.clone()
    return CodedMatrix(codes.coding, tensors, width, depth, gated)


def _pack_bias(bias: Tensor, panels: int, parts: int, outputs: int) -> Tensor:
    padded = torch.zeros(panels, 1, parts, outputs, dtype=torch.float32)
    _fill(padded, bias[:, None])
    return padded.flatten()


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
