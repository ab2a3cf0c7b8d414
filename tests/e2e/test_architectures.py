"""Architectures through the router. One runs with the other tests, and all of them under `-m slow`."""

import pytest
import torch

from tests.support.architectures import ARCHITECTURES, TOLERANCES, prompts_for
from tests.support.checkpoints import oracle_logprobs
from tests.support.engines import random_tokens
from tests.support.servers import Server
from tokenloom.errors import InvalidArgumentError

QUICK = {("chatglm1", 1)}
CASES = [
    pytest.param(name, shards, marks=() if (name, shards) in QUICK else pytest.mark.slow)
    for name in ARCHITECTURES
    for shards in (1, 2)
]


@pytest.mark.parametrize(("name", "shards"), CASES)
def test_served_logprobs_are_the_oracles(tmp_path, name, shards):
    oracle = ARCHITECTURES[name](tmp_path)
    with Server("serve", tmp_path, "--device=cpu", "--tensor-parallel-size", shards) as server:
        server.ready()
        for prompt in prompts_for(name, [random_tokens(3), random_tokens(90)]):
            settings = {"max_tokens": 10, "ignore_eos": True, "seed": 1, "logprobs": 0, "prompt_logprobs": 0}
            response = server.client.generate(prompt_token_ids=prompt, **settings)
            tokens, scores = (
                prompt + list(response.choices[0].token_ids),
                [*response.prompt_logprobs[1:], *response.choices[0].logprobs],
            )
            expected = oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]]
            got = torch.tensor([score.logprob for score in scores]).double()
            torch.testing.assert_close(got, expected, rtol=0, atol=TOLERANCES.get(name, 1e-3))
        if name == "chatglm1":
            with pytest.raises(InvalidArgumentError, match="prompts need token"):
                server.client.generate(prompt_token_ids=[5, 6])
