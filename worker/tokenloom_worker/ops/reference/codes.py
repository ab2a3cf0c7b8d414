"""Quantized weights in plain torch, and the definition of rounding to 8 bits.

Codes are [outputs, bytes], one of their `PLANES` after the other.
A byte holds consecutive inputs, the first in its low bits.
"""

from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.codes import (
    LARGEST,
    LARGEST_HALF,
    LARGEST_IN_RUN,
    LARGEST_PAIR,
    LARGEST_SPLIT,
    LARGEST_VALUE,
    LEAST_VALUE_STEP,
    LONGEST_KEY,
    LONGEST_RUN,
    PLANES,
    RUN,
    SPAN,
    SPLIT,
    CodedMatrix,
    Codes,
    Rounding,
    whole_spans,
)


def pack_rows(codes: Codes) -> dict[str, Tensor]:
    codes = whole_spans(codes) if codes.coding.blocked else codes
    rest, planes = functional.pad(codes.codes, (0, codes.codes.shape[1] % 2)), []
    for width in PLANES[codes.coding.bits]:
        fields = torch.unflatten(rest & (1 << width) - 1, 1, (-1, 8 // width)).unbind(2)
        planes.append(reduce(torch.bitwise_or, (field << width * index for index, field in enumerate(fields))))
        rest = rest >> width
    step = {} if codes.input_step is None else {"input_step": codes.input_step}
    return {"codes": torch.cat(planes, 1), **codes.sides, **step}


def widen_rows(matrix: CodedMatrix, rows: slice | Tensor) -> Tensor:
    coding, stored = matrix.coding, matrix.tensors["codes"][rows]
    widths, planes = PLANES[coding.bits], []
    sizes = [stored.shape[1] * width // coding.bits for width in widths]
    for width, plane in zip(widths, stored.split(sizes, 1), strict=True):
        planes.append(torch.stack([plane >> low & (1 << width) - 1 for low in range(0, 8, width)], 2).flatten(1))
    codes = planes[0] if len(planes) == 1 else planes[0] | planes[1] << widths[0]
    sides = {name: matrix.tensors[name][rows] for name in coding.sides}
    return Codes(coding, codes[:, : matrix.depth], **sides).widen()


def narrow(x: Tensor, dtype: torch.dtype, steps: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Float32 values as 8-bit ones and their steps. Without `steps`, each run of the last dimension gets its own."""
    largest = LARGEST[dtype]
    if steps is None:
        steps = x.abs().amax(-1, keepdim=True) / largest
    scaled = (x * torch.where(steps > 1e-37, 1 / steps, 0)).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), steps


def narrow_words(x: Tensor, values: bool) -> tuple[Tensor, Tensor]:
    """Float32 keys or values as an int16 cache holds them, and a step for each run of the last dimension."""
    if values:
        least = (x.abs().amax(-1, keepdim=True) / LARGEST_VALUE).clamp(min=LEAST_VALUE_STEP)
        steps = least.double().log2().ceil().exp2().float()
    else:
        steps = x.norm(dim=-1, keepdim=True) / LONGEST_KEY
    return (x * torch.where(steps > 1e-37, 1 / steps, 0)).round().to(torch.int16), steps + steps * 0


def round_inputs(x: Tensor, rounding: Rounding, step: Tensor | None) -> Tensor:
    """What is left of float32 activations."""
    if rounding.dtype == torch.bfloat16:
        return x.bfloat16().float()
    if rounding.outliers is not None:
        kept = x.abs() >= rounding.outliers
        return torch.where(kept, x, round_inputs(x.masked_fill(kept, 0), Rounding(rounding.dtype), None))
    size = {"span": SPAN, "run": RUN, "bounded": SPAN}.get(rounding.steps)
    runs = torch.unflatten(functional.pad(x, (0, -x.shape[1] % size)), 1, (-1, size)) if size else x
    if rounding.steps == "run" or rounding == SPLIT:
        steps = runs.abs().amax(-1, keepdim=True) / (LARGEST_IN_RUN if size else LARGEST_SPLIT)
        if size:
            steps = steps.maximum((runs.double().norm(dim=-1, keepdim=True) / LONGEST_RUN).float())
        narrowed = (runs * torch.where(steps > 1e-37, 1 / steps, 0)).round()
    elif rounding.steps == "bounded":
        pairs = torch.unflatten(runs.abs(), -1, (-1, 2, 2)).sum(-1)
        steps = torch.maximum(pairs.amax((-1, -2)) / LARGEST_PAIR, pairs.sum(-2).amax(-1) / LARGEST_HALF)[..., None]
        narrowed = (runs * torch.where(steps > 1e-37, 1 / steps, 0)).round()
    else:
        narrowed, steps = narrow(runs, rounding.dtype, step)
    return torch.flatten(narrowed.float() * steps, 1)[:, : x.shape[1]]
