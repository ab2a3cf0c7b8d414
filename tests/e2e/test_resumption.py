"""An answer outlives its router: any other goes on from the tokens that the client has."""

import asyncio
import contextlib

import pytest

from tests.support.fleets import stand_in
from tests.support.resumption import assert_same_from_every_message, said
from tests.support.servers import Server
from tokenloom.client import AsyncClient, Client
from tokenloom.errors import InvalidArgumentError, NotFoundError, UnavailableError
from tokenloom.v1 import inference_pb2 as pb

LONG = {"max_tokens": 1000, "ignore_eos": True, "n": 2}


@pytest.fixture(scope="module")
def stepwise(tiny):
    """Each token has a message of its own, while the reader keeps up."""
    with Server("serve", tiny, "--stream-interval=0", "--speculate=off") as server:
        yield server.ready()


@pytest.mark.parametrize(
    "options",
    [
        {"n": 3, "stop": ["e", "ab"], "max_tokens": 150, "logprobs": 1, "prompt_logprobs": 0},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "max_tokens": 150, "ignore_eos": True},
        {"regex": "(é|世界|🦙){30}"},
    ],
    ids=["choices that end apart", "penalties", "characters of several tokens under a grammar"],
)
def test_a_stream_can_be_resumed_behind_any_message(stepwise, options):
    assert_same_from_every_message(stepwise.client, prompt="Hi", temperature=1, seed=3, **options)


def test_a_false_history_is_refused_with_its_field(stepwise):
    request = {"prompt": "Hi", "seed": 1, "max_tokens": 5, "ignore_eos": True}
    fingerprint = stepwise.client.generate(**request).fingerprint
    [a] = stepwise.client.tokenize("a")[-1:]

    def refusal(*choices, fingerprint=fingerprint, **changes):
        with pytest.raises((InvalidArgumentError, NotFoundError)) as raised:
            stepwise.client.generate(**request | changes, resume=pb.Resume(fingerprint=fingerprint, choices=choices))
        return raised.value.param

    assert refusal({"token_ids": [a]}, fingerprint="") == "resume.fingerprint"
    assert refusal({"token_ids": [a]}, fingerprint="another/version") == "resume.fingerprint"
    assert refusal({"token_ids": [a]}, prompt="Ho") == "resume.fingerprint"
    assert refusal({"token_ids": [a]}, seed=None) == "seed"
    assert refusal({"index": 1}) == refusal({"index": -1}) == refusal({}, {}, n=2) == "resume.choices"
    assert refusal({"token_ids": [a], "finish_reason": pb.FINISH_REASON_STOP}) == "resume.choices"
    assert refusal({"token_ids": [a], "finish_reason": 9}, n=2) == "resume.choices"
    for tokens in ([-1], [10**6], [a] * 5):
        assert refusal({"token_ids": tokens}) == "resume.choices[0].token_ids"
    assert refusal({"token_ids": [a]}, stop="a") == "resume.choices[0].token_ids"
    assert refusal({"token_ids": [a]}, regex="b+") == "regex"
    assert stepwise.client.generate(**request).usage.completion_tokens == 5


@pytest.fixture(scope="module")
def worker():
    with stand_in(step=0.002) as worker:
        yield worker


@contextlib.contextmanager
def two_routers(worker):
    """And an address that tries them in this order."""
    line = ("router", "--worker", worker.address, "--drain-timeout=0")
    with Server(*line) as first, Server(*line) as second:
        yield first.ready(1), second.ready(1), f"ipv4:{first.address},{second.address}"


def test_clients_go_on_at_another_router_when_theirs_is_killed(worker):
    async def read_through_a_kill():
        async with AsyncClient(address) as client:
            stream = client.stream("Hi", **LONG)
            begun = await anext(stream)
            first.process.kill()
            return [begun, *[response async for response in stream]]

    with two_routers(worker) as (first, second, address), Client(address) as client:
        stream = client.stream("Hi", **LONG)
        begun = next(stream)
        for responses in (asyncio.run(read_through_a_kill()), [begun, *stream]):
            assert said(responses) == said([second.client.generate("Hi", seed=responses[0].seed, **LONG)])
            assert responses[-1].request_id == responses[0].request_id
        assert second.metric("tokenloom_router_resumed_total") == 2


def test_a_router_that_shuts_down_passes_its_streams_on(worker):
    with two_routers(worker) as (first, second, address), Client(address) as client:
        stream = client.stream("Hi", seed=1, **LONG)
        begun = next(stream)
        first.process.terminate()
        assert said([begun, *stream]) == said([second.client.generate("Hi", seed=1, **LONG)])
        assert second.metric("tokenloom_router_resumed_total") == 1


def test_with_no_other_router_a_stream_fails_once_its_patience_is_spent(worker):
    with Server("router", "--worker", worker.address) as router, Client(router.address, resume_timeout=0.3) as client:
        router.ready(1)
        stream = client.stream("Hi", **LONG)
        next(stream)
        router.process.kill()
        with pytest.raises(UnavailableError):
            list(stream)
