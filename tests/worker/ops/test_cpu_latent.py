"""Latent attention, its two helping ops and grouped routing on each instruction set."""

import math

import pytest
import torch

from tests.support.cpu_ops import CODINGS, REFERENCE, close, ints, open_ops
from tokenloom_worker.ops.batch import Sequences
from tokenloom_worker.ops.checks import trials
from tokenloom_worker.ops.checks.probe import LatentSizes, Probe
from tokenloom_worker.ops.interface import AttentionRule, ExpertWeight, GroupedScores, HeadMatrices, RoutingRule

CPU = torch.device("cpu")
TOKENS = 600


def filled(ops, keys, latent, dtype, block_size):
    """A cache with NaN wherever `keys` are not, and its blocks in their order. The table turns nothing."""
    blocks = torch.randperm(TOKENS // block_size + 2).int()
    cache = ops.allocate_cache((len(blocks), 1, block_size, keys.shape[1]), dtype, latent=latent)
    cache.by_block[-1].fill_(math.nan)
    places, half = torch.arange(len(keys)), (keys.shape[1] - latent) // 2
    slots = (blocks[places // block_size] * block_size + places % block_size).int()
    table = torch.cat([torch.ones(len(keys), half), torch.zeros(len(keys), half)], dim=1)
    ops.latent_rotary(keys[:, :latent], keys, keys, None, slots, table, cache)
    return cache, blocks


@pytest.mark.parametrize(
    ("heads", "latent", "size", "dtype", "block_size", "tolerance"),
    [
        (20, 512, 576, torch.bfloat16, 16, 1e-4),
        (5, 75, 81, torch.float32, 32, 1e-4),
        (50, 16, 24, torch.float16, 16, 1e-4),
        (3, 76, 88, torch.int8, 48, 0.05),
        (3, 76, 88, torch.float8_e4m3fn, 16, 0.15),
    ],
)
def test_attention_matches_its_formula_with_the_same_bits_in_any_chunks(
    path, heads, latent, size, dtype, block_size, tolerance
):
    ops, alone = open_ops(path, 3), open_ops(path, 1)
    keys, queries = torch.randn(TOKENS, size).bfloat16().float(), torch.randn(30, heads, size)
    keys[:, latent:] *= 128  # one 8-bit scale for both parts would leave nothing of the latent
    queries[..., latent:] /= 128
    cache, blocks = filled(ops, keys, latent, dtype, block_size)

    def attend(runner, first, end):
        sequences = Sequences(ints(end - first), ints(TOKENS - 30 + end), ints(0), blocks)
        return runner.attention(queries[first:end].flatten(1), cache, sequences, AttentionRule(size**-0.5))

    later = torch.arange(TOKENS) > torch.arange(TOKENS - 30, TOKENS)[:, None, None]
    weights = (queries.double() @ keys.double().T * size**-0.5).masked_fill(later, -math.inf).softmax(2)
    whole = attend(ops, 0, 30)
    close(whole, (weights @ keys[:, :latent].double()).flatten(1).float(), tolerance)
    close(whole, attend(REFERENCE, 0, 30), 1e-4)
    for first, end in ((0, 1), (5, 8), (29, 30)):
        assert torch.equal(attend(ops, first, end), whole[first:end])
        assert torch.equal(attend(alone, first, end), whole[first:end])


@pytest.mark.parametrize("coding", [None, *CODINGS.values()], ids=["floats", *CODINGS])
def test_a_head_gets_the_bits_of_its_dense_matmul(ops, coding):
    given = trials.Inputs(Probe(torch.bfloat16, 1, 1, 16, 0, 512), CPU, torch.float32)
    multiply = ops.coded_linear if coding else ops.linear
    matrices = [
        ops.pack_codes(given.codes(coding, 70, 200)) if coding else ops.pack(given.weight(70, 200)) for _ in range(3)
    ]
    x = torch.randn(110, 3, 212) * 3
    for remap in (None, given.remap(200)):
        inputs = [ops.remap(own, remap) if remap else own for own in x[..., :200].unbind(1)]
        expected = torch.cat(list(map(multiply, inputs, matrices)), dim=1)
        heads = HeadMatrices(ops.group_experts([ExpertWeight(matrix, remap) for matrix in matrices]), 200)
        for rows in (110, 1, 7, 0):
            assert torch.equal(ops.linear_heads(x[:rows].flatten(1), heads), expected[:rows])


def test_a_bias_chooses_experts_within_the_best_groups_but_does_not_weigh_them(ops):
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.2, 0.3, 0.4, 0.45]])
    bias = torch.tensor([0, 0, 0, 0, 0, 0, 0.5, 0, 0])  # the groups get 1.0, 1.1 and 1.25
    for runner in (ops, REFERENCE):
        for renormalize, total in ((False, 1), (True, 1.4)):
            routes = runner.route(scores.logit(), RoutingRule(3, renormalize, 2.5, GroupedScores(bias, 3, 2)))
            assert routes.experts.tolist() == [[6, 3, 4]]
            close(routes.weights, torch.tensor([[0.3, 0.6, 0.5]]) / total * 2.5)
        spoiled = runner.route(scores * math.nan, RoutingRule(4, True, 1.0, GroupedScores(bias, 3, 2)))
        assert spoiled.experts.tolist() == [[0, 1, 2, 3]]


def test_the_start_up_check_passes_in_deepseeks_shape(ops, monkeypatch):
    names = ("route", "attention", "linear_heads", "latent_rotary")
    monkeypatch.setattr(trials, "TRIALS", {name: trials.TRIALS[name] for name in names})
    routing = {"experts": 256, "top_k": 8, "expert_groups": (8, 4)}
    probe = Probe(torch.bfloat16, 4, 1, 576, 64, 512, max_lora_rank=8, latent=LatentSizes(512, 128, 128, 64), **routing)
    assert trials.failing_ops(ops, REFERENCE, trials.Inputs(probe, CPU, torch.float32), 1e-4) == []
