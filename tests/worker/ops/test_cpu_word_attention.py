"""Attention over an int16 cache, against floats and against itself in other batches."""

import itertools
import math

import pytest
import torch

from tests.support.checkpoints import save_tiny
from tests.support.cpu_ops import REFERENCE, ints, open_ops
from tests.support.engines import engine_for
from tests.support.instruction_sets import RUNNABLE
from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.checks.trials import failing_ops
from tokenloom_worker.ops.interface import AttentionRule, CacheKind

pytestmark = pytest.mark.skipif("avx2" not in RUNNABLE, reason="only the AVX2 kernels have it")

BLOCKS = 40


@pytest.fixture
def ops():
    return open_ops("avx2", 3)


def filled(ops, queries, keys, values, dtype=torch.int16, block_size=16):
    """From [tokens, heads, head size] each: the queries as rows, their cache and its block table."""
    cache = ops.allocate_cache((BLOCKS, keys.shape[1], block_size, keys.shape[2]), dtype)
    if dtype == torch.int16:  # unused slots must never reach a result
        cache.keys.fill_(-32768)
        cache.values.fill_(-32768)
        cache.token_scales.fill_(math.nan)
    blocks, positions = torch.randperm(BLOCKS).int(), torch.arange(len(keys), dtype=torch.int32)
    slots = blocks[positions // block_size] * block_size + positions % block_size
    return ops.rotary(torch.cat([queries, keys, values], 1).flatten(1), positions, slots, None, cache), cache, blocks


def attend(ops, queries, keys, values, rule, dtype=torch.int16):
    rows, cache, blocks = filled(ops, queries, keys, values, dtype)
    return ops.attention(rows, cache, Sequences(ints(len(rows)), ints(len(rows)), ints(0), blocks), rule)


def errors(got, expected):
    return (got - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("size", [16, 64, 80, 256, 576])
def test_the_start_up_check_passes(ops, size):
    probe = Probe(torch.bfloat16, 6, 2, size, 16, 512, narrow_cache=CacheKind(torch.int16), sinks=True, capped=True)
    inputs = Inputs(probe, torch.device("cpu"), torch.float32)
    assert failing_ops(ops, REFERENCE, inputs, 1e-3, only={"rotary", "attention"}) == []


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "length"),
    [(6, 2, 64, 16, 600), (2, 2, 80, 48, 300), (8, 1, 128, 32, 150), (100, 1, 16, 16, 70), (1, 1, 512, 16, 280)],
)
@pytest.mark.parametrize(("window", "extras"), [(None, False), (1, False), (70, True)])
def test_it_matches_floats_and_gives_a_token_the_same_bits_in_any_chunk(
    ops, heads, kv_heads, size, block_size, length, window, extras
):
    rule = AttentionRule(size**-0.5, window, *((torch.rand(heads) / 8, 5.0, torch.randn(heads)) if extras else ()))
    given = [torch.randn(length, count, size) * 1.5 for count in (heads, kv_heads, kv_heads)]
    queries, cache, blocks = filled(ops, *given, block_size=block_size)
    whole = ops.attention(queries, cache, Sequences(ints(length), ints(length), ints(0), blocks), rule)
    assert errors(whole, attend(REFERENCE, *given, rule, torch.float32)).max() < 2e-3

    ends = [end for end in (1, 2, 5, 17, 30, 63, 64, 65, 69, 255, 256, 257, 270, 513) if end < length - 1]
    ends += [length - 1, length]
    counts = [end - start for start, end in itertools.pairwise([0, *ends])]
    chunks = Sequences(ints(*counts), ints(*ends), ints(*[0] * len(counts)), blocks)
    for threads in (1, 19):  # the larger pool shares a token's keys
        assert torch.equal(open_ops("avx2", threads).attention(queries, cache, chunks, rule), whole)


def with_a_sink(queries, keys, values):
    """The first token takes nearly all of the weight, and has a tiny value."""
    queries[..., 0], keys[..., 0] = 8.0, 0.0
    keys[0, :, 0] = 9.0
    values[0] /= 100


def with_biases(queries, keys, values):
    queries[..., :2] += 20
    keys[..., :2] += 100


def with_uneven_tokens(queries, keys, values):
    values *= 10 ** (torch.rand(len(values), 1, 1) * 6 - 3)
    values[5::7] = 0


def with_an_outlier_channel(queries, keys, values):
    keys[..., 3] *= 10
    values[..., 3] *= 30


@pytest.mark.parametrize(
    "change", [lambda *_: None, with_a_sink, with_biases, with_uneven_tokens, with_an_outlier_channel]
)
def test_it_is_closer_to_floats_than_a_bfloat16_cache_is(ops, change):
    given, rule = [torch.randn(400, count, 64) for count in (4, 2, 2)], AttentionRule(1 / 8)
    change(*given)
    exact = attend(REFERENCE, *given, rule, torch.float32)
    words, halves = (errors(attend(ops, *given, rule, dtype), exact) for dtype in (torch.int16, torch.bfloat16))
    assert words.mean() < halves.mean() / 2


def test_the_largest_sums_do_not_wrap_around(ops):
    """Each query is parallel to every key, all weights are the largest, and so are all values."""
    same, values = torch.ones(130, 1, 64), torch.full((130, 1, 64), -4095.0)
    same[:, :, 1:] = 0
    for direction in (same, torch.ones_like(same)):
        got = attend(ops, direction, direction, values, AttentionRule(1.0, sinks=direction[0].square().sum(1)))
        counts = torch.arange(1.0, 131)[:, None]  # the sink weighs as much as one key
        torch.testing.assert_close(got, values[:, 0] * counts / (counts + 1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_shows_and_leaves_earlier_tokens_alone(ops, part, value):
    given, rule = [torch.randn(100, 1, 32) for _ in range(3)], AttentionRule(0.2)
    whole = attend(ops, *given, rule)
    given[part][66, 0, -1] = value
    spoiled = attend(ops, *given, rule)
    assert torch.equal(spoiled[:66], whole[:66])
    assert spoiled[66].isnan().all()
    assert torch.equal(spoiled[67:], whole[67:]) if part == 0 else spoiled[67:].isnan().all()


@pytest.mark.parametrize(("path", "size"), [("portable", 32), ("avx2", 24)])
def test_other_kernels_and_ragged_heads_refuse_it(path, size):
    with pytest.raises(ValueError, match="an int16 cache needs"):
        filled(open_ops(path, 1), *[torch.ones(1, 1, size)] * 3)


@pytest.mark.parametrize(
    ("kernels", "head_size", "options", "expected"),
    [
        ("avx2", 16, {}, torch.int16),
        ("avx2", 24, {}, torch.bfloat16),
        ("portable", 16, {}, torch.bfloat16),
        ("avx2", 16, {"dtype": "float16"}, torch.float16),
        ("avx2", 16, {"activation_rounding": "off"}, torch.bfloat16),
        ("avx2", 16, {"kv_cache_dtype": "int8"}, torch.int8),
    ],
)
def test_a_worker_takes_it_in_place_of_bfloat16(tmp_path, monkeypatch, kernels, head_size, options, expected):
    monkeypatch.setenv("TOKENLOOM_CPU_KERNELS", kernels)
    save_tiny(tmp_path, "llama", head_dim=head_size)
    engine = engine_for(tmp_path, **{"dtype": "bfloat16"} | options)
    assert {cache.keys.dtype for cache in engine.runner.stage.cache_tensors} == {expected}
    assert not engine.fallbacks
