"""The matrix unit's kernels, which multiply in bfloat16, against floats and against themselves in other batches."""

import itertools
import math

import pytest
import torch

from tests.support.cpu_ops import REFERENCE, close, ints, open_ops
from tests.support.instruction_sets import MATRIX_UNITS
from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe, Sizes
from tokenloom_worker.ops.checks.trials import failing_ops
from tokenloom_worker.ops.codes import BFLOAT16, SPLIT, Coding, Rounding
from tokenloom_worker.ops.interface import AttentionRule

pytestmark = pytest.mark.parametrize("path", MATRIX_UNITS)

EXACT = [Coding(8, rounding=SPLIT), Coding(8, zeros=True, rounding=BFLOAT16), Coding(8, "e4m3", rounding=BFLOAT16)]
EXACT += [Coding(8, rounding=Rounding()), Coding(8, rounding=Rounding(steps="static"))]
ROUNDED = [
    Coding(4, group=32, scale_dtype=torch.float16, rounding=BFLOAT16),
    Coding(4, group=128, scale_dtype=torch.bfloat16, zeros=True, rounding=BFLOAT16),
    Coding(4, rounding=BFLOAT16),
    Coding(4, "nf4", group=64, rounding=BFLOAT16),
    Coding(8, group=96, zeros=True, rounding=BFLOAT16),
    Coding(8, "e4m3", group=128, rounding=BFLOAT16),
]
HEIGHTS = (0, 1, 2, 15, 16, 17, 32, 33, 49)


@pytest.fixture
def ops(path):
    return open_ops(path, 3, rounds=True)


def given(*codings):
    probe = Probe(torch.bfloat16, 6, 2, 96, 20, 512, Sizes(depth=832), codings=codings)
    return Inputs(probe, torch.device("cpu"), torch.float32)


def test_the_start_up_check_passes(ops):
    assert failing_ops(ops, REFERENCE, given(EXACT[0], ROUNDED[1]), 1e-2) == []


@pytest.mark.parametrize(
    ("rows", "width", "depth", "gated"),
    [(70, 1, 32, False), (70, 7, 288, True), (1100, 70, 96, False), (70, 900, 1216, False), (200, 40, 3360, True)],
)
def test_a_matmul_rounds_only_its_inputs_and_gives_a_row_the_same_bits_in_any_batch(
    ops, path, rows, width, depth, gated
):
    x, residual, outputs = torch.randn(rows, depth), torch.randn(rows, width), width * (1 + gated)
    weight, bias = (torch.randn(outputs, depth) / depth**0.5).bfloat16(), torch.randn(outputs)
    matrix, activation, alone = ops.pack(weight, bias, gated), ("none", "silu")[gated], open_ops(path, 1, rounds=True)
    whole = ops.linear(x, matrix, activation, residual)
    close(whole, REFERENCE.linear(x.bfloat16().float(), REFERENCE.pack(weight, bias, gated), activation, residual))
    for height, runner in zip(HEIGHTS, itertools.cycle((ops, alone))):
        part = slice(21, 21 + height)
        assert torch.equal(runner.linear(x[part], matrix, activation, residual[part]), whole[part])


@pytest.mark.parametrize("coding", EXACT + ROUNDED, ids=str)
@pytest.mark.parametrize(("width", "depth", "gated"), [(1, 5, False), (50, 200, True), (70, 1300, False)])
def test_a_quantized_matmul_matches_its_reference_and_gives_a_row_the_same_bits_in_any_batch(
    ops, coding, width, depth, gated
):
    x, residual, outputs = torch.randn(70, depth), torch.randn(70, width), width * (1 + gated)
    weight, activation = (given().codes(coding, outputs, depth), torch.randn(outputs), gated), ("none", "gelu")[gated]
    matrix = ops.pack_codes(*weight)
    whole, expected = (
        ops.coded_linear(x, matrix, activation, residual),
        REFERENCE.coded_linear(x, REFERENCE.pack_codes(*weight), activation, residual),
    )
    assert (whole - expected).norm() < (2e-5 if coding in EXACT else 5e-3) * expected.norm()
    for height in HEIGHTS:
        part = slice(21, 21 + height)
        assert torch.equal(ops.coded_linear(x[part], matrix, activation, residual[part]), whole[part])


