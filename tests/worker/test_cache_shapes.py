"""Layers whose caches differ in shape share one pool of blocks, and never each other's memory."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from tests.support.engines import engine_for
from tokenloom_worker.kv_cache.groups import group_layers
from tokenloom_worker.kv_cache.spec import CacheSpec, SharedCache, StateSpec
from tokenloom_worker.memory.needs import Rank
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.runner.caches import Caches
from tokenloom_worker.scheduling.plan import Limits


def gemma_4(layers, period, window, heads, full_heads):
    return [
        CacheSpec(heads, 256, window) if (layer + 1) % period else CacheSpec(full_heads, 512) for layer in range(layers)
    ]


@pytest.mark.parametrize(
    "caches",
    [gemma_4(15, 5, 512, 1, 1), gemma_4(24, 6, 512, 2, 2), gemma_4(30, 6, 1024, 8, 2), gemma_4(60, 6, 1024, 16, 4)],
    ids=["E2B", "E4B", "26B", "31B"],
)
def test_with_gemma_4s_layers_a_long_request_holds_little_more_than_its_layers_read(caches):
    groups, length = group_layers(caches, 131072, [range(len(caches))]), 32768
    block = 16 * sum(tensor.elements for tensor in groups.tensors(caches, range(len(caches))))
    read = sum(2 * cache.width * (cache.window or length) for cache in caches)
    assert read <= groups.most_blocks(length, 16, chunk=1) * block <= 1.25 * read


@pytest.fixture(scope="module")
def device(tiny):
    return engine_for(tiny).runner.stage.device


@pytest.mark.parametrize("seed", range(30))
def test_no_two_layers_or_blocks_overlap_and_the_plan_counts_every_byte(device, seed):
    draw, blocks = random.Random(seed), 5
    dtype = draw.choice([torch.float32, torch.int8])
    shapes = draw.sample([(1, 16), (2, 8), (4, 8), (1, 32), (2, 32), (3, 8)], 2)
    kinds = [CacheSpec(*shapes[0]), *[CacheSpec(*shapes[1], 8)] * 3, CacheSpec(1, 24, latent=16), StateSpec(((3, 5),))]
    specs = [kinds[0], *draw.choices(kinds[: draw.choice([4, 6])], k=11), SharedCache(0)]
    groups = group_layers(specs, 4096, [layers := range(len(specs))])
    memory = Caches(specs, layers, Limits(blocks, 16, 64, 64, 1, 0, groups, 3), dtype, {}, device)
    assert memory.by_layer[12] is memory.by_layer[0]

    owners = [draw.randrange(len(groups)) for _ in range(blocks)]
    parts = []
    for layer, block in itertools.product(layers, range(blocks)):
        if groups.of_layer[layer] == owners[block]:
            cache, at = memory.by_layer[layer], block * groups.stride(owners[block])
            assert cache.keys.shape[1:] == (specs[layer].kv_heads, 16, specs[layer].head_size)
            parts += [(block, part[at]) for part in cache.by_block]
    for part in memory.by_block:
        part.zero_()
    for block, part in parts:
        part += block + 1
    assert all((part == block + 1).all() for block, part in parts)
    for part, block in itertools.product(memory.by_block, range(blocks)):  # so swapping a block moves all of it
        assert set(part[block].unique().tolist()) <= {0, block + 1}

    model, options = SimpleNamespace(shard=SimpleNamespace(layers=layers)), SimpleNamespace(block_size=16)
    rank = Rank(options, model, None, dtype, SimpleNamespace(cache=CacheKind(dtype)), device)
    vars(rank).update(caches=specs, groups=groups, drafter=None)
    assert rank.block_bytes * blocks == sum(part.nbytes for part in memory.by_block)
    assert rank.state_bytes * 3 == sum(part.nbytes for part in memory.by_slot)
