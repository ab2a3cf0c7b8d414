"""Drives an engine in this process."""

import itertools
import os
import random
from dataclasses import dataclass, field

import torch

from tests.support.checkpoints import VOCAB_SIZE, oracle_logprobs
from tokenloom.config.engine import EngineOptions
from tokenloom.protocol.tokens import Sampling, TokenRequest
from tokenloom_worker.startup.engine import start_engine

_keys = itertools.count()
# A start decodes an image at the pixel limit, which by default takes seconds.
_MODEST = {"device": "cpu", "kv_cache_memory": 64 << 20, "swap_space": 0, "max_image_pixels": 1 << 18}
_UNTIMED = {"speculate": "off", "step_stretch": 0}  # so that a test's steps do not depend on the clock


@dataclass
class Answer:
    """Two answers are equal if their tokens and all their scores are, to the last bit."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: object = None
    error: object = None
    cached_tokens: object = field(default=None, compare=False)

    def add(self, event):
        self.tokens += event.token_ids
        self.logprobs += event.logprobs
        self.prompt_logprobs += event.prompt_logprobs
        self.finish_reason, self.error = event.finish_reason, event.error
        if event.cached_tokens is not None:
            self.cached_tokens = event.cached_tokens


def engine_for(model, **options):
    options.setdefault("threads", int(os.environ.get("OMP_NUM_THREADS", 0)) or None)  # see tests/conftest.py
    return start_engine(EngineOptions(model=str(model), **_MODEST | _UNTIMED | options))


def random_tokens(length, seed=0):
    return random.Random(seed).choices(range(2, VOCAB_SIZE), k=length)


def request(prompt, max_tokens=8, n=1, priority=0, cache_salt="", **sampling):
    return TokenRequest(
        prompt, Sampling(max_tokens=max_tokens, **sampling), dict.fromkeys(range(n), ()), priority, cache_salt
    )


def run(engine, *requests):
    """Runs them together, and returns an answer for each of their choices, in order."""
    answers = {}
    for each in requests:
        key = next(_keys)
        engine.add(key, each)
        answers |= {(key, choice): Answer() for choice in each.choices}
    while (events := engine.step()) is not None:
        for event in events:
            answers[event.key, event.choice].add(event)
    return list(answers.values())


def assert_matches_oracle(engine, oracle, prompts, new_tokens=12, tolerance=1e-3):
    """The oracle scores our own continuation. Where each token is its best too, it would generate the same."""
    greedy = [request(prompt, new_tokens, temperature=0, logprobs=3, prompt_logprobs=0) for prompt in prompts]
    for prompt, answer in zip(prompts, run(engine, *greedy), strict=True):
        assert len(answer.tokens) == new_tokens
        expected = oracle_logprobs(oracle, prompt + answer.tokens)
        scores = answer.prompt_logprobs[1:] + answer.logprobs
        assert [score.token_id for score in scores] == prompt[1:] + answer.tokens
        pairs = [
            (row, *pair) for row, score in enumerate(scores) for pair in [(score.token_id, score.logprob), *score.top]
        ]
        rows, tokens, values = zip(*pairs, strict=True)
        torch.testing.assert_close(torch.tensor(values).double(), expected[rows, tokens], rtol=0, atol=tolerance)
        generated = expected[len(prompt) - 1 :]
        shortfall = generated.max(dim=1).values - generated[range(new_tokens), answer.tokens]
        assert shortfall.max() <= tolerance
