"""Each instruction set on the weights of block formats."""

from dataclasses import replace

import pytest
import torch

from tests.support.cpu_ops import REFERENCE, SPANS, close, ints, open_ops
from tests.support.ggml import random_blocks
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import NVFP4, Codes, Coding, sides_near
from tokenloom_worker.ops.cpu.device import cpu_traits
from tokenloom_worker.ops.interface import Experts, ExpertWeight, Routes
from tokenloom_worker.ops.reference.experts import mix_experts
from tokenloom_worker.ops.scale_search import searched_coding
from tokenloom_worker.weights.formats import ggml_blocks

TYPES = {name: coding for name, coding in ggml_blocks.CODINGS.items() if coding.blocked}
CODINGS = TYPES | {"NVFP4 with a global scale": NVFP4, "Q4_K by 128": replace(TYPES["Q4_K"], super_group=128)}
CODINGS |= {f"int4 at {bits} bits": searched_coding(bits, None) for bits in (4, 5)}
every_coding = pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)


def random_codes(coding, outputs, depth):
    return Inputs(Probe(torch.float32, 6, 2, 80, 20, 512), torch.device("cpu"), torch.float32).codes(
        coding, outputs, depth
    )


@pytest.mark.parametrize("name", TYPES)
def test_lookups_and_products_have_the_values_that_the_gguf_package_gives(ops, name):
    rows, weights = random_blocks(name, 37, 512)
    codes = ggml_blocks.decode(name, rows)
    assert torch.equal(ops.coded_embed(ints(*range(37)), ops.pack_codes(codes)), weights)
    x = torch.randint(-127, 128, (5, 512)).float()
    x[:, ::32] = 127  # so that rounding changes nothing
    expected = (x.double() @ weights.double().T).float()
    for rounding in (None, SPANS):
        matrix = ops.pack_codes(replace(codes, coding=replace(codes.coding, rounding=rounding)))
        torch.testing.assert_close(ops.coded_linear(x, matrix), expected, rtol=0, atol=1e-5 * expected.abs().max())


@every_coding
def test_a_matmul_matches_its_reference_and_gives_a_row_the_same_bits_in_any_batch(ops, path, coding):
    alone = open_ops(path, 1)
    for width, depth, gated, rounding, count in [
        (7, 33, 1, SPANS, 99),
        (130, 1140, 0, SPANS, 14),
        (70, 300, 1, None, 6),
    ]:
        x, residual, outputs = torch.randn(count, depth) * 3, torch.randn(count, width), width * (1 + gated)
        codes, bias = random_codes(replace(coding, rounding=rounding), outputs, depth), torch.randn(outputs)
        matrix, plain = (each.pack_codes(codes, bias, bool(gated)) for each in (ops, REFERENCE))
        assert matrix.nbytes == cpu_traits(path).packing.nbytes(outputs, depth, gated, coding)
        activation = ("none", "silu")[gated]
        whole = ops.coded_linear(x, matrix, activation, residual)
        close(whole, REFERENCE.coded_linear(x, plain, activation, residual), 5e-4)
        for rows, runner in [(0, ops), (1, ops), (1, alone), (2, alone), (3, ops), (4, alone), (5, ops)]:
            part = slice(count - rows, count)
            assert torch.equal(runner.coded_linear(x[part], matrix, activation, residual[part]), whole[part])


@every_coding
def test_the_largest_codes_and_inputs_overflow_no_sum(ops, coding):
    every_code = torch.arange(2**coding.bits, dtype=torch.uint8)[:, None].repeat(1, 64)
    sides = sides_near(coding, torch.ones(len(every_code), coding.groups(64)))
    codes = Codes(replace(coding, rounding=SPANS), every_code, **sides)
    x = torch.tensor([[1.0, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [-1, -1, 1, 1], [1, 1, 0, 0]]).repeat(1, 16)
    matrix, expected = ops.pack_codes(codes), x @ codes.widen().T
    close(ops.coded_linear(x, matrix), expected, 1e-3)
    close(ops.coded_linear(x[:3], matrix), expected[:3], 1e-3)


def test_experts_of_two_block_formats_match_their_dense_matmuls(ops):
    def group(name, outputs, depth, gated):
        coding = replace(TYPES[name], rounding=SPANS)
        matrices = [ops.pack_codes(random_codes(coding, outputs, depth), gated=gated) for _ in range(4)]
        return ops.group_experts([ExpertWeight(matrix) for matrix in matrices])

    experts = Experts(group("IQ4_XS", 128, 288, True), group("Q5_K", 288, 64, False), "silu", True, 0)
    for rows in (1, 19):
        x, routes = torch.randn(rows, 288), Routes(torch.rand(rows, 4).argsort()[:, :2].int(), torch.rand(rows, 2))
        close(ops.mix_experts(x, routes, experts), mix_experts(ops, x, routes, experts, None), 1e-5)


def test_a_block_format_without_a_kernel_is_refused(ops):
    matrix = ops.pack_codes(random_codes(Coding(6, group=32, scale_dtype=torch.int8), 8, 64))
    with pytest.raises(ValueError, match="no CPU kernel reads this block format"):
        ops.coded_linear(torch.zeros(1, 64), matrix)


def test_joining_puts_columns_side_by_side_in_a_recording_too(ops):
    parts = (torch.randn(5, 3), torch.randn(5, 40), torch.randn(5, 1))
    assert torch.equal(ops.join(parts), torch.cat(parts, 1))
    fewer = tuple(part[:2] for part in parts)
    assert torch.equal(ops.record(ops.join, parts)(fewer), torch.cat(fewer, 1))