@pytest.mark.parametrize("coding", ROUNDED, ids=str)
def test_quantized_weights_come_within_their_last_bit_and_do_not_shrink(ops, coding):
    codes = given().codes(coding, 256, 256)
    got, exact = ops.coded_linear(torch.eye(256), ops.pack_codes(codes)).T, codes.widen()
    assert ((got - exact).abs() <= exact.abs() * 2**-7 * 0.75 + exact.abs().max() * 2**-22).all()
    assert abs(got.abs().sum() / exact.abs().sum() - 1) < 5e-4


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_shows_in_its_own_row_alone(ops, value):
    x = torch.randn(3, 64)
    x[1, 40] = value
    assert ops.linear(x, ops.pack(torch.randn(4, 64).bfloat16())).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("dtype", "depth", "rounds"), [(torch.float32, 64, True), (torch.bfloat16, 70, True), (torch.bfloat16, 64, False)]
)
def test_other_types_and_ragged_depths_stay_floats_and_so_does_all_if_asked(path, dtype, depth, rounds):
    ops, x, weight = open_ops(path, 1, rounds), torch.randn(3, depth), torch.randn(5, depth).to(dtype)
    close(ops.linear(x, ops.pack(weight)), x @ weight.float().T)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "length"),
    [(6, 2, 64, 16, 600), (2, 2, 96, 48, 300), (8, 1, 128, 32, 150), (100, 1, 32, 16, 70), (1, 1, 512, 16, 280)],
)
@pytest.mark.parametrize(("window", "alibi", "cap"), [(None, False, None), (1, False, None), (70, True, 5.0)])
def test_attention_matches_its_reference_and_gives_a_token_the_same_bits_in_any_chunk(
    ops, path, heads, kv_heads, size, block_size, length, window, alibi, cap
):
    rule = AttentionRule(size**-0.5, window, torch.rand(heads) / 8 if alibi else None, cap)
    cache = ops.allocate_cache((40, kv_heads, block_size, size), torch.bfloat16)
    cache.keys.fill_(math.nan)  # unused slots must never reach a result
    cache.values.fill_(math.nan)
    blocks, positions = torch.randperm(40).int(), torch.arange(length, dtype=torch.int32)
    slots = blocks[positions // block_size] * block_size + positions % block_size
    queries = ops.rotary(torch.randn(length, (heads + 2 * kv_heads) * size) * 1.5, positions, slots, None, cache)

    everything = Sequences(ints(length), ints(length), ints(0), blocks)
    whole, expected = (
        ops.attention(queries, cache, everything, rule),
        REFERENCE.attention(queries, cache, everything, rule),
    )
    assert ((whole - expected).norm(dim=1) < 2e-2 * expected.norm(dim=1)).all()
    ends = [end for end in (1, 2, 5, 31, 32, 33, 63, 64, 65, 69, 255, 256, 257, 270, 513) if end < length - 1]
    ends += [length - 1, length]
    counts = [end - start for start, end in itertools.pairwise([0, *ends])]
    chunks = Sequences(ints(*counts), ints(*ends), ints(*[0] * len(counts)), blocks)
    for threads in (1, 19):  # the larger pool shares a token's keys
        assert torch.equal(open_ops(path, threads, rounds=True).attention(queries, cache, chunks, rule), whole)
    # A token that overflowed leaves those before it alone, whose blocks other requests may share.
    cache.values[blocks[66 // block_size], :, 66 % block_size, -1] = math.inf
    spoiled = ops.attention(queries, cache, everything, rule)
    assert torch.equal(spoiled[:66], whole[:66])
    assert not spoiled[66].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size", "window"), [(6, 2, 64, 16, None), (2, 2, 96, 48, 70)]
)
def test_attention_takes_an_8_bit_cache(ops, path, dtype, static, heads, kv_heads, size, block_size, window):
    length, rule = 300, AttentionRule(size**-0.5, window)
    steps = (torch.rand(2, kv_heads, size) + 1) / 30 if static else None
    cache = ops.allocate_cache((20, kv_heads, block_size, size), dtype, steps)
    for stored in cache.by_block:  # unused slots must never reach a result
        stored.view(torch.uint8).fill_(255)
    blocks, positions = torch.randperm(20).int(), torch.arange(length, dtype=torch.int32)
    slots = blocks[positions // block_size] * block_size + positions % block_size
    qkv = torch.randn(length, (heads + 2 * kv_heads) * size)
    qkv[-1, -1] = math.inf  # the last token's value, which no other token may see
    queries = ops.rotary(qkv, positions, slots, None, cache)

    everything, earlier = (Sequences(ints(count), ints(count), ints(0), blocks) for count in (length, length - 1))
    whole = ops.attention(queries, cache, everything, rule)[:-1]
    expected = REFERENCE.attention(queries[:-1], cache, earlier, rule)
    errors = (whole - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2e-2
    assert errors.mean() > 1e-4  # so it ran in bfloat16
    ends = [1, 2, 31, 33, 64, 65, 255, 256, 257, length - 1]
    counts = [end - start for start, end in itertools.pairwise([0, *ends])]
    chunks = Sequences(ints(*counts), ints(*ends), ints(*[0] * len(counts)), blocks)
    assert torch.equal(open_ops(path, 19, rounds=True).attention(queries[:-1], cache, chunks, rule), whole)


def test_a_machine_without_the_unit_refuses_its_rounding(path):
    ops = open_ops("portable", 1)
    with pytest.raises(ValueError, match="needs a matrix unit"):
        ops.coded_linear(torch.randn(1, 32), ops.pack_codes(given().codes(EXACT[0], 1, 32)))
