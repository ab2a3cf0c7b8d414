"""Each instruction set on quantized weights and 8-bit caches."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from tests.support.cpu_ops import CODINGS, REFERENCE, SPANS, close, ints, open_ops
from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.checks.trials import TRIALS, failing_ops
from tokenloom_worker.ops.codes import FINE, RUNS, Codes, Coding, Rounding
from tokenloom_worker.ops.cpu.device import cpu_traits
from tokenloom_worker.ops.interface import AttentionRule, CacheKind

FP8 = torch.float8_e4m3fn
CACHES = [CacheKind(dtype, static) for dtype in (torch.int8, FP8) for static in (False, True)]
PROBE = Probe(torch.float32, 6, 2, 80, 20, 512)
every_coding = pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)
every_cache = pytest.mark.parametrize("kind", CACHES, ids=str)


def inputs(probe=PROBE):
    return Inputs(probe, torch.device("cpu"), torch.float32)


@every_cache
def test_the_start_up_check_passes(ops, kind, monkeypatch):
    for name in TRIALS.keys() - {"coded_embed", "coded_linear", "remap", "rotary", "attention"}:
        monkeypatch.delitem(TRIALS, name)
    codings = tuple(CODINGS.values())[CACHES.index(kind) :: len(CACHES)]
    assert failing_ops(ops, REFERENCE, inputs(replace(PROBE, narrow_cache=kind, codings=codings)), 1e-4) == []


@every_coding
def test_a_matmul_matches_its_reference_and_gives_a_row_the_same_bits_in_any_batch(ops, path, coding):
    alone = open_ops(path, 1)
    for width, depth, gated in [(1, 1, False), (7, 33, True), (300, 130, False), (40, 3302, True)]:
        x, residual, outputs = torch.randn(110, depth) * 3, torch.randn(110, width), width * (1 + gated)
        codes, bias, activation = inputs().codes(coding, outputs, depth), torch.randn(outputs), ("none", "silu")[gated]
        matrix = ops.pack_codes(codes, bias, gated)
        assert matrix.nbytes == cpu_traits(path).packing.nbytes(outputs, depth, gated, coding)
        whole = ops.coded_linear(x, matrix, activation, residual)
        close(whole, REFERENCE.coded_linear(x, REFERENCE.pack_codes(codes, bias, gated), activation, residual), 5e-4)
        for rows, runner in itertools.product((0, 1, 2, 3, 4, 5, 12, 13), (ops, alone)):
            part = slice(90, 90 + rows)
            assert torch.equal(runner.coded_linear(x[part], matrix, activation, residual[part]), whole[part])


@every_coding
def test_a_lookup_gives_the_exact_weights(ops, coding):
    codes, ids = inputs().codes(coding, 70, 203), ints(*range(70))
    assert torch.equal(ops.coded_embed(ids, ops.pack_codes(codes)), codes.widen())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zero", [None, 0, 255])
@pytest.mark.parametrize("copies", [1, 8])  # few rows and many take different kernels
def test_the_largest_codes_and_inputs_overflow_no_sum(ops, bits, zero, copies):
    top, x = 2**bits - 1, torch.tensor([[127.0] * 4096, [-127.0] * 4096] * copies)
    zeros = None if zero is None else torch.full((2, 1), zero, dtype=torch.uint8)
    for rounding in [SPANS, FINE, RUNS, Rounding()] if bits == 8 and zero is None else [SPANS, FINE]:
        coding, stored = Coding(bits, zeros=zero is not None, rounding=rounding), torch.tensor([[0], [top]]).byte()
        got = ops.coded_linear(x, ops.pack_codes(Codes(coding, stored.repeat(1, 4096), torch.ones(2, 1), zeros)))
        levels = torch.tensor([0.0, top]) - (2 ** (bits - 1) if zero is None else zero)
        close(got, x[:, :1] * 4096 * levels, 1e-4 if rounding == RUNS else 1e-6)


@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_levels_of_a_codebook_overflow_no_sum(ops, rows):
    codes = Codes(Coding(4, "nf4", rounding=FINE), torch.tensor([[0], [15]]).byte().repeat(1, 64), torch.ones(2, 1))
    close(ops.coded_linear(torch.ones(rows, 64), ops.pack_codes(codes)), torch.tensor([[-64.0, 64]] * rows), 1e-6)


def test_fine_spans_lose_less_than_bfloat16_would(ops):
    codes, x = inputs().codes(Coding(4, "nf4", 64), 40, 256), torch.randn(9, 256) * torch.randn(256).exp()
    exact, coarse = x @ codes.widen().T, x.bfloat16().float() @ codes.widen().T
    got = ops.coded_linear(x, ops.pack_codes(replace(codes, coding=replace(codes.coding, rounding=FINE))))
    assert (got - exact).norm() < (coarse - exact).norm() / 4


@every_coding
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflow_shows_in_its_own_row_alone(ops, coding, value):
    x, matrix = torch.randn(3, 70), ops.pack_codes(inputs().codes(coding, 9, 70))
    x[0], x[1, 40] = 0, value
    assert ops.coded_linear(x, matrix).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("dtype", "largest"), [(torch.int8, 127), (FP8, 448)])
def test_values_enter_the_cache_rounded_as_torch_rounds_them_and_saturate(ops, dtype, largest):
    levels = torch.arange(256).byte().view(dtype).float().nan_to_num().sort().values
    values = torch.randn(16, 512) * 10 ** torch.linspace(-4, 3, 512)
    values[0, :511] = torch.cat([levels, (levels[1:] + levels[:-1]) / 2])
    cache, slots = ops.allocate_cache((1, 1, 16, 512), dtype, torch.ones(2, 1, 512)), ints(*range(16))
    ops.rotary(values.repeat(1, 3), slots, slots, None, cache)
    expected = values.clamp(-largest, largest)
    expected = expected.to(dtype).float() if dtype == FP8 else expected.round()
    assert torch.equal(cache.keys[0, 0].float(), expected)
    # A token that sees only itself gets its value back.
    seen = ops.attention(values, cache, Sequences(ints(16), ints(16), ints(0), ints(0)), AttentionRule(0.0, 1))
    assert torch.equal(seen, expected)


@every_cache
@pytest.mark.parametrize(("heads", "kv_heads", "size", "block_size"), [(9, 3, 64, 16), (2, 1, 20, 32)])
@pytest.mark.parametrize("window", [None, 70])
def test_attention_matches_its_reference_and_gives_a_token_the_same_bits_in_any_chunk(
    ops, kind, heads, kv_heads, size, block_size, window
):
    length, rule = 150, AttentionRule(size**-0.5, window)
    static = (torch.rand(2, kv_heads, size) + 1) / 30 if kind.static else None
    cache = ops.allocate_cache((20, kv_heads, block_size, size), kind.dtype, static)
    for stored in cache.by_block:  # unused slots must never reach a result
        stored.view(torch.uint8).fill_(255)
    blocks, positions = torch.randperm(20).int(), torch.arange(length, dtype=torch.int32)
    slots = blocks[positions // block_size] * block_size + positions % block_size
    qkv = torch.randn(length, (heads + 2 * kv_heads) * size)
    queries, everything = (
        ops.rotary(qkv, positions, slots, None, cache),
        Sequences(*ints(length, length, 0)[:, None], blocks),
    )

    whole = ops.attention(queries, cache, everything, rule)
    close(whole, REFERENCE.attention(queries, cache, everything, rule), 5e-5)
    exact = REFERENCE.allocate_cache(cache.keys.shape, torch.float32)
    REFERENCE.rotary(qkv, positions, slots, None, exact)
    assert (whole - REFERENCE.attention(queries, exact, everything, rule)).norm() < 0.06 * whole.norm()
    for ends in (range(1, length + 1), [2, 5, 63, 64, 65, 69, 127, 130, length]):
        counts = [end - start for start, end in itertools.pairwise([0, *ends])]
        chunks = Sequences(ints(*counts), ints(*ends), ints(*[0] * len(counts)), blocks)
        assert torch.equal(ops.attention(queries, cache, chunks, rule), whole)


def test_bad_shapes_and_codings_are_refused_before_any_kernel_runs(ops):
    matrix, x = ops.pack_codes(inputs().codes(CODINGS["4 bits on spans"], 5, 64)), torch.randn(2, 64)
    for change in ({"bits": 8}, {"group": 64}, {"levels": "nf4"}, {"rounding": Rounding()}):
        with pytest.raises(ValueError, match=r"not packed|needs"):
            ops.coded_linear(x, replace(matrix, coding=replace(matrix.coding, **change)))
    with pytest.raises(ValueError, match="not packed"):
        ops.coded_linear(torch.randn(2, 96), matrix)
    with pytest.raises(IndexError):
        ops.coded_embed(ints(5), matrix)
    cache = replace(ops.allocate_cache((1, 1, 16, 8), torch.int8), token_scales=None)
    with pytest.raises(ValueError, match="has steps"):
        ops.rotary(torch.randn(1, 24), None, ints(0), None, cache)
