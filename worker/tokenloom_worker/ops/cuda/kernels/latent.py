"""Joins each head's latent query with its rotated one, and writes the token's latent and rotary key to the cache.

A program takes one head of one row, and a last one takes the row's key. The cache is [blocks, 1, block size, latent
and rotary size], contiguous. In 8 bits the rotary key has the first of a token's two steps, and the latent the second.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.cuda.kernels.eight_bits import as_stored, magnitude, narrow, step_for
from tokenloom_worker.ops.interface import LayerCache


@triton.jit
def _narrowed(x: tl.tensor, step_at: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    step = step_for(tl.max(magnitude(x.to(tl.float32)), 0), E4M3)
    tl.store(step_at, step)
    return narrow(x.to(tl.float32), step, E4M3)


@triton.jit(do_not_specialize=["positions", "slots"])
def _latent_rotary(
    absorbed: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,  # or None
    slots: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    cached: tl.tensor,
    token_scales: tl.tensor,  # or None
    absorbed_stride: tl.tensor,
    queries_stride: tl.tensor,
    keys_stride: tl.tensor,
    HEADS: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    HALF: tl.constexpr,  # of the part that rotates
    BLOCK_SIZE: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    PADDED_ROTARY: tl.constexpr,
    E4M3: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels, columns = tl.arange(0, PADDED_LATENT), tl.arange(0, PADDED_ROTARY)
    if head < HEADS:
        kept = absorbed + row * absorbed_stride + head * LATENT
        source = queries + row * queries_stride + (head + 1) * QUERY_SIZE - 2 * HALF
    else:
        kept = keys + row * keys_stride
        source = kept + LATENT
    inside, turning = channels < LATENT, columns < 2 * HALF
    latent, x = tl.load(kept + channels, inside, 0.0), tl.load(source + columns, turning, 0.0)
    position = row if positions is None else tl.load(positions + row).to(tl.int64)
    angles = table + position * (2 * HALF) + columns % HALF
    cos, sin = tl.load(angles, turning, 0.0), tl.load(angles + HALF, turning, 0.0)
    partner = tl.load(source + (columns + HALF) % (2 * HALF), turning, 0.0).to(tl.float32)
    turned = (x.to(tl.float32) * cos + partner * tl.where(columns < HALF, -sin, sin)).to(x.dtype)

    if head < HEADS:
        query = out + (row * HEADS + head) * (LATENT + 2 * HALF)
        tl.store(query + channels, latent, inside)
        tl.store(query + LATENT + columns, turned, turning)
    else:
        slot = tl.load(slots + row).to(tl.int64)
        key = cached + slot * (LATENT + 2 * HALF)
        if token_scales is None:
            tl.store(key + channels, latent, inside)
            tl.store(key + LATENT + columns, turned, turning)
        else:
            steps = token_scales + slot // BLOCK_SIZE * (2 * BLOCK_SIZE) + slot % BLOCK_SIZE
            tl.store(key + channels, _narrowed(latent, steps + BLOCK_SIZE, E4M3), inside)
            tl.store(key + LATENT + columns, _narrowed(turned, steps, E4M3), turning)


def latent_rotary(
    absorbed: Tensor,
    queries: Tensor,
    keys: Tensor,
    positions: Tensor | None,
    slots: Tensor,
    table: Tensor,
    cache: LayerCache,
) -> Tensor:
    (_, _, block_size, size), latent = cache.keys.shape, cache.values.shape[3]
    heads = absorbed.shape[1] // latent
    out = keys.new_empty((len(keys), heads * size))
    _latent_rotary[len(keys), heads + 1](
        *(absorbed, queries, keys, positions, slots, table, out, as_stored(cache.keys), cache.token_scales),
        *(absorbed.stride(0), queries.stride(0), keys.stride(0)),
        *(heads, queries.shape[1] // heads, latent, (size - latent) // 2, block_size),
        *(triton.next_power_of_2(latent), triton.next_power_of_2(size - latent)),
        cache.keys.dtype == torch.float8_e4m3fn,
        num_warps=2,
    )
    return out
