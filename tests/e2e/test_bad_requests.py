"""A bad request is refused by name, and harms nobody else."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.servers import ENDLESS, Server, eventually
from tokenloom.errors import InvalidArgumentError, ResourceExhaustedError
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1.inference_pb2_grpc import InferenceStub

FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
USER = {"role": "user", "content": "Hi"}
HUGE = "世🦙" * 50_000
BAD = [
    *(({field: value}, f"{field} is {value}") for field in FLOATS for value in (math.nan, math.inf, -math.inf)),
    *(({"logit_bias": {5: value}}, f"logit_bias[5] is {value}") for value in (math.nan, math.inf, 101.0)),
    *(
        (fields, f"{next(iter(fields))} holds token id {token}; ids go from 0 to 299")
        for token in (-1, VOCAB_SIZE)
        for fields in (
            {"prompt_token_ids": [5, token], "prompt": None},
            {"stop_token_ids": [token]},
            {"logit_bias": {token: 1}},
        )
    ),
    ({"temperature": -0.5}, "temperature is -0.5; it must be at least 0"),
    ({"top_p": -1}, "top_p is -1.0; it must be at least 0 and at most 1"),
    ({"top_k": -1}, "top_k is -1"),
    ({"min_p": 1.5}, "min_p is 1.5"),
    ({"repetition_penalty": 0}, "repetition_penalty is 0.0"),
    ({"n": 0}, "n is 0"),
    ({"n": 129}, "n is 129; it must be at least 1 and at most 128"),
    ({"logprobs": 21}, "logprobs is 21"),
    ({"prompt_logprobs": -1}, "prompt_logprobs is -1"),
    ({"max_tokens": 0}, "max_tokens is 0"),
    ({"max_tokens": 65534}, "max_tokens is 65534, but a prompt of 3 tokens leaves room for 1 to 65533"),
    ({"min_tokens": 6, "max_tokens": 5}, "min_tokens is 6; it must be at least 0 and at most 5"),
    ({"min_tokens": 1, "stop_token_ids": range(VOCAB_SIZE)}, "stop_token_ids holds every token"),
    ({"stop": ["a", ""]}, "stop[1] is 0"),
    ({"stop": [HUGE]}, "stop[0] is 100000"),
    ({"stop": ["a"] * 33}, "stop has 33 strings"),
    ({"stop_token_ids": [5] * 1025}, "stop_token_ids has 1025 entries"),
    ({"request_id": HUGE}, "request_id has 100000 characters"),
    ({"cache_salt": HUGE}, "cache_salt has 100000 characters"),
    ({"prompt": None}, "exactly one of prompt, prompt_token_ids, messages must be set, not none"),
    ({"messages": [USER]}, "not prompt and messages"),
    ({"prompt": "x" * 3_000_000}, "prompt has 3000000 characters"),
    ({"prompt": "x" * 65_535}, "prompt has 65536 tokens; a prompt may have 1 to 65535"),
    ({"prompt": HUGE}, "prompt has 100000 characters, which make more than 65536 tokens"),
    ({"prompt": None, "messages": [USER] * 4097}, "messages has 4097 entries"),
    ({"prompt": None, "messages": [USER, {"role": HUGE}]}, "messages[1].role is '世🦙"),
    ({"prompt": None, "messages": [USER | {"images": [b"x"]}]}, "messages[0].images"),
    ({"prompt": None, "messages": [USER | {"tool_calls": [{"name": "f"}]}]}, "messages[0].tool_calls"),
    ({"prompt": None, "messages": [{"role": "tool"}]}, "no tools here"),
    *(({field: ""}, f"the length of {field} is 0") for field in ("json_schema", "regex", "grammar")),
    ({"regex": "a" * 262_145}, "the length of regex is 262145"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias has 1025 entries"),
    ({"prompt": None, "prompt_token_ids": [5] * 65_536}, "prompt_token_ids has 65536 tokens"),
    ({"prompt": None, "messages": [USER | {"content": "x" * 600_000}] * 2}, "messages has 1200000 char"),
    ({"prompt": None, "messages": [USER | {"name": "x" * 257}]}, "messages[0].name has 257 characters"),
    ({"prompt": None, "messages": [USER | {"images": [b""] * 1025}]}, "messages has 1025 images"),
    ({"prompt": None, "messages": [{"role": "assistant", "tool_calls": [{}] * 4097}]}, "4097 tool calls"),
    ({"prompt": None, "messages": [USER], "tools": [{"name": "f" * 129}]}, "it must be 1 to 128 letters"),
    ({"tools": [{"name": "f"}]}, "tools is set"),
    ({"tool_choice": "required"}, "tool_choice is set"),
]


@pytest.fixture(scope="module")
def stub(served):
    with grpc.insecure_channel(served.address) as channel:
        yield InferenceStub(channel)


@pytest.fixture
def bystander(served):
    """A stream that must still be flowing after the test, when a new request must be served too."""
    stream = served.client.stream(**ENDLESS)
    next(stream)
    yield stream
    assert served.client.generate("Hi", max_tokens=1).usage.completion_tokens == 1
    assert not next(stream).HasField("usage")
    assert served.metric("tokenloom_router_requests_running") >= 1
    stream.close()


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(request))
    return caught.value.code().name, caught.value.details()


@pytest.mark.parametrize(("fields", "message"), BAD, ids=[message[:40] for _, message in BAD])
def test_a_bad_field_is_named(stub, bystander, fields, message):
    for call in (stub.Generate, stub.StreamGenerate):
        status, details = refusal(call, pb.GenerateRequest(**{"prompt": "Hi"} | fields))
        assert status == "INVALID_ARGUMENT"
        assert message in details


@pytest.mark.parametrize(("field", "message"), [("model", "the models are tiny"), ("adapter", "has no adapters")])
def test_an_unknown_name_of_any_size_is_not_found(stub, bystander, field, message):
    for call, request in [(stub.Generate, pb.GenerateRequest), (stub.Tokenize, pb.TokenizeRequest)]:
        status, details = refusal(call, request(prompt="Hi", **{field: HUGE}))
        assert status == "NOT_FOUND"
        assert message in details


def test_tokenize_and_detokenize_check_their_input(stub, bystander):
    for call, request, message in [
        (stub.Tokenize, pb.TokenizeRequest(), "exactly one of prompt, messages"),
        (stub.Tokenize, pb.TokenizeRequest(prompt="x" * 3_000_000), "prompt has 3000000 characters"),
        (stub.Tokenize, pb.TokenizeRequest(prompt="x" * 80_000), "more than 65536 tokens"),
        (stub.Detokenize, pb.DetokenizeRequest(token_ids=[5] * 65_537), "token_ids has 65537 tokens"),
        (stub.Detokenize, pb.DetokenizeRequest(token_ids=[-1]), "token_ids holds token id -1"),
    ]:
        status, details = refusal(call, request)
        assert status == "INVALID_ARGUMENT"
        assert message in details


def test_a_message_past_the_size_limit_is_refused(served, bystander):
    with pytest.raises(ResourceExhaustedError, match="larger than max") as caught:
        served.client.generate("x" * (17 << 20))
    assert caught.value.retry_after is None


def test_a_compressed_message_is_inflated_only_up_to_the_size_limit(stub, bystander):
    call = partial(stub.Generate, compression=grpc.Compression.Gzip)
    status, details = refusal(call, pb.GenerateRequest(prompt="x" * (17 << 20)))
    assert status == "RESOURCE_EXHAUSTED"
    assert "Decompressed message larger than max" in details  # and not the later check of the whole message


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("tokenloom.v1.Inference/Generate", b"\x2a\x00"),
        ("tokenloom.v1.Inference/Generate", b"\x2a\x7e" + b"\x22\x00" * 63),
        ("inference.GRPCInferenceService/ModelStreamInfer", b"\x2a\x00"),
    ],
    ids=["messages", "calls in messages", "tensors"],
)
def test_a_message_of_a_million_empty_entries_is_refused_unparsed(served, bystander, path, field):
    with grpc.insecure_channel(served.address) as channel:
        status, details = refusal(channel.unary_stream(f"/{path}"), field * ((2 << 20) // len(field)))
    assert status == "INVALID_ARGUMENT"
    assert "more than 131072 fields" in details


def test_short_texts_do_not_wait_behind_long_ones(served):
    with ThreadPoolExecutor(12) as pool:
        long, answered = [pool.submit(served.client.tokenize, "a b " * 15_000) for _ in range(12)], 0
        while not all(each.done() for each in long):
            answered += len(served.client.tokenize("ab")) == 3
        assert {len(each.result()) for each in long} == {60_001}
    assert answered > 2 * len(long)  # on the event loop, or in one queue, about one would pass for each long one


def test_parallel_tokenize_calls_each_get_their_own_setting(stub):
    def count(special):
        return len(stub.Tokenize(pb.TokenizeRequest(prompt="x" * 2000, add_special_tokens=special)).token_ids)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count, [True, False] * 50)) == [2001, 2000] * 50


def test_the_router_enforces_a_context_that_a_small_cache_lowered(tiny):
    with Server("serve", tiny, "--device=cpu", "--kv-cache-memory=256KiB") as server:
        client = server.ready().client
        assert client.list_models()[0].max_model_len == 512
        [choice] = client.generate(prompt_token_ids=[5] * 511, ignore_eos=True).choices
        assert (len(choice.token_ids), choice.finish_reason) == (1, pb.FINISH_REASON_LENGTH)
        for length in (512, 513, 1000):
            with pytest.raises(InvalidArgumentError, match=f"has {length} tokens; a prompt may have 1 to 511"):
                client.generate(prompt_token_ids=[5] * length, max_tokens=1)

        # Each choice alone nearly fills the cache.
        assert client.generate("Hi", n=3, max_tokens=500, ignore_eos=True).usage.completion_tokens == 1500
        assert server.metric("tokenloom_worker_preemptions_total") > 0
        eventually(server.idle, 10)
