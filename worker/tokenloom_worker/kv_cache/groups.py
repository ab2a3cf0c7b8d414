"""Sorts a model's layers into cache groups, each of which has a block table of its own in every sequence.

All groups draw on one pool, so their blocks must be equally large. A rank therefore holds a few cache tensors, and the
n-th layer of every group keeps its keys and values in the n-th of them. Gemma 3 12B, with 8 full layers and 40 that
have a window, gets 8 tensors and 6 groups. A block is one place in all 8 tensors, and serves one group at a time.

Layers may differ in width. If a group's are half as wide as the widest, two of them lie side by side in each block of
a tensor. They see it as twice as many blocks, so their block ids are multiplied by 2, which is the group's stride.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom_worker.kv_cache.policies import KEY_SPAN, CachePolicy, FullAttention, SlidingWindow
from tokenloom_worker.kv_cache.spec import CacheSpec, LayerCacheSpec


class CacheTensor(NamedTuple):
    """Names one of a rank's cache tensors."""

    width: int  # of a token's keys, in all the layers that lie side by side
    latent: int | None
    number: int  # among those that are alike

    @property
    def elements(self) -> int:
        """Of a token's keys and values."""
        return self.width if self.latent else 2 * self.width


class Place(NamedTuple):
    """Where a layer keeps its keys and values."""

    cache: CacheSpec
    group: int
    tensor: CacheTensor
    part: int  # of each of the tensor's blocks
    parts: int

    @property
    def heads(self) -> int:
        """That a block of the tensor has, as this layer sees it."""
        return self.parts * self.cache.kv_heads


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...] = (None,)  # by group; None is full attention
    of_layer: tuple[int | None, ...] = ()  # each layer's group, if it has keys of its own
    strides: tuple[int, ...] = ()  # by group, unless all are 1

    def __len__(self) -> int:
        return len(self.windows)

    def stride(self, group: int) -> int:
        return self.strides[group] if self.strides else 1

    def places(self, caches: Sequence[LayerCacheSpec], layers: Iterable[int]) -> dict[int, Place]:
        """For those of a rank's layers that have keys of their own. `caches` are those of all layers."""
        taken, places = Counter[object](), {}
        for layer in layers:
            if isinstance(cache := caches[layer], CacheSpec) and (group := self.of_layer[layer]) is not None:
                parts, alike = self.stride(group), (group, cache.width, cache.latent)
                number, part = divmod(taken[alike], parts)
                taken[alike] += 1
                places[layer] = Place(cache, group, CacheTensor(parts * cache.width, cache.latent, number), part, parts)
        return places

    def tensors(self, caches: Sequence[LayerCacheSpec], layers: Iterable[int]) -> set[CacheTensor]:
        """That a rank with these layers holds."""
        return {place.tensor for place in self.places(caches, layers).values()}

    def policies(self, block_size: int, chunk: int) -> list[CachePolicy]:
        return [SlidingWindow(block_size, each, chunk) if each else FullAttention(block_size) for each in self.windows]

    def most_blocks(self, tokens: int, block_size: int, chunk: int) -> int:
        """That a sequence needs at any time on its way to this length, with prompts computed in such chunks."""
        return sum(policy.most_blocks(tokens) for policy in self.policies(block_size, chunk))


class _Kind(NamedTuple):
    """What the layers of a group have in common."""

    window: int | None
    stride: int


def group_layers(caches: Sequence[LayerCacheSpec], context: int, stages: Sequence[range]) -> CacheGroups:
    """The grouping that takes the least memory. `stages` are the layers of each pipeline stage."""
    keyed = {layer: cache for layer, cache in enumerate(caches) if isinstance(cache, CacheSpec)}
    widest = max((cache.width for cache in keyed.values()), default=0)
    kinds = {
        layer: _Kind(
            cache.window if cache.window and cache.window + KEY_SPAN < context else None,
            1 if widest % cache.width else widest // cache.width,
        )
        for layer, cache in keyed.items()
    }

    def cost(groups: CacheGroups) -> float:
        # A short sequence has blocks in every group, so it pays for a group that lacks a layer. A long one pays mostly
        # for full attention, and counts double. Each group also costs a step a little time.
        short, long = len(groups), sum((window or context) / context for window in groups.windows)
        block = max(sum(tensor.elements for tensor in groups.tensors(caches, layers)) for layers in stages)
        return block * (short + 2 * long) * (1 + 0.02 * len(groups))

    together = CacheGroups((None,), tuple(0 if layer in keyed else None for layer in range(len(caches))))
    sizes = range(max(Counter(kinds.values()).values(), default=0), 0, -1)
    return min([together, *(_deal(kinds, len(caches), size) for size in sizes)], key=cost)


def _deal(kinds: dict[int, _Kind], total: int, size: int) -> CacheGroups:
    """Into groups of at most `size` tensors. Layers are dealt out in turn, so a pipeline stage has some of each."""
    groups: list[_Kind] = []
    of_layer: list[int | None] = [None] * total
    for kind in sorted(set(kinds.values()), key=lambda each: (each.window or 0, each.stride)):  # full attention first
        layers = [layer for layer, own in kinds.items() if own == kind]
        count = -(-len(layers) // (size * kind.stride))
        for turn, layer in enumerate(layers):
            of_layer[layer] = len(groups) + turn % count
        groups += [kind] * count
    windows, strides = zip(*groups, strict=True)
    return CacheGroups(windows, tuple(of_layer), strides if max(strides) > 1 else ())
