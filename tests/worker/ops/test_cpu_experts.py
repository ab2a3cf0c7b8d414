"""Routing and the mixture of experts on each instruction set, against formulas and against the dense kernels."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.cpu_ops import CODINGS, REFERENCE, close, ints, open_ops
from tests.support.experts import Mixture, coded_experts, one_by_one, random_routes
from tests.support.instruction_sets import MATRIX_UNITS, needs_kernels
from tokenloom_worker.ops.adapters import DOWN, FIELDS, stack_sites
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import BFLOAT16, SPLIT, Coding
from tokenloom_worker.ops.interface import ExpertWeight, Routes, RoutingRule

CPU = torch.device("cpu")
PROBE = Probe(torch.float32, 1, 1, 16, 0, 512, max_lora_rank=8, experts=40, top_k=6)
SLOTS = ints(*[0] * 70, -1, 1, 1, -1, 0, *[-1] * 9, 1)


def rows_of(routes, part):
    return Routes(routes.experts[part], routes.weights[part])


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (8, 2), (21, 21), (128, 8)])
def test_a_token_takes_the_highest_logits_and_of_equal_ones_the_first(ops, count, top_k, renormalize):
    logits = (torch.randn(19, count) * 3).round()
    chosen = torch.tensor([sorted(range(count), key=lambda each: -row[each])[:top_k] for row in logits.tolist()])
    weights = logits.double().softmax(1).gather(1, chosen)
    weights = weights / weights.sum(1, keepdim=True) if renormalize else weights
    for runner in (ops, REFERENCE):
        routes = runner.route(logits, RoutingRule(top_k, renormalize, 2.5))
        assert routes.experts.tolist() == chosen.tolist()
        close(routes.weights, weights.float() * 2.5)


def test_logits_that_are_not_finite_still_choose_distinct_experts(ops):
    logits = torch.tensor([[1, math.nan, 3, math.nan], [-math.inf] * 4, [-math.inf, 0, -math.inf, -math.inf]])
    for runner in (ops, REFERENCE):
        routes = runner.route(logits, RoutingRule(3, True))
        assert routes.experts.tolist() == [[1, 3, 2], [0, 1, 2], [1, 0, 2]]
        assert routes.weights[:2].isnan().all()
        assert routes.weights[2].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("dtype", "rounds", "hidden", "inner"),
    [(torch.float32, False, 37, 21), (torch.float16, False, 70, 9), (torch.bfloat16, True, 96, 160)],
)
def test_a_mixture_matches_its_formula_and_gives_a_row_the_same_bits_in_any_batch(path, dtype, rounds, hidden, inner):
    ops, alone, mixture = open_ops(path, 3, rounds), open_ops(path, 1, rounds), Mixture(7, hidden, inner, dtype)
    x, routes, experts = torch.randn(130, hidden), random_routes(130, 7, 3), mixture.packed(ops)
    whole = ops.mix_experts(x, routes, experts)
    close(whole, mixture.expected(x, routes), 3e-3 if rounds else 2e-5)
    for runner in (ops, alone):
        for part in (slice(100, 100 + rows) for rows in (0, 1, 2, 5, 13, 30)):
            assert torch.equal(runner.mix_experts(x[part], rows_of(routes, part), experts), whole[part])


def assert_experts_run_the_dense_arithmetic(ops, coding):
    for remapped in (False, True):
        experts = coded_experts(ops, trials.Inputs(PROBE, CPU, torch.float32), coding, 200, 70, remapped=remapped)
        x, chosen = torch.randn(60, 200) * 3, random_routes(60, 4, 1).experts
        expected = one_by_one(ops, x, chosen[:, 0], experts)
        for rows in (60, 1, 7):
            assert torch.equal(
                ops.mix_experts(x[:rows], Routes(chosen[:rows], torch.ones(rows, 1)), experts), expected[:rows]
            )


@pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)
def test_a_quantized_expert_gives_the_bits_of_the_dense_matmuls(ops, coding):
    assert_experts_run_the_dense_arithmetic(ops, coding)


@pytest.mark.parametrize("path", MATRIX_UNITS)
def test_experts_run_on_amx(path):
    ops, mixture = open_ops(path, 3, rounds=True), Mixture(5, 96, 64, torch.bfloat16)
    for coding in (Coding(8, rounding=SPLIT), Coding(4, group=32, rounding=BFLOAT16)):
        assert_experts_run_the_dense_arithmetic(ops, coding)
    x, routes, experts = torch.randn(50, 96), random_routes(50, 5, 2), mixture.packed(ops)
    whole = ops.mix_experts(x, routes, experts)
    close(whole, mixture.expected(x, routes), 2e-2)
    assert torch.equal(ops.mix_experts(x[40:41], rows_of(routes, slice(40, 41)), experts), whole[40:41])


def test_the_shares_of_ranks_add_up_and_a_rank_that_no_row_chose_gives_zeros(ops):
    mixture, x, routes = Mixture(7, 37, 21), torch.randn(20, 37), random_routes(20, 6, 2)
    for runner in (ops, REFERENCE):
        held = (range(2), range(2, 6), range(6, 7))
        shares = [runner.mix_experts(x, routes, mixture.packed(runner, each)) for each in held]
        close(shares[0] + shares[1], mixture.expected(x, routes))
        assert not shares[2].any()


def test_nan_in_a_row_or_an_expert_reaches_only_the_rows_that_meet_it(ops):
    mixture, x, routes = Mixture(5, 37, 21), torch.randn(20, 37), random_routes(20, 5, 2)
    clean = ops.mix_experts(x, routes, mixture.packed(ops))
    mixture.outs[2][0][:], x[7] = math.nan, math.nan
    hit = (routes.experts == 2).any(1) | (torch.arange(20) == 7)
    got = ops.mix_experts(x, routes, mixture.packed(ops))
    assert got[hit].isnan().all()
    assert torch.equal(got[~hit], clean[~hit])


@pytest.mark.parametrize(("dtype", "rounds"), [(torch.float32, False), (torch.bfloat16, True)])
def test_each_pair_takes_its_rows_adapter_and_a_row_without_one_keeps_its_bits(path, dtype, rounds):
    ops, mixture = open_ops(path, 3, rounds), Mixture(5, 64, 32 if rounds else 21, dtype)
    x, routes, adapters = torch.randn(len(SLOTS), 64), random_routes(len(SLOTS), 5, 3), mixture.adapters(SLOTS)
    experts, expected = mixture.packed(ops, adapted=True), mixture.expected(x, routes, SLOTS)
    got = ops.mix_experts(x, routes, experts, adapters)
    close(got, expected, 5e-3 if rounds else 5e-5)
    close(REFERENCE.mix_experts(x, routes, mixture.packed(REFERENCE, adapted=True), adapters), expected, 5e-5)
    assert torch.equal(got[SLOTS < 0], ops.mix_experts(x, routes, mixture.packed(ops))[SLOTS < 0])
    for part in (slice(60, 61), slice(69, 74)):
        alone = ops.mix_experts(x[part], rows_of(routes, part), experts, adapters._replace(slots=SLOTS[part]))
        assert torch.equal(alone, got[part])


def test_sites_stack_without_a_copy_if_they_are_evenly_spaced(ops):
    mixture, x, routes = Mixture(3, 16, 8), torch.randn(4, 16), random_routes(4, 3, 2)
    adapters, table = mixture.adapters(ints(0, 1, -1, 0)), torch.zeros(7, 2, FIELDS, dtype=torch.int32)
    sites = [replace(adapters[1 + index % 2], entries=entries) for index, entries in enumerate(table[1:])]
    stacked = adapters._replace(mlp_in=stack_sites(sites[::2]), mlp_out=stack_sites(sites[1::2]))
    table[1::2], table[2::2] = adapters.mlp_in.entries, adapters.mlp_out.entries  # as a later upload would
    got = ops.mix_experts(x, routes, mixture.packed(ops, adapted=True), stacked)
    close(got, mixture.expected(x, routes, adapters.slots))
    with pytest.raises(ValueError, match="evenly spaced"):
        stack_sites([sites[0], sites[1], sites[3]])


@needs_kernels
@pytest.mark.parametrize("fallbacks", [(), ("route", "mix_experts"), ("linear",)], ids=str)
def test_a_recording_routes_each_replay_afresh(fallbacks):
    from tokenloom_worker.ops.cpu.ops import CpuOps

    ops, mixture = CpuOps(open_ops("portable", 2).machine, fallbacks, rounds=True), Mixture(6, 64, 32, torch.bfloat16)
    router, experts = ops.pack(torch.randn(6, 64).bfloat16()), mixture.packed(ops, adapted=True)
    adapters = mixture.adapters(SLOTS)

    def step(inputs):
        x, slots = inputs
        for _ in range(2):
            routes = ops.route(ops.linear(x, router), RoutingRule(2, True))
            x = ops.add(x, ops.mix_experts(x, routes, experts, adapters._replace(slots=slots)))
        return x

    replay = ops.record(step, (torch.zeros(len(SLOTS), 64), SLOTS))
    for rows in (3, len(SLOTS), 1, 0, 20):
        inputs = (torch.randn(rows, 64), SLOTS[len(SLOTS) - rows :])
        assert torch.equal(replay(inputs), step(inputs))


def test_arguments_that_would_read_out_of_bounds_are_refused(ops):
    mixture, x, routes = Mixture(3, 16, 8), torch.randn(2, 16), random_routes(2, 3, 2)
    experts, broken = mixture.packed(ops, adapted=True), mixture.adapters(ints(0, 1))
    broken.mlp_out.entries[2, 1, DOWN] = 1 << 20
    with pytest.raises(IndexError, match="top_k is 4"):
        ops.route(torch.randn(2, 3), RoutingRule(4, True))
    with pytest.raises(IndexError, match="an adapter slot is 2"):
        ops.mix_experts(x, routes, experts, mixture.adapters(ints(0, 2)))
    with pytest.raises(IndexError, match="an adapter's offset"):
        ops.mix_experts(x, routes, experts, broken)
    with pytest.raises(ValueError, match="does not fit its inputs"):
        ops.mix_experts(x[:, :15], routes, experts)
    with pytest.raises(ValueError, match=r"the first is 4 by 8, in torch.float32, and number 1 is .*float16"):
        ops.group_experts([ExpertWeight(ops.pack(torch.ones(4, 8, dtype=t))) for t in (torch.float32, torch.float16)])


def test_the_start_up_check_passes(ops, monkeypatch):
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in ("route", "mix_experts")})
    probe = replace(PROBE, codings=(CODINGS["4 bits on spans"], CODINGS["8 bits with outliers"]))
    assert trials.failing_ops(ops, REFERENCE, trials.Inputs(probe, CPU, torch.float32), 1e-4) == []


def test_a_scale_and_its_cap_are_exact_to_a_few_roundings(ops):
    x = torch.cat([torch.logspace(-6, 3, 1001), torch.tensor([0, math.inf])]) * torch.tensor([[1.0], [-1.0]])
    assert torch.equal(ops.scale(x, 0.22), x * 0.22)
    torch.testing.assert_close(ops.scale(x, 2, 30).double(), (x.double() / 15).tanh() * 30, rtol=1e-6, atol=0)
