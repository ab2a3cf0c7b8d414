"""What the RPCs answer."""

import asyncio
import subprocess
import sys

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engines import random_tokens
from tests.support.instruction_sets import needs_kernels
from tests.support.servers import eventually, joined
from tests.support.tokenizers import BOS, EOS, byte_level
from tokenloom.client import AsyncClient
from tokenloom.errors import NotFoundError
from tokenloom.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP

LIBRARY = byte_level()


@needs_kernels
def test_a_stream_joins_to_the_unary_answer(served):
    options = {
        "prompt": "Hi",
        "n": 3,
        "seed": 5,
        "max_tokens": 200,
        "ignore_eos": True,
        "logprobs": 2,
        "prompt_logprobs": 1,
    }
    whole, parts = served.client.generate(**options, request_id="mine"), list(served.client.stream(**options))
    assert len({choice.text for choice in whole.choices}) == 3
    for choice in whole.choices:
        assert (
            joined(parts, choice.index)
            == (LIBRARY.decode(choice.token_ids), choice.token_ids)
            == joined([whole], choice.index)
        )
        deltas = [delta for part in parts for delta in part.choices if delta.index == choice.index]
        assert [score for delta in deltas for score in delta.logprobs] == list(choice.logprobs)
        assert [(score.token_id, len(score.top)) for score in choice.logprobs] == [
            (token, 2) for token in choice.token_ids
        ]
        assert [delta.finish_reason for delta in deltas] == [0] * (len(deltas) - 1) + [FINISH_REASON_LENGTH]
    assert parts[0].prompt_logprobs == whole.prompt_logprobs
    assert [score.HasField("logprob") for score in whole.prompt_logprobs] == [False, True, True]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.seed, whole.request_id) == (
        3,
        600,
        5,
        "mine",
    )
    assert (parts[-1].usage, parts[0].seed) == (whole.usage, 5)


@needs_kernels
def test_the_seed_that_the_router_draws_repeats_the_answer_and_zero_is_a_seed(served):
    def ask(seed):
        return served.client.generate("Hi", max_tokens=30, ignore_eos=True, seed=seed)

    first, second, zero = ask(None), ask(None), ask(0)
    assert first.choices != second.choices
    assert (ask(first.seed).choices, ask(0).choices, zero.seed) == (first.choices, zero.choices, 0)


