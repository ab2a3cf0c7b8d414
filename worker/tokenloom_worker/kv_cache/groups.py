"""Sorts a model's layers into cache groups, each of which has a block table of its own in every sequence.

All groups draw on one pool, so their blocks must be equally large. A rank therefore holds a few cache tensors, and the
n-th layer of every group keeps its keys and values in the n-th of them. Gemma 3 12B, with 8 full layers and 40 that
have a window, gets 8 tensors and 6 groups. A block is one place in all 8 tensors, and serves one group at a time.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenloom_worker.kv_cache.policies import KEY_SPAN, CachePolicy, FullAttention, SlidingWindow
from tokenloom_worker.kv_cache.spec import CacheSpec


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...] = (None,)  # by group; None is full attention
    of_layer: tuple[int, ...] = ()  # each layer's group

    def __len__(self) -> int:
        return len(self.windows)

    def tensor_of(self, layers: Iterable[int]) -> dict[int, int]:
        """For each of a rank's layers, which of the rank's cache tensors it uses."""
        taken, tensors = [0] * len(self), {}
        for layer in layers:
            tensors[layer] = taken[self.of_layer[layer]]
            taken[self.of_layer[layer]] += 1
        return tensors

    def tensors(self, layers: Iterable[int]) -> int:
        """How many a rank with these layers holds."""
        return max(self.tensor_of(layers).values()) + 1

    def policies(self, block_size: int, chunk: int) -> list[CachePolicy]:
        return [SlidingWindow(block_size, each, chunk) if each else FullAttention(block_size) for each in self.windows]

    def most_blocks(self, tokens: int, block_size: int, chunk: int) -> int:
        """That a sequence needs at any time on its way to this length, with prompts computed in such chunks."""
        return sum(policy.most_blocks(tokens) for policy in self.policies(block_size, chunk))


def group_layers(caches: Sequence[CacheSpec], context: int, stages: Sequence[range]) -> CacheGroups:
    """The grouping that takes the least memory. `stages` are the layers of each pipeline stage."""
    if len({(cache.kv_heads, cache.head_size) for cache in caches}) > 1:
        raise ValueError("layers that share a pool of blocks need equal KV heads")
    windows = [cache.window if cache.window and cache.window + KEY_SPAN < context else None for cache in caches]

    def cost(groups: CacheGroups) -> float:
        # A short sequence has blocks in every group, so it pays for a group that lacks a layer. A long one pays mostly
        # for full attention, and counts double. Each group also costs a step a little time.
        short, long = len(groups), sum((window or context) / context for window in groups.windows)
        return max(map(groups.tensors, stages)) * (short + 2 * long) * (1 + 0.02 * len(groups))

    sizes = range(max(Counter(windows).values()), 0, -1)
    return min([CacheGroups((None,), (0,) * len(caches)), *(_deal(windows, size) for size in sizes)], key=cost)


def _deal(windows: Sequence[int | None], size: int) -> CacheGroups:
    """Into groups of at most `size` layers. They are dealt out in turn, so that a pipeline stage has some of each."""
    group_windows: list[int | None] = []
    of_layer = [0] * len(windows)
    for window in sorted(set(windows), key=lambda each: each or 0):  # full attention first
        layers = [layer for layer, own in enumerate(windows) if own == window]
        count = -(-len(layers) // size)
        for turn, layer in enumerate(layers):
            of_layer[layer] = len(group_windows) + turn % count
        group_windows += [window] * count
    return CacheGroups(tuple(group_windows), tuple(of_layer))
