"""Rotates a token's queries and keys, and writes its keys and values to the cache, in one pass.

A program takes some consecutive heads of one row of [queries | keys | values]. The cache is
[blocks, KV heads, block size, head size], contiguous. An 8-bit key is first rounded to the activations' type.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_worker.ops.cuda.kernels.eight_bits import as_stored, magnitude, narrow, step_for
from tokenloom_worker.ops.interface import LayerCache

_ELEMENTS = 1024  # for each program


@triton.jit(do_not_specialize=["positions", "slots"])
def _rotary(
    qkv: tl.tensor,
    positions: tl.tensor,  # or None
    slots: tl.tensor,  # or None, and then KV_HEADS is 0
    table: tl.tensor,  # or None
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    token_scales: tl.tensor,  # or None
    static_scales: tl.tensor,  # or None
    stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,  # of the part that rotates
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    E4M3: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    inside = (heads < HEADS + 2 * KV_HEADS) & (columns < SIZE)
    source = qkv + row * stride + heads * SIZE
    x = tl.load(source + columns, inside, 0.0)
    if table is not None:
        turning = columns < 2 * HALF
        position = row if positions is None else tl.load(positions + row).to(tl.int64)
        angles = table + position * (2 * HALF) + columns % HALF
        cos, sin = tl.load(angles, turning, 0.0), tl.load(angles + HALF, turning, 0.0)
        partner = tl.load(source + (columns + HALF) % (2 * HALF), inside & turning, 0.0).to(tl.float32)
        turned = x.to(tl.float32) * cos + partner * tl.where(columns < HALF, -sin, sin)
        x = tl.where(turning & (heads < HEADS + KV_HEADS), turned.to(x.dtype), x)

    tl.store(queries + (row * HEADS + heads) * SIZE + columns, x, inside & (heads < HEADS))
    if slots is not None:
        slot = tl.load(slots + row).to(tl.int64)
        page = slot // BLOCK_SIZE * KV_HEADS + heads % KV_HEADS  # KV_HEADS divides HEADS
        cached = (page * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE + columns
        kept, part = (heads >= HEADS) & (heads < HEADS + 2 * KV_HEADS), (heads - HEADS) // KV_HEADS
        if static_scales is not None:
            x = narrow(
                x.to(tl.float32), tl.load(static_scales + (heads - HEADS) * SIZE + columns, inside & kept, 1.0), E4M3
            )
        if token_scales is not None:
            step = step_for(tl.max(magnitude(x.to(tl.float32)), 1, keep_dims=True), E4M3)
            tl.store(token_scales + (page * 2 + part) * BLOCK_SIZE + slot % BLOCK_SIZE, step, kept)
            x = narrow(x.to(tl.float32), step, E4M3)
        tl.store(keys + cached, x, inside & kept & (part == 0))
        tl.store(values + cached, x, inside & (part == 1))


def rotary(
    qkv: Tensor, positions: Tensor | None, slots: Tensor | None, table: Tensor | None, cache: LayerCache
) -> Tensor:
    _, kv_heads, block_size, size = cache.keys.shape
    kv_heads = 0 if slots is None else kv_heads
    all_heads, padded = qkv.shape[1] // size, triton.next_power_of_2(size)
    heads, tile_heads = all_heads - 2 * kv_heads, max(_ELEMENTS // padded, 1)
    queries = torch.empty((len(qkv), heads * size), dtype=qkv.dtype, device=qkv.device)
    _rotary[len(qkv), triton.cdiv(all_heads, tile_heads)](
        *(qkv, positions, slots, table, queries, as_stored(cache.keys), as_stored(cache.values)),
        *(cache.token_scales, cache.static_scales, qkv.stride(0)),
        *(heads, kv_heads, size, 0 if table is None else table.shape[1] // 2, block_size, tile_heads, padded),
        cache.keys.dtype == torch.float8_e4m3fn,
    )
    return queries
