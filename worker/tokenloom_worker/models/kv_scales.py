"""Static scales of an 8-bit KV cache, for a rank's heads and in the order that loading gives their elements."""

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.models.blueprint import Blueprint
from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.layers.latent_attention import LatentAttention
from tokenloom_worker.models.parameters import LayerPaths
from tokenloom_worker.weights.kv_scales import StaticKVScales


def read_kv_scales(blueprint: Blueprint, stored: StaticKVScales) -> dict[int, Tensor]:
    """By layer, as `LayerCache.static_scales`."""
    if any(isinstance(layer.mixer, LatentAttention) for layer in blueprint.layers):
        raise StartupError("static KV scales do not fit a cache of latents; give --kv-cache-scales dynamic")
    return {
        layer.index: _read(layer.mixer, LayerPaths(blueprint.names.layer, layer.index), stored)
        for layer in blueprint.layers
        if isinstance(layer.mixer, Attention) and not layer.mixer.shares_kv
    }


def _read(attention: Attention, paths: LayerPaths, stored: StaticKVScales) -> Tensor:
    spec, own, order = attention.spec, attention.kv_heads, attention.rotary_order()
    heads, kv_heads = (len(attention.heads), len(own)) if stored.per_rank else (spec.heads, spec.kv_heads)

    def read(part: str) -> Tensor:
        scales = stored.read(attention.module(paths), part, [1, kv_heads, heads, kv_heads * spec.head_size])
        if len(scales) != kv_heads * spec.head_size:  # a list by query head repeats each KV head's
            scales = scales[:: heads // kv_heads if len(scales) == heads else 1].expand(kv_heads)
        scales = scales.reshape(kv_heads, -1).expand(kv_heads, spec.head_size)
        scales = scales if stored.per_rank else scales[own.start : own.stop]
        return scales[:, order[: spec.head_size]] if part == "k" and order is not None else scales

    return torch.stack([read("k"), read("v")])
