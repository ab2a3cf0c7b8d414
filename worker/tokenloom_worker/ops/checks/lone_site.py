"""A site with a pool of its own, for checking and timing `Ops.adapt` without a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_worker.ops.adapters import BASE, Change, Packer, Site


class Effect(NamedTuple):
    """What one adapter does at the site."""

    parts: Sequence[Change | None] = ()
    scale: Tensor | None = None
    shift: Tensor | None = None


def lone_site(
    effects: Sequence[Effect],
    widths: tuple[int, ...],
    dtype: torch.dtype,
    place: torch.device,
    first: int | None = None,
) -> Site:
    """Each effect takes the slot of its index."""
    entries, words, lines = [], [], 0
    for effect in effects:
        packer = Packer(dtype)
        entries.append(packer.entry(*effect))
        entries[-1][BASE] = lines
        words.append(packer.words())
        lines += packer.lines
    ranks = [len(part.down) for effect in effects for part in effect.parts if part and part.down is not None]
    table = torch.tensor(entries, dtype=torch.int32).to(place)
    return Site(torch.cat(words).to(place), table, dtype, widths, max(ranks, default=1), first)


def expert_site(
    effects: Sequence[Sequence[Effect]], widths: tuple[int, ...], dtype: torch.dtype, place: torch.device
) -> Site:
    """As `stack_sites` would give it, from the effects of each expert."""
    site = lone_site([effect for by_slot in effects for effect in by_slot], widths, dtype, place)
    return replace(site, entries=torch.unflatten(site.entries, 0, (len(effects), -1)))
