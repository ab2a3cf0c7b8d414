"""The search for the scales of `int4`."""

from dataclasses import replace

import gguf
import pytest
import torch

from tests.support.instruction_sets import INSTRUCTION_SETS
from tokenloom_worker.ops.scale_search import search_in_torch, search_scales, searched_coding


def as_stored(codes):
    return replace(codes, super_scales=codes.super_scales.half())


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize("bits", [4, 5, 6])
def test_every_kernel_gives_the_bits_of_the_definition(bits, instruction_set):
    weights = torch.randn(41, 601, generator=torch.Generator().manual_seed(bits)) * torch.logspace(-9, 3, 41)[:, None]
    weights[3], weights[30, 40:90], weights[31, 7] = 0, 0, 1e4
    coding = searched_coding(bits, None)
    kernel, defined = search_scales(weights, coding, instruction_set), search_in_torch(weights, coding)
    assert torch.equal(kernel.codes, defined.codes)
    assert all(torch.equal(kernel.sides[name], values) for name, values in defined.sides.items())
    assert torch.equal(as_stored(kernel).widen(), kernel.widen())


@pytest.mark.parametrize(("bits", "name"), [(4, "Q4_0"), (5, "Q5_0")])
def test_it_errs_less_than_ggufs_type_of_as_many_bits_and_larger_scales(bits, name):
    weights, kind = (
        torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) / 50,
        gguf.GGMLQuantizationType[name],
    )
    theirs = torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(weights.numpy(), kind), kind))
    ours = as_stored(search_scales(weights, searched_coding(bits, None))).widen()
    assert (ours - weights).square().sum() < 0.93 * (theirs - weights).square().sum()


@pytest.mark.parametrize("search", [search_scales, search_in_torch])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1e30])
def test_a_weight_that_cannot_be_held_shows_in_its_super_scale(search, bad):
    weights = torch.ones(1, 512)
    weights[0, 300] = bad
    assert as_stored(search(weights, searched_coding(4, None))).super_scales.isfinite().tolist() == [[True, False]]
