"""The kernels for quantized weights, against the reference ops in float32."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.inline_ptx import run_ptx
from tests.support.kernel_kit import CODINGS, E4M3, HALF, Kit
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import CODEBOOKS, Codes, Remap
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.kernels.levels import reader
from tokenloom_worker.ops.cuda.matmuls import Method
from tokenloom_worker.ops.cuda.tiles import TORCH_MATMULS
from tokenloom_worker.ops.device import Claim
from tokenloom_worker.ops.registry import traits_of

every_coding = pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)


def inputs_of(kit):
    return Inputs(Probe(kit.dtype, 1, 1, 16, 0, 1), kit.place, kit.dtype)


def check_product(kit, coding, rows, width, depth, gated=False, activation="none", extras=False):
    ops, given = kit.ops(), inputs_of(kit)
    codes = given.codes(coding, width * (1 + gated), depth)
    bias = given.rows(len(codes.codes)).float().cpu() if extras else None
    x, residual = kit.rows(rows, depth).copy_(given.rows_for(codes, rows)), kit.rows(rows, width) if extras else None
    matrix = ops.pack_codes(codes, bias, gated)
    expected = kit.reference.coded_linear(x.float(), kit.reference.pack_codes(codes, bias, gated), activation, residual)
    unit = 2 ** int(expected.abs().max().log2())
    kit.close(ops.coded_linear(x, matrix, activation, residual) / unit, expected / unit, ulps=3)
    return matrix


@every_coding
def test_a_product_matches_its_reference_whole_and_split_among_programs(kit, coding):
    kit.chip = replace(kit.chip, multiprocessors=8)
    check_product(kit, coding, 3, 7, 778, gated=True, activation="silu", extras=True)
    check_product(kit, coding, 67 if kit.dtype.itemsize == 2 else 17, 37, 141, True, "gelu", extras=True)


@pytest.mark.parametrize("name", ["int4", "bnb-int8", "fp8"])
@pytest.mark.parametrize(("rows", "width", "depth"), [(1, 1, 1), (20, 70, 128), (40, 16, 520), (131, 130, 530)])
def test_every_tile_on_ampere(place, name, rows, width, depth):
    kit = Kit(place, HALF)
    kit.chip = Chip(80, multiprocessors=16)
    check_product(kit, CODINGS[name], rows, width, depth)


@pytest.mark.parametrize("name", ["w8a8", "bnb-int8"])
def test_rows_longer_than_one_pass_of_rounding(place, name):
    check_product(Kit(place, HALF), CODINGS[name], 65, 3, 4200)


@every_coding
def test_a_weight_takes_exactly_the_bytes_that_were_planned(place, coding):
    kit, packing = Kit(place, HALF), traits_of(Claim("cuda")).packing
    for outputs, depth, gated in [(1, 1, False), (70, 300, True), (64, 256, False)]:
        matrix = kit.ops().pack_codes(inputs_of(kit).codes(coding, outputs, depth), gated=gated)
        assert matrix.nbytes == packing.nbytes(outputs, depth, gated, coding)
        assert kit.ops().pack(torch.ones(outputs, depth), gated=gated).data.nbytes == packing.nbytes(
            outputs, depth, gated, torch.float32
        )


@every_coding
def test_a_lookup_gives_the_weights_themselves(kit, coding):
    codes, ids, residual = inputs_of(kit).codes(coding, 21, 601), [20, 0, 7, 7], kit.rows(4, 601)
    codes = replace(codes, scales=codes.scales * 16)
    table, expected = kit.ops().pack_codes(codes), codes.widen()[ids].to(kit.place)
    assert torch.equal(kit.ops().coded_embed(kit.ints(ids), table), expected.to(kit.dtype))
    kit.close(kit.ops().coded_embed(kit.ints(ids), table, residual), expected + residual)


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
def test_the_readers_give_every_level_in_both_16_bit_types(dtype):
    words = torch.randperm(1 << 16).to(torch.int16)
    nibbles, both = [words.int() >> shift & 15 for shift in (0, 4, 8, 12)], words.view(torch.int8).view(-1, 2).T

    def read(bits, levels):
        results = run_ptx(reader(bits, levels, dtype), words.numpy().view("uint32"), 4)
        return torch.stack([torch.from_numpy(each.view("int16")).view(dtype) for each in results]).float()

    assert torch.equal(read(4, "integer") - (1024 if dtype == HALF else 128), torch.stack(nibbles).float())
    for name, book in CODEBOOKS.items():
        assert torch.equal(read(4, name), torch.tensor(book).to(dtype).float()[torch.stack(nibbles)])
    assert torch.equal(torch.sub(*read(8, "integer").chunk(2)), both.float())
    floats = both.view(E4M3).float()
    assert ((read(8, "e4m3")[:2] * 2.0 ** (8 if dtype == HALF else 120) == floats) | floats.isnan()).all()


@pytest.mark.parametrize("name", ["int4 by row", "int8", "int8 by spans", "w8a8", "bnb-int8", "fp8"])
@pytest.mark.parametrize("capability", [80, None])
def test_float16_does_not_overflow_on_the_way_to_a_result_that_fits(place, name, capability):
    kit, coding = Kit(place, HALF), CODINGS[name]
    kit.chip = Chip(capability or kit.chip.capability, 8)
    largest = torch.full((2, 512), 15 if coding.bits == 4 else 126 if coding.levels == "e4m3" else 255).byte()
    scales, zeros = torch.full((2, coding.groups(512)), 2.0**-20), torch.zeros(2, 1).byte() if coding.zeros else None
    codes, x = Codes(coding, largest, scales.to(coding.scale_dtype), zeros), kit.rows(2, 512).fill_(65504)
    expected = x.float().cpu() @ codes.widen().T
    kit.close(kit.ops().coded_linear(x, kit.ops().pack_codes(codes)).cpu(), expected)


@pytest.mark.parametrize("name", ["nf4", "int8 by spans", "w8a8", "bnb-int8", "fp8"])
def test_nan_spoils_its_row_and_no_other_and_zeros_give_zeros(place, name):
    kit = Kit(place, HALF)
    ops, x = kit.ops(), kit.rows(3, 200)
    x[0], x[1, 150] = 0, math.nan
    result = ops.coded_linear(x, ops.pack_codes(inputs_of(kit).codes(CODINGS[name], 5, 200)))
    assert (result.isnan().sum(1).tolist(), result[0].tolist()) == ([0, 5, 0], [0] * 5)


@pytest.mark.parametrize("name", ["int4", "w8a8", "bnb-int8", "fp8"])
def test_parts_give_a_row_the_same_bits_in_programs_of_their_own_and_in_turn(place, name):
    kit = Kit(place, torch.float32)  # whose results show every bit of the sums
    kit.chip = replace(kit.chip, multiprocessors=2)
    ops, x = kit.ops(invariant=True), kit.rows(70, 1200).mul_(3)
    matrix = ops.pack_codes(inputs_of(kit).codes(CODINGS[name], 16, 1200))
    whole = ops.coded_linear(x, matrix)
    assert torch.equal(ops.coded_linear(x[66:67], matrix), whole[66:67])
    assert name == "bnb-int8" or not torch.equal(kit.ops().coded_linear(x, matrix), whole)  # which has one part


@pytest.mark.parametrize("name", ["fp8", "static fp8", "w8a8"])
def test_torchs_matmuls_and_both_forms_of_ours_read_one_weight_alike(place, monkeypatch, name):
    kit, calls = Kit(place, torch.bfloat16), []
    if name != "w8a8" and not kit.chip.has_fp8:
        pytest.skip("needs fp8 tensor cores")
    vars(kit.chip)["table"] = replace(kit.chip.table, torch_matmuls=TORCH_MATMULS)
    for each in TORCH_MATMULS:
        call = getattr(torch, each)
        monkeypatch.setattr(torch, each, lambda *given, call=call, **rest: calls.append(1) or call(*given, **rest))
    ops = kit.ops()
    kit.ops = lambda: ops
    for _ in Method:
        check_product(kit, CODINGS[name], 3, 21, 300, gated=True, activation="silu", extras=True)
        check_product(kit, CODINGS[name], 33, 21, 140)
        assert len(calls) == 2
        ops.retreat("coded_linear")


def test_remapping_gathers_shifts_and_scales(kit):
    x, how = kit.rows(3, 70), Remap(torch.randint(70, (601,)).int().to(kit.place), kit.floats(601), kit.floats(601))
    kit.close(kit.ops().remap(x, how), kit.reference.remap(x.float(), how))


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.largest = max(self.largest, *(leaf.nbytes for leaf in tree_leaves(result)))
        return result


@every_coding
@pytest.mark.parametrize("rows", [1, 32])
def test_decode_writes_out_no_copy_of_a_weight(place, monkeypatch, coding, rows):
    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None)
    kit, size = Kit(place, HALF), 8192
    kit.place, kit.chip = torch.device("meta"), Chip(90, 132)
    with kit.place:
        by_group = torch.empty(size, coding.groups(size))
        zeros = by_group.byte() if coding.zeros else None
        matrix = kit.ops().pack_codes(Codes(coding, torch.empty(size, size).byte(), by_group, zeros, torch.ones(1)))
        x = torch.empty(rows, size, dtype=HALF)
    with Allocations() as allocations:
        kit.ops().coded_linear(x, matrix)
    assert x.nbytes <= allocations.largest <= matrix.nbytes / 8
