"""Allocates a rank's KV cache and recurrent states, and gives each layer its view of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_worker.kv_cache.groups import CacheTensor, Place
from tokenloom_worker.kv_cache.spec import LayerCacheSpec, SharedCache, StateSpec
from tokenloom_worker.ops.codes import round_up
from tokenloom_worker.ops.device import Device
from tokenloom_worker.ops.interface import LayerCache, Ops
from tokenloom_worker.runner.hidden_states import HiddenStates, Tap
from tokenloom_worker.scheduling.plan import Limits

_LINE = 32  # float32 values; every state tensor starts on a cache line


class Caches:
    def __init__(
        self,
        specs: Sequence[LayerCacheSpec],
        layers: range,
        limits: Limits,
        dtype: torch.dtype,
        kv_scales: Mapping[int, Tensor],
        device: Device,
        tap: Tap | None = None,
    ) -> None:
        """`specs` are those of all layers, and `layers` are this rank's."""
        self._ops, self._dtype, self._block_size = device.ops, dtype, limits.block_size
        self._blocks = limits.blocks + (device.capture is not None)  # one for padding
        self.tensors: dict[CacheTensor, LayerCache] = {}  # that layers of different cache groups share
        self._more_scales: dict[tuple[CacheTensor, int], Tensor] = {}  # for layers that see other heads in a tensor
        self.by_layer: dict[int, LayerCache] = {}
        for layer, place in limits.groups.places(specs, layers).items():
            scales = kv_scales[layer].to(device.place).contiguous() if layer in kv_scales else None
            self.by_layer[layer] = replace(self._view(place, scales), static_scales=scales, group=place.group)
        for layer in layers:
            if isinstance(spec := specs[layer], SharedCache):
                self.by_layer[layer] = self.by_layer[spec.layer]
        recurrent = {layer: spec for layer in layers if isinstance(spec := specs[layer], StateSpec)}
        self.states = allocate_states(device.ops, recurrent, limits.states)
        self.hidden = HiddenStates(tap, limits, device) if tap and tap.merge else None

    @property
    def by_block(self) -> list[Tensor]:
        """All of the KV cache's memory, in tensors whose first index is the block."""
        return [*self.keys_and_values, self.hidden.by_block] if self.hidden else self.keys_and_values

    @property
    def keys_and_values(self) -> list[Tensor]:
        """Of that, what every worker of this model has, whatever it drafts with."""
        return [*(part for each in self.tensors.values() for part in each.by_block), *self._more_scales.values()]

    @property
    def by_slot(self) -> list[Tensor]:
        return [part for state in self.states.values() for part in state]

    def _view(self, place: Place, scales: Tensor | None) -> LayerCache:
        cache = place.cache

        def allocate(blocks: int, heads: int) -> LayerCache:
            shape = (blocks, heads, self._block_size, cache.head_size)
            return self._ops.allocate_cache(shape, self._dtype, scales, cache.latent)

        if place.tensor not in self.tensors:
            self.tensors[place.tensor] = allocate(self._blocks, place.heads)
        whole = self.tensors[place.tensor]
        if whole.keys.shape[1] == cache.kv_heads and place.parts == 1:
            return whole
        token_scales = whole.token_scales
        if token_scales is not None and token_scales.shape[1] != place.heads:
            if (key := (place.tensor, place.heads)) not in self._more_scales:
                self._more_scales[key] = token_scales.new_empty((self._blocks, place.heads, *token_scales.shape[2:]))
            token_scales = self._more_scales[key]

        def view(memory: Tensor, like: Tensor) -> Tensor:
            shape = (self._blocks * place.parts, *like.shape[1:])
            return memory.as_strided(shape, like.stride())[place.part :]

        layout = allocate(2, cache.kv_heads)  # shows how the device orders the elements of such blocks
        if token_scales is not None and layout.token_scales is not None:
            token_scales = view(token_scales, layout.token_scales)
        keys, values = view(whole.keys, layout.keys), view(whole.values, layout.values)
        return replace(whole, keys=keys, values=values, token_scales=token_scales)


def allocate_states(ops: Ops, specs: Mapping[int, StateSpec], slots: int) -> dict[int, tuple[Tensor, ...]]:
    """By layer, as `ForwardPass.states`."""
    if not specs:
        return {}
    sizes = [round_up(slots * math.prod(shape), _LINE) for spec in specs.values() for shape in spec.shapes]
    pieces = iter(ops.allocate_words(sum(sizes)).view(torch.float32).split_with_sizes(sizes))
    return {
        layer: tuple(next(pieces)[: slots * math.prod(shape)].view(slots, *shape) for shape in spec.shapes)
        for layer, spec in specs.items()
    }
