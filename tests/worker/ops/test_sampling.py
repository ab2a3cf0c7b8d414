"""Sampling, on every back end, against transformers' logits processors and worked examples."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from tests.support.instruction_sets import INSTRUCTION_SETS
from tests.worker.ops.test_cpu_kernels import REFERENCE, open_ops
from tokenloom.protocol.tokens import Sampling
from tokenloom_worker.runner.sampling import build_sampling, uniform
from tokenloom_worker.scheduling.plan import SamplingMetadata
from tokenloom_worker.scheduling.token_counts import TokenCounts


@pytest.fixture(params=["reference", *INSTRUCTION_SETS])
def ops(request):
    torch.manual_seed(0)
    return REFERENCE if request.param == "reference" else open_ops(request.param, 2)


def sweep(ops, logits, points, prompt=(), answer=(), **settings):
    """The tokens that evenly spread uniform numbers choose. Their shares are the distribution."""
    draw = SamplingMetadata(
        Sampling(max_tokens=99, **settings), 0, len(prompt) + len(answer), len(prompt), TokenCounts.of(prompt, answer)
    )
    batch = build_sampling([draw] * points)
    spread = batch.settings.copy()
    spread[:, -1] = (np.arange(points) + 0.5) / points
    rows = logits.repeat(points, 1)
    tokens = ops.sample(rows, replace(batch, settings=spread))
    torch.testing.assert_close(rows[0], logits, rtol=0, atol=0, equal_nan=True)  # logprobs are read from these next
    return tokens


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"repetition_penalty": 1.7},
        {"temperature": 1.5, "top_k": 200, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 0.8},
        {"temperature": 1e6, "top_k": 3},
    ],
    ids=str,
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_defines(ops, settings):
    logits, points = torch.randn(3001) * 3, 500
    seen = [*logits.topk(3).indices.tolist(), int(logits.argmin())]
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    oracle = transformers.LogitsProcessorList(step(settings[name]) for name, step in steps.items() if name in settings)
    expected = oracle(torch.tensor([seen]), logits[None].double())[0].softmax(0)

    shares = sweep(ops, logits, points, seen[:2], seen[2:], **settings).bincount(minlength=len(logits)) / points
    assert not shares[expected == 0].any()
    assert (shares.cumsum(0) - expected.cumsum(0)).abs().max() <= 0.51 / points


def test_presence_and_frequency_count_the_answer_only_and_bias_adds(ops):
    settings = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {1: 2.0, 3: -1.0}}
    shares = sweep(ops, torch.zeros(4), 1000, prompt=[0, 0], answer=[1, 2, 2, 2], **settings).bincount() / 1000
    torch.testing.assert_close(shares, torch.tensor([0, 1.25, -1.25, -1]).softmax(0), atol=1.1e-3, rtol=0)


def test_stop_tokens_cannot_be_drawn_before_min_tokens(ops):
    settings = {"min_tokens": 2, "stop_token_ids": frozenset({0, 1}), "logit_bias": {0: 100.0}}
    assert set(sweep(ops, torch.zeros(3), 9, answer=[2], **settings).tolist()) == {2}
    assert set(sweep(ops, torch.zeros(3), 9, answer=[2, 2], **settings).tolist()) == {0}


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 1e-300}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_leave_the_best_token(ops, settings):
    logits = torch.tensor([-60000.0, 59000, 60000, 0]).half().float()
    assert set(sweep(ops, logits, 9, **settings).tolist()) == {2}
    assert set(sweep(ops, torch.tensor([0.0, 0.2, 0.3, 0.1]), 9, **settings).tolist()) == {2}


@pytest.mark.parametrize("top_k", [50, 51, 2**31 - 1])
def test_a_top_k_of_the_vocabulary_or_more_changes_nothing(ops, top_k):
    logits = torch.randn(50)
    assert torch.equal(sweep(ops, logits, 200, top_k=top_k), sweep(ops, logits, 200))


def test_ties_at_the_cut_all_stay_and_greedy_takes_the_lowest_id(ops):
    logits = torch.tensor([-1.0, 0.0, -0.0, -3, 0.0])
    assert set(sweep(ops, logits, 30, top_k=2).tolist()) == set(sweep(ops, logits, 30, top_p=0.1).tolist()) == {1, 2, 4}
    assert sweep(ops, logits, 1, temperature=0).tolist() == [1]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 5, "top_p": 0.5}], ids=str)
def test_logits_that_are_not_finite_give_no_token(ops, bad, settings):
    logits = torch.randn(100)
    logits[37] = bad
    assert sweep(ops, logits, 1, **settings).tolist() == [-1]


def test_randomness_is_even_and_differs_by_seed_choice_and_position():
    numbers = [
        uniform(seed, choice, position) for seed in (-1, 0, 1) for choice in range(10) for position in range(400)
    ]
    assert len(set(numbers)) == len(numbers)
    counts, _ = np.histogram(numbers, bins=12, range=(0, 1))
    assert ((counts - 1000) ** 2 / 1000).sum() < 31.3  # chi-squared with 11 degrees of freedom, at 0.999
