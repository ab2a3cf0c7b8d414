"""Seeded odd requests over tokenloom's gRPC and KServe's. Each example sends one request."""

import json
import queue
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzz_rounds import each_round, one_round, watched
from tests.support.fuzzing import DEEP, ODD_VALUES, mostly
from tests.support.kserve import is_final, stub_of
from tokenloom.kserve.v2 import kserve_pb2 as kserve
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1.inference_pb2_grpc import InferenceStub

PATIENCE = 60  # seconds
TOKEN = st.integers(0, 299)
WORDS = st.text(max_size=30) | st.sampled_from(["", "<s>", "</s>", "ENDING", "\0", "{{ x }}", "é" * 300])
SCHEMAS = [{}, {"type": "integer"}, {"enum": ["é", 1]}, {"$ref": "#"}, {"type": "object", "required": ["a"]}, False]
PATTERNS = st.sampled_from(["a+", "", "(", "[^\\s\\S]", "\\d{3}", "a{99999999}", "(?=a)"]) | st.text(
    "ab|*()[]\\.", max_size=8
)
SAMPLING = {
    "min_tokens": st.integers(0, 2),
    "stop": st.lists(st.text(min_size=1, max_size=2), max_size=3),
    "stop_token_ids": st.lists(TOKEN, max_size=3) | st.just(list(range(1, 300))),
    "ignore_eos": st.booleans(),
    "n": st.integers(1, 5),
    "temperature": st.floats(0, 1e6),
    "top_p": st.floats(0, 1),
    "top_k": st.integers(0, 400),
    "min_p": st.floats(0, 1),
    "seed": st.integers(-(2**63), 2**63 - 1),
    "repetition_penalty": st.floats(0.01, 100),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "logit_bias": st.dictionaries(TOKEN, st.floats(-100, 100), max_size=3),
    "logprobs": st.integers(0, 20),
    "priority": st.integers(-2, 2),
    "cache_salt": WORDS,
    "json_schema": st.sampled_from(SCHEMAS).map(json.dumps),
    "regex": PATTERNS,
    "grammar": st.sampled_from(['start: "a" start | "b"', "start: start", "start:", 'start: "a"*', "start: <[5]>"]),
}


def some(strategies, most):
    pairs = st.one_of([st.tuples(st.just(name), strategy) for name, strategy in strategies.items()])
    return st.lists(pairs, max_size=most).map(dict)


def anything(field):
    """Any value that the wire can carry, so a field that is added later is fuzzed too."""
    if (kind := field.message_type) and kind.GetOptions().map_entry:
        return st.dictionaries(*map(anything, kind.fields), max_size=2)
    one = some(every_field(kind), 4) if kind else {
        Field.TYPE_BOOL: st.booleans(),
        Field.TYPE_STRING: WORDS,
        Field.TYPE_BYTES: st.binary(max_size=12),
        Field.TYPE_DOUBLE: st.floats(),
        Field.TYPE_ENUM: st.integers(-1, 5),
        Field.TYPE_INT32: st.sampled_from([-(2**31), -1, 0, 1, 21, 129, 300, 65536, 2**31 - 1]),
        Field.TYPE_INT64: st.sampled_from([-(2**63), -1, 0, 1, 2, 2**63 - 1]),
        Field.TYPE_UINT64: st.sampled_from([0, 1, 2**64 - 1]),
    }[field.type]  # fmt: skip
    return st.lists(one, max_size=3) if field.is_repeated else one


def every_field(descriptor):
    return {field.name: anything(field) for field in descriptor.fields}


def merged(*parts):
    return st.tuples(*parts).map(lambda drawn: {name: value for part in drawn for name, value in part.items()})


MESSAGES = st.lists(
    merged(
        st.fixed_dictionaries({"role": st.sampled_from(["user", "system", "assistant", "tool"]), "content": WORDS}),
        mostly(st.just({}), some(every_field(pb.Message.DESCRIPTOR), 1)),
    ),
    min_size=1,
    max_size=3,
)
TOOLS = st.lists(
    st.fixed_dictionaries({"name": st.just("f") | WORDS, "parameters": SAMPLING["json_schema"]}), max_size=2
)
SHORT = st.fixed_dictionaries({"max_tokens": st.integers(2, 8)})
GENERATE = merged(
    SHORT,
    st.fixed_dictionaries({"prompt": WORDS})
    | st.fixed_dictionaries({"prompt_token_ids": st.lists(TOKEN, min_size=1, max_size=40)})
    | merged(
        st.fixed_dictionaries({"messages": MESSAGES}),
        some({"tools": TOOLS, "tool_choice": st.sampled_from(["auto", "none", "required", "f"])}, 2),
    ),
    some(SAMPLING | {"prompt_logprobs": st.integers(0, 20)}, 5),
    some(every_field(pb.GenerateRequest.DESCRIPTOR), 1),
).map(lambda fields: pb.GenerateRequest(**fields))
CONVERSIONS = st.one_of(
    some(every_field(kind.DESCRIPTOR) | usual, 2).map(lambda fields, kind=kind: kind(**fields))
    for kind, usual in ((pb.TokenizeRequest, {"messages": MESSAGES}), (pb.DetokenizeRequest, {}))
)

