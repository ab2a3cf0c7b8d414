"""Random adapters at one site, and what they must do to its rows by a formula that never sees their layout."""

import numpy as np
import torch

from tokenloom_worker.ops.adapters import NO_ADAPTER, Change
from tokenloom_worker.ops.checks.lone_site import Effect

WHOLE = "whole"  # in place of a rank: the part is replaced


def effect(widths, depth, dtype, ranks=(), scale=False, shift=False):
    """A part with the rank 0 is left alone."""

    def weight(outputs, inputs):
        return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)

    def change(width, rank):
        return Change(weight(width, depth)) if rank == WHOLE else Change(weight(width, rank), weight(rank, depth))

    parts = [change(width, rank) if rank else None for width, rank in zip(widths, ranks, strict=False)]
    return Effect(parts, *(torch.randn(sum(widths)) if wanted else None for wanted in (scale, shift)))


def mixed_effects(widths, depth, dtype):
    """Slot 1 leaves the site alone."""
    return [
        effect(widths, depth, dtype, (16, 16, 16)),
        Effect(),
        effect(widths, depth, dtype, (1, 0, 37), scale=True),
        effect(widths, depth, dtype, (WHOLE, 7, WHOLE), scale=True, shift=True),
        effect(widths, depth, dtype, (50, 3, 0), shift=True),
    ]


def in_runs(*runs):
    """Each is a slot and its number of rows."""
    return torch.tensor([slot for slot, rows in runs for _ in range(rows)], dtype=torch.int32)


def by_formula(y, x, slots, effects, widths, first=None):
    """In float64, on the host."""
    result = y.cpu().double()
    for row, slot in enumerate(slots.tolist()):
        if slot == NO_ADAPTER:
            continue
        parts, scale, shift = effects[slot]
        matrices = [part.up if part.down is None else part.down for part in parts if part]
        inputs = None if x is None else x[row].cpu().double()
        if first is not None:
            inputs = (torch.arange(matrices[0].shape[1] if matrices else 0) == inputs - first).double()
            if not inputs.any():
                continue
        result[row] *= 1 if scale is None else scale
        for part, columns in zip(parts, result[row].split(widths), strict=False):
            if part and part.down is None:
                columns.copy_(part.up.double() @ inputs)
            elif part:
                columns += part.up.double() @ (part.down.double() @ inputs)
        result[row] += 0 if shift is None else shift
    return result


def sum_rows_alike(patch):
    """Triton's interpreter multiplies with BLAS, which sums the last rows of a tile in another order. No GPU does."""
    patch.setattr(np, "matmul", lambda left, right, dtype: np.einsum("ik,kj->ij", left, right, dtype=dtype))