def test_a_prompt_and_a_chat_each_get_exactly_one_bos(served):
    chat = [{"role": "user", "content": "Hi"}]
    assert served.client.tokenize("Hi") == LIBRARY.encode("Hi").ids
    assert served.client.tokenize(chat) == LIBRARY.encode('[user] "Hi"</s>\n[assistant]').ids
    used = served.client.generate(messages=chat, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    assert [score.token_id for score in used] == served.client.tokenize(chat)
    assert served.client.detokenize([BOS, *LIBRARY.encode("世 🦙").ids[1:], VOCAB_SIZE - 1]) == "<s>世 🦙"


def test_end_of_sequence_stops_unless_ignored_or_before_min_tokens(served):
    def tokens_and_reason(**options):
        [choice] = served.client.generate("Hi", max_tokens=5, logit_bias={EOS: 100}, **options).choices
        return [token == EOS for token in choice.token_ids], choice.finish_reason

    assert tokens_and_reason() == ([True], FINISH_REASON_STOP)
    assert tokens_and_reason(min_tokens=2) == ([False, False, True], FINISH_REASON_STOP)
    assert tokens_and_reason(ignore_eos=True) == ([True] * 5, FINISH_REASON_LENGTH)


def test_a_stop_string_ends_each_choice_by_itself_and_frees_it_on_the_worker(served):
    letters = dict.fromkeys(map(LIBRARY.token_to_id, "abc"), 100)
    options = {"prompt": "Hi", "n": 3, "seed": 1, "temperature": 5, "logit_bias": letters}
    unstopped = served.client.generate(**options, max_tokens=400)
    stopped = served.client.generate(**options, stop="abc")  # no max_tokens: left alone it would run for minutes
    assert [choice.text for choice in stopped.choices] == [
        choice.text.partition("abc")[0] for choice in unstopped.choices
    ]
    assert stopped.usage.completion_tokens == sum(len(choice.text) + 3 for choice in stopped.choices)
    assert {choice.finish_reason for choice in stopped.choices} == {FINISH_REASON_STOP}
    eventually(served.idle, 10)


def test_padding_ids_can_be_generated_scored_and_sent_back(served):
    [choice] = served.client.generate(
        "Hi", temperature=1e6, seed=1, max_tokens=200, ignore_eos=True, logprobs=20
    ).choices
    assert max(choice.token_ids) >= LIBRARY.get_vocab_size()
    assert served.client.generate(prompt_token_ids=choice.token_ids, max_tokens=1).usage.prompt_tokens == 200


def test_an_answer_past_four_megabytes_crosses_both_hops(served):
    response = served.client.generate(prompt_token_ids=random_tokens(22_000), max_tokens=1, prompt_logprobs=20)
    assert len(response.prompt_logprobs) == 22_000
    assert response.ByteSize() > 4 << 20


def test_metrics_count_requests_tokens_cache_hits_and_latencies_on_both_sides(served):
    expected = {
        "requests_total": 2,
        "prompt_tokens_total": 80,
        "prefix_cache_hit_tokens_total": 32,
        "generation_tokens_total": 10,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
    }

    def read():
        return {
            (side, name): served.metric(f"tokenloom_{side}_{name}", model="tiny")
            for side in ("router", "worker")
            for name in expected
        }

    eventually(served.idle)
    before = read()
    usages = [
        served.client.generate(prompt_token_ids=random_tokens(40, 77), max_tokens=5, ignore_eos=True).usage
        for _ in range(2)
    ]
    assert [usage.cached_tokens for usage in usages] == [0, 32]
    eventually(
        lambda: (
            {key: value - before[key] for key, value in read().items()} == {key: expected[key[1]] for key in before}
        ),
        10,
    )


def test_made_up_names_are_counted_as_errors_and_add_no_series(served):
    def ask(name):
        for field in ("model", "adapter"):
            with pytest.raises(NotFoundError):
                served.client.generate("Hi", **{field: name})

    ask("first")
    series, errors = len(served.samples()), served.metric("tokenloom_router_requests_total", outcome="not_found")
    for index in range(200):
        ask(f"made-up-{index}")
    assert len(served.samples()) == series
    assert served.metric("tokenloom_router_requests_total", outcome="not_found") == errors + 400


def test_the_async_client_gives_the_same_answers(served):
    options = {"prompt": "Hi", "temperature": 0, "max_tokens": 5}

    async def ask():
        async with AsyncClient(served.address) as client:
            with pytest.raises(NotFoundError, match="the models are tiny"):
                await client.generate("Hi", model="other")
            [model] = await client.list_models()
            round_trip = await client.detokenize(await client.tokenize("Hi"))
            return (
                joined([await client.generate(**options)]),
                joined([each async for each in client.stream(**options)]),
                model,
                round_trip,
            )

    whole, streamed, model, round_trip = asyncio.run(ask())
    assert whole == streamed == joined([served.client.generate(**options)])
    assert (model.name, model.max_model_len, model.vocab_size, round_trip) == ("tiny", 65536, VOCAB_SIZE, "<s>Hi")


def test_health_and_reflection_answer(served):
    assert [served.health(name) for name in ("", "readiness", "liveness", "unknown")] == [True, True, True, None]
    with grpc.insecure_channel(served.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "tokenloom.v1.Inference" in database.get_services()
        assert len(database.FindFileContainingSymbol("tokenloom.v1.Inference").service[0].method) == 7


def test_the_router_and_the_cli_never_load_torch():
    code = (
        "import sys, tokenloom_router.server, tokenloom.cli.main as m; m.commands(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
