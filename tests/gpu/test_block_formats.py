"""The kernels for GGUF's types, MXFP4, NVFP4 and FP8 in blocks, against the reference ops in float32."""

from dataclasses import replace

import pytest
import torch

from tests.support.block_codings import BLOCK_CODINGS
from tests.support.engines import assert_matches_oracle, engine_for, random_tokens
from tests.support.experts import coded_experts, one_by_one
from tests.support.float_formats import save_family, save_gpt_oss
from tests.support.kernel_kit import HALF, Kit
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import MXFP4, NVFP4, Codes
from tokenloom_worker.ops.cuda.device import TOLERANCES
from tokenloom_worker.ops.cuda.kernels.coded_sides import SCALE_KINDS
from tokenloom_worker.ops.device import Claim
from tokenloom_worker.ops.interface import Routes
from tokenloom_worker.ops.reference.ops import ReferenceOps
from tokenloom_worker.ops.registry import traits_of

every_coding = pytest.mark.parametrize("coding", BLOCK_CODINGS.values(), ids=BLOCK_CODINGS)


def inputs_of(kit):
    return trials.Inputs(Probe(kit.dtype, 1, 1, 16, 0, 1), kit.place, kit.dtype)


def varied(kit, coding, width, depth):
    """Made-up mins follow the scales, which would hide a kernel that took one for the other."""
    codes = inputs_of(kit).codes(coding, width, depth)
    if coding.scale_dtype == torch.uint8:
        return replace(codes, scales=torch.randint(256, codes.scales.shape, dtype=torch.uint8))
    return replace(codes, mins=codes.mins.roll(1, 0)) if coding.mins else codes


@every_coding
@pytest.mark.parametrize("dtype", [HALF, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
def test_a_product_and_a_lookup_give_the_defined_weights_in_the_planned_bytes(kit, coding):
    """The inputs end within a chunk and a super group, and the sum is split among programs."""
    kit.chip = replace(kit.chip, multiprocessors=8)
    ops, codes = kit.ops(), varied(kit, coding, 18, 528)
    x, matrix = inputs_of(kit).rows_for(codes, 3), ops.pack_codes(codes)
    expected = kit.reference.coded_linear(x.float(), kit.reference.pack_codes(codes))
    kit.close(ops.coded_linear(x, matrix) / expected.abs().max(), expected / expected.abs().max(), ulps=3)
    kit.close(ops.coded_embed(kit.ints([17, 0]), matrix) * 256, codes.widen()[[17, 0]].to(kit.place) * 256, ulps=1)
    assert matrix.nbytes == traits_of(Claim("cuda")).packing.nbytes(18, 528, False, coding)


@pytest.mark.slow
@every_coding
def test_a_prompts_tile_takes_a_gate_a_bias_and_a_residual(kit, coding):
    codes, bias, residual = varied(kit, coding, 74, 288), torch.randn(74).to(kit.dtype).float(), kit.rows(67, 37)
    x = inputs_of(kit).rows_for(codes, 67)
    expected = kit.reference.coded_linear(x.float(), kit.reference.pack_codes(codes, bias, True), "gelu", residual)
    got = kit.ops().coded_linear(x, kit.ops().pack_codes(codes, bias, True), "gelu", residual)
    kit.close(got / expected.abs().max(), expected / expected.abs().max(), ulps=3)


@pytest.mark.parametrize("name", ["Q2_K", "Q5_K", "nvfp4", "fp8 in blocks"])
def test_each_expert_gets_its_own_sides(place, name):
    coding = BLOCK_CODINGS[name]
    kit = Kit(place, torch.float32 if coding.rounding else HALF)  # so that both round the same values
    ops, x, chosen = kit.ops(), kit.rows(3, 144), kit.ints([1, 0, 1])
    experts = coded_experts(ops, inputs_of(kit), coding, 144, 16, count=2)
    got = ops.mix_experts(x, Routes(chosen[:, None], kit.floats(3, 1) * 0 + 1), experts)
    expected = one_by_one(ops, x, chosen, experts)
    kit.close(got / expected.abs().max(), expected / expected.abs().max())


@pytest.mark.parametrize("coding", [MXFP4, NVFP4], ids=["mxfp4", "nvfp4"])
def test_every_byte_is_the_scale_that_torch_makes_of_it(place, coding):
    kit, scales = Kit(place, torch.float32), torch.arange(256).byte().view(coding.scale_dtype)
    scales = scales.float().nan_to_num().to(coding.scale_dtype)[:, None]
    halves = torch.ones(256, coding.group, dtype=torch.uint8)  # the code of 0.5
    table = kit.ops().pack_codes(Codes(coding, halves, scales, super_scales=torch.ones(256, 1)))
    assert torch.equal(kit.ops().coded_embed(kit.ints(range(0, 256, 5)), table)[:, :1].cpu(), scales[::5].float() / 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "fp8 in blocks", "modelopt"])
def test_an_engine_gives_the_logprobs_of_the_librarys_weights(tmp_path, place, unchecked, name):
    oracle = save_gpt_oss(tmp_path) if name == "gpt-oss" else save_family(tmp_path, "deepseek_v3", name)
    sizes = {"max_batch_size": 1, "max_batch_tokens": 8, "max_model_len": 32, "kv_cache_memory": 1 << 19}
    engine = engine_for(tmp_path, device="cuda", dtype="float32", activation_rounding="off", cuda_graphs=False, **sizes)
    assert (engine.card.kernels.split()[0], engine.fallbacks) == ("triton", ())
    assert_matches_oracle(engine, oracle, [random_tokens(5)], 1, tolerance=3e-3)


@pytest.mark.slow
def test_the_start_up_check_passes_them_and_catches_a_misread_scale(place, monkeypatch):
    codings = tuple(BLOCK_CODINGS[name] for name in ("Q4_K", "Q6_K", "mxfp4", "nvfp4", "fp8 in blocks"))
    names = ("coded_embed", "coded_linear", "mix_experts")
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in names})

    def failing(codings):
        given = trials.Inputs(Probe(HALF, 1, 1, 16, 0, 512, codings=codings, experts=8, top_k=2), place, HALF)
        return trials.failing_ops(Kit(place, HALF).ops(), ReferenceOps(place, HALF), given, TOLERANCES[HALF])

    assert failing(codings) == []
    monkeypatch.setitem(SCALE_KINDS, torch.float8_e4m3fn, None)
    assert sorted(failing((NVFP4,))) == sorted(names)
