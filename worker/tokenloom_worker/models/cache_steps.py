"""Static steps of an 8-bit KV cache, for a rank's heads and in the order that loading gives their elements."""

import torch
from torch import Tensor

from tokenloom_worker.models.parts import Blueprint
from tokenloom_worker.weights.kv_scales import StaticKVScales


def read_cache_steps(blueprint: Blueprint, stored: StaticKVScales) -> dict[int, Tensor]:
    """By layer, as `LayerCache.static_steps`."""
    attention, share, order = blueprint.spec.attention, blueprint.share, blueprint.rotary_order()
    heads = len(share.heads) if stored.per_rank else attention.heads
    kv_heads, size = len(share.kv_heads) if stored.per_rank else attention.kv_heads, attention.head_size

    def read(index: int, part: str) -> Tensor:
        steps = stored.read(blueprint.attention_module(index), part, [1, kv_heads, heads, kv_heads * size])
        if len(steps) != kv_heads * size:  # a list by query head repeats each KV head's
            steps = steps[:: heads // kv_heads if len(steps) == heads else 1].expand(kv_heads)
        steps = steps.reshape(kv_heads, -1).expand(kv_heads, size)
        steps = steps if stored.per_rank else steps[share.kv_heads.start : share.kv_heads.stop]
        return steps[:, order[:size]] if part == "k" and order is not None else steps

    return {index: torch.stack([read(index, "k"), read(index, "v")]) for index in share.layers}
