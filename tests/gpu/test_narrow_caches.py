"""The rotary kernel writes 8-bit caches, and the attention kernel reads them."""

import pytest
import torch

from tests.support.kernel_kit import Kit, check_attention
from tokenloom_worker.ops.codes import LARGEST
from tokenloom_worker.ops.interface import CacheKind

KINDS = {
    f"{'static' if static else 'dynamic'} {name}": CacheKind(dtype, static)
    for name, dtype in [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)]
    for static in (False, True)
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@every_kind
@pytest.mark.parametrize(("heads", "kv_heads", "size", "block_size"), [(9, 3, 64, 16), (2, 2, 20, 64)])
def test_rotary_writes_the_references_codes_and_steps_and_only_to_its_slots(
    kit, kind, heads, kv_heads, size, block_size
):
    kit.narrow_cache, kit.block_size = kind, block_size
    ops, qkv = kit.ops(), kit.rows(4, (heads + 2 * kv_heads) * size)
    qkv[2] = 0
    rest = (kit.ints([8, 0, 3, 3]), kit.ints([17, 3 * block_size - 1, 0, 16]), kit.floats(9, 10).bfloat16().float())
    ours, theirs = (kit.cache(each, 3, kv_heads, size) for each in (ops, kit.reference))
    kit.close(ops.rotary(qkv, *rest, ours), kit.reference.rotary(qkv, *rest, theirs))
    for got, expected in zip(ours.by_block, theirs.by_block, strict=True):
        assert ((got.float() - expected.float()).abs() > 1e-6).float().mean() < 1e-3  # ties aside
        assert torch.equal(got.float().isnan(), expected.float().isnan())


@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn])
def test_every_float16_rounds_as_torch_rounds_it(place, stored):
    kit, largest = Kit(place, torch.float16), LARGEST[stored]
    values = torch.arange(1 << 16).short().view(torch.float16).nan_to_num(0).view(-1, 1024)
    cache = kit.ops().allocate_cache((4, 1, 16, 1024), stored, torch.ones(2, 1, 1024))
    kit.ops().rotary(values.repeat(1, 3).to(place), None, kit.ints(range(64)), None, cache)
    clamped = values.float().clamp(-largest, largest)
    expected = clamped.to(stored) if stored.is_floating_point else clamped.round()
    assert torch.equal(cache.values.cpu().float().view(-1, 1024), expected.float())


@every_kind
@pytest.mark.parametrize(("heads", "kv_heads", "size", "block_size"), [(6, 2, 64, 16), (3, 1, 20, 128)])
def test_attention_reads_them_in_a_mixed_batch(kit, kind, heads, kv_heads, size, block_size):
    kit.narrow_cache, kit.block_size = kind, block_size
    check_attention(kit, heads, kv_heads, size, [(1, 1), (45, 70), (1, 257), (3, 65)], window=200, alibi=True)


@every_kind
@pytest.mark.parametrize("magnitude", [2.0**-9, 2.0**12])
def test_float16_holds_tiny_and_huge_keys_and_values(place, kind, magnitude):
    kit = Kit(place, torch.float16)
    kit.narrow_cache, kit.magnitude = kind, magnitude
    check_attention(kit, 2, 1, 64, [(5, 70), (1, 100)])


@pytest.mark.parametrize("block_size", [32, 256])
def test_plain_attention_follows_the_block_size(kit, block_size):
    kit.block_size = block_size
    check_attention(kit, 2, 1, 64, [(1, 600), (20, 270), (1, 256)])
