"""Applies adapters in plain torch, one slot at a time."""

import itertools

import torch
from torch import Tensor

from tokenloom_worker.ops import adapters
from tokenloom_worker.ops.adapters import LINE, NO_ADAPTER, PANEL, PARTS, REPLACED, Site


def adapt(y: Tensor, x: Tensor | None, slots: Tensor, site: Site) -> Tensor:
    for slot in set(slots.tolist()) - {NO_ADAPTER}:
        entry, own = site.entries[slot].tolist(), slots == slot
        inputs = x
        if x is not None and site.first is not None:
            inputs = x - site.first
            own &= (inputs >= 0) & (inputs < entry[adapters.INPUTS])
        if any(entry[adapters.DOWN :]):
            y[own] = _adapted(y[own].float(), None if inputs is None else inputs[own], entry, site).to(y.dtype)
    return y


def _adapted(y: Tensor, x: Tensor | None, entry: list[int], site: Site) -> Tensor:
    def stored(offset: int, dtype: torch.dtype, count: int) -> Tensor:
        return site.pool[(entry[adapters.BASE] + offset) * LINE :].view(dtype)[:count]

    def times(left: Tensor | None, offset: int, inputs: int, outputs: int) -> Tensor:
        assert left is not None
        panels = stored(offset, site.dtype, -(-outputs // PANEL) * inputs * PANEL).view(-1, inputs, PANEL)
        products = left.float() @ panels.float() if left.is_floating_point() else panels[:, left].float()
        return products.transpose(0, 1).flatten(1)[:, :outputs]

    down, inner, inputs, scale, shift = entry[adapters.DOWN : PARTS]
    if scale:
        y *= stored(scale, torch.float32, y.shape[1])
    h = times(x, down, inputs, inner) if down else y
    for part, (first, end) in enumerate(itertools.pairwise(itertools.accumulate(site.widths, initial=0))):
        up, start, rank = entry[PARTS + 3 * part : PARTS + 3 * part + 3]
        if up and start == REPLACED:
            y[:, first:end] = times(x, up, inputs, end - first)
        elif up:
            y[:, first:end] += times(h[:, start : start + rank], up, rank, end - first)
    return y + stored(shift, torch.float32, y.shape[1]) if shift else y