OTHER_NAMES = [
    "lora_name",
    "best_of",
    "bad_words",
    "guided_json",
    "guided_choice",
    "structured_outputs",
    "timeout",
    "x",
]
PARAMETERS = merged(
    SHORT,
    some(SAMPLING, 4),
    some(dict.fromkeys([*SAMPLING, *OTHER_NAMES], st.sampled_from([*ODD_VALUES, {"json": DEEP}, {"choice": [""]}])), 1),
)
SWITCHES = ("stream", "exclude_input_in_output", "return_logprobs", "return_cumulative_logprob", "return_finish_reason")
SOME_SWITCHES = some(dict.fromkeys(SWITCHES, st.booleans()), 3)
DEPTHS = st.sampled_from([900, 5000])  # one that json reads, and one that it does not
ODD_BYTES = mostly(st.none(), st.none() | st.binary(max_size=8))
ODD_PARTS = mostly(st.just({}), some(every_field(kserve.ModelInferRequest.DESCRIPTOR), 1))


@st.composite
def infer_requests(draw):
    request, parameters = kserve.ModelInferRequest(), draw(PARAMETERS)
    inputs = {"text_input": draw(WORDS), **draw(SOME_SWITCHES)}
    if draw(st.booleans()):
        depth = draw(DEPTHS)
        inputs["sampling_parameters"] = json.dumps(parameters).replace(json.dumps(DEEP), "[" * depth + "]" * depth)
    else:
        for name, value in parameters.items():
            request.parameters[name].string_param = json.dumps(value).strip('"')
    for name, value in inputs.items():
        text = isinstance(value, str)
        request.inputs.add(name=name, datatype="BYTES" if text else "BOOL", shape=[1])
        raw = struct.pack("<I", len(value.encode())) + value.encode() if text else bytes([value])
        request.raw_input_contents.append(raw if (odd := draw(ODD_BYTES)) is None else odd)
    request.MergeFrom(kserve.ModelInferRequest(**draw(ODD_PARTS)))
    return request


def refused(call, request):
    try:
        call(request)
    except grpc.RpcError as error:
        if error.code().name not in ("INVALID_ARGUMENT", "NOT_FOUND") and "its timeout of" not in error.details():
            raise
        return True
    return False


def bystander(served):
    responses = served.client.stream("Look on", seed=1, max_tokens=100, ignore_eos=True, logprobs=0, timeout=PATIENCE)
    choices = [response.choices[0] for response in responses]
    return "".join(each.text for each in choices), [score for each in choices for score in each.logprobs]


@each_round
def test_any_request_over_grpc_is_answered_or_refused_and_harms_no_other(served, number):
    def call(request, stream):
        method = getattr(stub, type(request).__name__.removesuffix("Request"))
        if not isinstance(request, pb.GenerateRequest):
            method(request, timeout=PATIENCE)
            return
        responses = [*stub.StreamGenerate(request, timeout=PATIENCE)] if stream else [method(request, PATIENCE)]
        ended = [choice.index for each in responses for choice in each.choices if choice.finish_reason]
        assert sorted(ended) == list(range(request.n or 1))

    @one_round(number)
    @given(mostly(GENERATE, CONVERSIONS), st.booleans())
    def send(request, stream):
        count(request.SerializeToString(deterministic=True), refused(partial(call, stream=stream), request))

    with grpc.insecure_channel(served.address) as channel, watched(served, "gRPC", partial(bystander, served)) as count:
        stub = InferenceStub(channel)
        send()


@each_round
def test_any_request_over_kserve_is_answered_or_refused_and_its_stream_goes_on(served, number):
    def alone(request):
        assert is_final(stub.ModelInfer(request, timeout=PATIENCE))

    def refused_on_stream(request):
        requests.put(request)
        while not is_final((response := reader.submit(next, call).result(PATIENCE)).infer_response):
            assert not response.error_message
        assert response.infer_response.id == request.id
        assert "the router failed" not in response.error_message
        return bool(response.error_message)

    @one_round(number)
    @given(infer_requests(), st.booleans())
    def send(request, on_stream):
        outcome = refused_on_stream(request) if on_stream else refused(alone, request)
        count(request.SerializeToString(deterministic=True), outcome)

    requests = queue.Queue()
    with stub_of(served) as stub, ThreadPoolExecutor(1) as reader:
        call = stub.ModelStreamInfer(iter(requests.get, None))
        try:
            with watched(served, "KServe", partial(bystander, served)) as count:
                send()
        finally:
            call.cancel()
            requests.put(None)


@pytest.mark.parametrize(
    "path",
    [
        "tokenloom.v1.Inference/Generate",
        "tokenloom.v1.Inference/StreamGenerate",
        "inference.GRPCInferenceService/ModelInfer",
        "inference.GRPCInferenceService/ModelStreamInfer",
    ],
)
@pytest.mark.parametrize("data", [b"\xff\xff", b"\x1a\x01\xff"], ids=["no message", "a string that is not UTF-8"])
def test_bytes_that_are_no_request_are_the_client_s_fault(served, path, data):
    with grpc.insecure_channel(served.address) as channel, pytest.raises(grpc.RpcError) as raised:
        list(channel.unary_stream(f"/{path}")(data, timeout=PATIENCE))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
