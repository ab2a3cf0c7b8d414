"""Holds a module on paged attention to the logits that it gives on its own."""

import torch
from torch import Tensor

from tokenloom_worker.models.fallback.module import ATTENTION, ModuleNetwork, UnsupportedError
from tokenloom_worker.ops.batch import ForwardBatch, Sequences

_TRIAL_TOKENS = 12


def check_module(network: ModuleNetwork, block_size: int = 16) -> None:
    """Two sequences in two steps. That shows state outside attention, and positions that ignore the caller's."""
    module, place, layers, half = network.module, network.place, network.shard.layers, _TRIAL_TOKENS // 2
    ids = (torch.arange(2 * _TRIAL_TOKENS).view(2, -1) * 37 + 11).remainder(network.spec.vocab_size).to(place)
    expected = module(input_ids=ids, use_cache=False).logits[:, -1].float()
    module.set_attn_implementation({"text_config": ATTENTION} if hasattr(module.config, "text_config") else ATTENTION)

    def indices(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(place)

    shape = (2, len(network.attention.kv_heads), block_size, network.spec.attention.head_size)
    caches = {index: network.ops.allocate_cache(shape, network.dtype) for index in layers}
    for span in (range(half), range(half, half + half - 1), range(2 * half - 1, 2 * half)):
        count, positions = len(span), indices(*span, *span)
        sequences = Sequences(indices(count, count), indices(span.stop, span.stop), indices(0, 1), indices(0, 1))
        slots, rows = indices(*span, *(block_size + index for index in span)), indices(count - 1, 2 * count - 1)
        batch = ForwardBatch(
            ids[:, span.start : span.stop].flatten().int(), positions, slots, sequences, rows, positions
        )
        hidden = network.forward(batch, caches, layers)
    got = network.logits(hidden)[:, : expected.shape[1]].float()
    spread = (expected - expected.mean(1, keepdim=True)).norm()
    exact = network.dtype == torch.float32 and not network.quantized
    if not (got - expected).norm() <= spread * (1e-3 if exact else 0.25):
        raise UnsupportedError("on paged attention it does not give its own logits")
