"""Lays a weight out in the panels that native/kernels/linear.h, coded.h and block_codes.h describe."""

import torch
from torch import Tensor

from tokenloom_worker.ops.codes import SPAN, CodedMatrix, Codes, whole_spans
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
    coding, parts = codes.coding, 2 if gated else 1
    width, depth = len(codes.codes) // parts, codes.codes.shape[1]
    outputs, spans = panel_width // parts, -(-depth // SPAN)
    panels = -(-width // outputs)

    # A block format's scales and mins follow the codes of their span. All other sides are tensors of their own.
    inner = [name for name in ("scales", "mins") if coding.blocked and name in coding.sides]
    sizes = [SPAN * coding.bits // 8, *(SPAN // (coding.group or SPAN) * coding.scale_dtype.itemsize for _ in inner)]
    tensors = {"codes": arena.zeros((panels, spans * sum(sizes) * panel_width), torch.uint8)}
    by_span = tensors["codes"].view(panels, spans, -1).split([size * panel_width for size in sizes], 2)

    source, step = torch.unflatten(codes.codes, 0, (parts, width)), max(1, _CODES_AT_ONCE // (depth * panel_width))
    for first, target in zip(range(0, width, step * outputs), by_span[0].view(torch.int32).split(step), strict=True):
        piece = source[:, first : first + step * outputs]
        rows = codes.codes.new_zeros(parts, len(target) * outputs, spans * SPAN)
        rows[:, : piece.shape[1], :depth] = piece
        words = torch.unflatten(rows.view(torch.int32), 1, (-1, outputs)).transpose(0, 1).flatten(1, 2)
        (_write_strips if coding.blocked else _write_words)(target, words, coding.bits)
    for name, values in (whole_spans(codes) if coding.blocked else codes).sides.items():
        packed = (torch.zeros if name in inner else arena.zeros)(
            (panels, values.shape[1], panel_width), dtype=values.dtype
        )
        _fill(torch.unflatten(packed, 2, (parts, outputs)), values)
        if name in inner:
            by_span[1 + inner.index(name)].copy_(packed.view(torch.uint8).view(panels, spans, -1))
        else:
            tensors[name] = packed
    if bias is not None:
        tensors["bias"] = _pack_bias(bias, panels, parts, outputs)
    if codes.input_step is not None:
        tensors["input_step"] = codes.input_step.clone()
    return CodedMatrix(coding, tensors, width, depth, gated)


def _write_words(
    target: Tensor,  # [panels, spans, words] int32
    words: Tensor,  # [panels, outputs in a panel, inputs / 4] int32, with a code in each byte
    bits: int,
) -> None:
    lanes = words.shape[1] // 2
    words = words[:, :lanes] | words[:, lanes:] << 4 if bits == 4 else words
    target.view(words.mT.shape).copy_(words.mT)


def _write_strips(target: Tensor, words: Tensor, bits: int) -> None:
    """As `_write_words`, for a block format."""
    panels, spans, _ = target.shape
    by_strip = words.reshape(panels, 2, -1, spans, 2, 4).permute(5, 1, 0, 3, 4, 2)
    vectors, spare = by_strip.contiguous().flatten(0, 1).view(torch.uint8), 8 - bits  # [8, panels, spans, 2, bytes]
    for index, code in enumerate(vectors[bits:]):
        done = 0
        while done < bits:
            vector, used = divmod(index * bits + done, spare)
            vectors[vector] |= code >> done << bits + used
            done += spare - used
    target.view(panels, spans, 2, bits, -1).copy_(vectors[:bits].view(torch.int32).permute(1, 2, 3, 0, 4))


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
