"""The ops around latent attention in plain torch: a matrix for each head, and the rotation that fills the cache."""

import torch
from torch import Tensor

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.interface import HeadMatrices, LayerCache, Ops
from tokenloom_worker.ops.reference.codes import narrow
from tokenloom_worker.ops.reference.experts import multiply, site_of


def linear_heads(ops: Ops, x: Tensor, matrices: HeadMatrices, slots: Tensor | None, site: Site | None) -> Tensor:
    """One head at a time, on any device's dense ops."""
    weights, results = matrices.group.weights, []
    for head, (own, weight) in enumerate(zip(x.tensor_split(len(weights), dim=1), weights, strict=True)):
        y = multiply(ops, own := own[:, : matrices.inputs].contiguous(), weight)
        results.append(ops.adapt(y, own, slots, site_of(site, head)) if site and slots is not None else y)
    return torch.cat(results, dim=1)


def latent_rotary(
    absorbed: Tensor,
    queries: Tensor,
    keys: Tensor,
    positions: Tensor | None,
    slots: Tensor,
    table: Tensor,
    cache: LayerCache,
) -> Tensor:
    latent, block_size = cache.values.shape[3], cache.keys.shape[2]
    cos, sin = (table if positions is None else table[positions])[:, None].chunk(2, dim=2)

    def rotate(heads: Tensor) -> Tensor:
        first, second = heads[..., -table.shape[1] :].float().chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).to(heads.dtype)

    blocks, offsets = slots // block_size, slots % block_size
    parts = [(cache.keys[..., latent:], rotate(keys[:, None])), (cache.values, keys[:, None, :latent])]
    for part, (stored, new) in enumerate(parts):
        if cache.token_scales is None:
            stored[blocks, :, offsets] = new.to(stored.dtype)
            continue
        codes, steps = narrow(new.float(), stored.dtype, None)
        stored.view(torch.uint8)[blocks, :, offsets] = codes.view(torch.uint8)
        cache.token_scales[:, :, part][blocks, :, offsets] = steps[..., 0]
    by_head = torch.unflatten(absorbed, 1, (-1, latent))
    return torch.cat([by_head, rotate(torch.unflatten(queries, 1, (by_head.shape[1], -1)))], dim=2).flatten(1)
