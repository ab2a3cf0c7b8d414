"""The Triton kernels of a mixture of experts, against formulas and against the dense kernels."""

import math

import pytest
import torch

from tests.support.experts import Mixture, coded_experts, one_by_one, random_routes
from tests.support.kernel_kit import CODINGS, HALF, Kit
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.cuda.device import TOLERANCES
from tokenloom_worker.ops.cuda.kernels.routing import sort_pairs
from tokenloom_worker.ops.interface import Routes, RoutingRule
from tokenloom_worker.ops.reference.ops import ReferenceOps


def placed_routes(kit, *sizes):
    return Routes(*(each.to(kit.place) for each in random_routes(*sizes)))


@pytest.mark.parametrize(("count", "top_k", "renormalize"), [(1, 1, True), (21, 21, False), (128, 8, True)])
def test_routing_matches_the_reference_in_ties_and_in_logits_that_are_not_finite(kit, count, top_k, renormalize):
    logits, rule = kit.rows(5, count).mul_(3).round_(), RoutingRule(top_k, renormalize, 2.5)
    logits[3], logits[4, count // 2] = -math.inf, math.nan
    got, expected = kit.ops().route(logits, rule), kit.reference.route(logits, rule)
    assert got.experts.tolist() == expected.experts.tolist()
    torch.testing.assert_close(got.weights, expected.weights, equal_nan=True)


@pytest.mark.parametrize(("tokens", "tile_rows"), [(1, 16), (9, 16), (700, 16), (700, 1)])
def test_tiles_cover_each_held_pair_once_in_order_of_expert_and_token(place, tokens, tile_rows):
    chosen = random_routes(tokens, 9, 3).experts
    pairs = sort_pairs(chosen.to(place), range(1, 7), tile_rows, None)
    token_of, expected = (
        pairs.tokens.tolist(),
        sorted((expert - 1, token) for token, row in enumerate(chosen.tolist()) for expert in row if 1 <= expert < 7),
    )
    tiles = [(expert, range(first, min(first + tile_rows, end))) for expert, first, end in pairs.tiles.tolist()]
    assert [(expert, token_of[row]) for expert, rows in tiles for row in rows] == expected


@pytest.mark.parametrize("rows", [1, 30, 70])
def test_the_shares_of_two_ranks_add_up_to_the_formula(kit, rows):
    ops, mixture = kit.ops(), Mixture(5, 70, 21, kit.dtype)
    x, routes = kit.rows(rows, 70), placed_routes(kit, rows, 5, 3)
    first, second = (ops.mix_experts(x, routes, mixture.packed(ops, held)) for held in (range(2), range(2, 5)))
    kit.close(first + second, mixture.expected(x, routes), ulps=4)


@pytest.mark.parametrize("name", CODINGS)
def test_a_quantized_expert_matches_the_dense_kernel(place, name):
    kit = Kit(place, torch.float32 if CODINGS[name].rounding else HALF)  # so that both round the same values
    ops, given = kit.ops(), trials.Inputs(Probe(kit.dtype, 1, 1, 16, 0, 1), place, kit.dtype)
    experts = coded_experts(ops, given, CODINGS[name], 136, 21, count=3, remapped=name in ("gptq", "static w8a8"))
    x, chosen = kit.rows(5, 136).mul_(2.5), kit.ints([2, 0, 2, 1, 2])
    got = ops.mix_experts(x, Routes(chosen[:, None], kit.floats(5, 1) * 0 + 1), experts)
    expected = one_by_one(ops, x, chosen, experts)
    kit.close(got / expected.abs().max(), expected / expected.abs().max())


def test_each_pair_takes_its_rows_adapter_and_a_row_without_one_keeps_its_bits(kit):
    ops, mixture, slots = kit.ops(invariant=True), Mixture(5, 48, 21, kit.dtype), kit.ints([0, 0, -1, 1, -1, 0])
    x, routes, held = kit.rows(6, 48), placed_routes(kit, 6, 5, 3), (range(1), range(1, 5))
    first, second = (
        ops.mix_experts(x, routes, mixture.packed(ops, each, adapted=True), mixture.adapters(slots, each))
        for each in held
    )
    kit.close(first + second, mixture.expected(x, routes, slots), ulps=12)
    assert torch.equal(second[slots < 0], ops.mix_experts(x, routes, mixture.packed(ops, held[1]))[slots < 0])


def test_a_cap_bounds_scaled_logits_in_aligned_rows(kit):
    x = kit.rows(3, 1070)
    kit.close(kit.ops().scale(x, 0.22), x.float() * 0.22)
    capped = kit.ops().scale(x, 20, 30)
    kit.close(capped, (x.double() * 20 / 30).tanh() * 30)
    assert capped.stride(0) == 1072


def test_the_start_up_check_passes_and_after_a_failure_the_dense_kernels_serve(place, monkeypatch):
    kit = Kit(place, HALF)
    probe = Probe(HALF, 1, 1, 16, 0, 512, codings=(CODINGS["w8a8"],), max_lora_rank=8, experts=40, top_k=6)
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in ("scale", "route", "mix_experts")})
    ops, given = kit.ops(), trials.Inputs(probe, place, HALF)
    assert trials.failing_ops(ops, ReferenceOps(place, HALF), given, TOLERANCES[HALF]) == []

    ops.fall_back(["mix_experts"])
    monkeypatch.setattr("tokenloom_worker.ops.cuda.ops.mix_experts", None)
    mixture, x, routes = Mixture(3, 48, 21, HALF), kit.rows(4, 48), placed_routes(kit, 4, 3, 2)
    kit.close(ops.mix_experts(x, routes, mixture.packed(ops)), mixture.expected(x, routes), ulps=4)
