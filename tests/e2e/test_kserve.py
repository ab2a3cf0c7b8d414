"""The KServe protocol, through the real tritonclient. tokenloom's own protocol is the oracle."""

import itertools
import json
import queue

import grpc
import pytest

from tests.support.fleets import fleet, running, stand_in
from tests.support.kserve import infer_request, is_final, stub_of, text_of
from tests.support.servers import eventually
from tokenloom.client import Client
from tokenloom.kserve.v2 import kserve_pb2 as pb
from tokenloom_router.frontends.kserve.stream import MAX_OPEN_REQUESTS

EXTRAS = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
KEY = {"authorization": "Bearer secret"}
NAME = "org/model-1.5"


def asking(text="Hi", sampling=None, id="", model="tiny", **inputs):
    given = {"sampling_parameters": sampling} if sampling is not None else {}
    return {"model_name": model, "request_id": id, "inputs": {"text_input": text, **given, **inputs}}


def text_by_id(responses, id, index=0):
    return "".join(each["text_output"][index] for each in responses if each.get("id") == id)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A router with API keys and a short queue, before a worker whose name has a slash and which has an adapter."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "keys").write_text("secret name=team")
    (folder / "adapters/poet").mkdir(parents=True)
    (folder / "adapters/poet/card.json").write_text("{}")
    worker = stand_in(f"--served-model-name={NAME}", "--adapter-dir", folder / "adapters", step=0.001)
    flags = ["--api-keys-file", folder / "keys", f"--max-queue={MAX_OPEN_REQUESTS}"]
    with fleet(worker, flags=flags) as (router, _), Client(router.address, api_key="secret") as client:
        yield router, client


def test_the_server_and_the_model_describe_themselves(served, triton):
    assert triton(served, "is_server_live") is triton(served, "is_server_ready") is True
    assert "statistics" in triton(served, "get_server_metadata")["extensions"]
    names = (("tiny", ""), ("tiny", "1"), ("tiny", "2"), ("other", ""))
    ready = [triton(served, "is_model_ready", model_name=name, model_version=version) for name, version in names]
    assert ready == [True, True, False, False]

    metadata = triton(served, "get_model_metadata", model_name="tiny")
    config = triton(served, "get_model_config", model_name="tiny")["config"]
    assert metadata["inputs"][0] == {"name": "text_input", "datatype": "BYTES", "shape": ["1"]}
    assert config["output"][0] == {"name": "text_output", "data_type": "TYPE_STRING", "dims": ["-1"]}
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert [each["name"] for each in config["input"] if not each.get("optional")] == ["text_input"]
    for side in ("input", "output"):
        assert [each["name"] for each in config[side]] == [each["name"] for each in metadata[f"{side}s"]]
    missing = triton(served, "get_model_metadata", model_name="other")
    assert missing["status"] == "StatusCode.NOT_FOUND"
    assert "tiny" in missing["error"]


def test_a_whole_answer_starts_with_the_prompt_unless_that_is_excluded(served, triton):
    sampling = {"seed": 5, "max_tokens": 12, "n": 2, "top_k": 40, "ignore_eos": True}
    texts = [choice.text for choice in served.client.generate("Café", **sampling).choices]
    answer = triton(served, "infer", **asking("Café", sampling, "a"), outputs=["text_output", *EXTRAS])
    expected = {"id": "a", "seed": 5, "triton_final_response": True, "text_output": ["Café" + text for text in texts]}
    assert answer == expected
    assert triton(served, "infer", **asking("Café", sampling, exclude_input_in_output=True))["text_output"] == texts
    assert triton(served, "stream", requests=[asking("Café", sampling, "a")]) == [expected]


def test_parameters_may_be_strings_or_be_in_the_map_of_the_request(served, triton):
    sampling = {"seed": 3, "max_tokens": 30, "temperature": 0.7, "ignore_eos": True}
    expected = ["Hi" + served.client.generate("Hi", **sampling).choices[0].text]
    as_strings = {name: json.dumps(value) for name, value in sampling.items()}
    assert triton(served, "infer", **asking(sampling=as_strings))["text_output"] == expected
    assert triton(served, "infer", **asking(), parameters=sampling, priority=2)["text_output"] == expected
    short = triton(served, "infer", **asking(sampling={"ignore_eos": True}, return_num_output_tokens=True))
    assert short["num_output_tokens"] == [16]


def test_a_stream_gives_deltas_with_the_extra_outputs_that_are_switched_on(served, triton):
    sampling = {"seed": 1, "max_tokens": 400, "n": 2, "logprobs": 2, "ignore_eos": True}
    whole = served.client.generate("Hi", **sampling)
    request = asking("Hi", sampling, "a", stream=True, **{f"return_{name}": True for name in EXTRAS})
    *early, last = responses = triton(served, "stream", requests=[request])
    assert [each["triton_final_response"] for each in responses] == [False] * len(early) + [True]
    assert (early[0]["finish_reason"], last["finish_reason"]) == (["None"] * 2, ["length"] * 2)
    assert last["num_input_tokens"] == [whole.usage.prompt_tokens]
    for index, choice in enumerate(whole.choices):
        assert text_by_id(responses, "a", index) == choice.text
        assert sum(each["num_output_tokens"][index] for each in responses) == 400
        assert last["cumulative_logprob"][index] == pytest.approx(sum(score.logprob for score in choice.logprobs))
        steps = [step for each in responses for step in json.loads(each["logprobs"][index])]
        for step, score in zip(steps, choice.logprobs, strict=True):
            assert step[str(score.token_id)]["logprob"] == score.logprob
            assert [step[str(other.token_id)]["rank"] for other in score.top] == [1, 2]


def test_an_answer_follows_its_constraint(served, triton):
    def answer(**constraint):
        request = asking(sampling={"max_tokens": 40, **constraint}, exclude_input_in_output=True)
        return triton(served, "infer", **request)["text_output"][0]

    assert json.loads(answer(json_schema={"type": "integer", "minimum": 3, "maximum": 5})) in (3, 4, 5)
    assert answer(structured_outputs={"choice": ["a.b (c)", "é+[x]"]}) in ("a.b (c)", "é+[x]")


def test_requests_share_a_stream_and_a_bad_one_harms_no_other(served, triton):
    def sampling(seed):
        return {"seed": seed, "max_tokens": 200, "ignore_eos": True}

    requests = [asking("Hi", sampling(seed), str(seed), stream=True) for seed in range(8)]
    requests[3:3] = [asking(sampling={"top_p": 2}), asking(sampling={"lora_name": "none"})]
    responses = triton(served, "stream", requests=requests)
    for seed in range(8):
        assert text_by_id(responses, str(seed)) == served.client.generate("Hi", **sampling(seed)).choices[0].text
    ids = [each["id"] for each in responses if "id" in each]
    assert len(list(itertools.groupby(ids))) > 8  # they ran at once
    errors = sorted(each["error"] for each in responses if "error" in each)
    assert [error.split()[0] for error in errors] == ["adapter", "top_p"]


def test_an_error_keeps_its_id_or_on_request_ends_the_call(served, triton):
    with stub_of(served) as stub:
        [failed] = stub.ModelStreamInfer(iter([infer_request(id="x", max_tokens=0)]))
    assert (failed.infer_response.id, is_final(failed.infer_response)) == ("x", True)
    assert "max_tokens is 0" in failed.error_message
    [ended] = triton(served, "stream", requests=[asking(model="other")], headers={"triton_grpc_error": "true"})
    assert ended["status"] == "StatusCode.NOT_FOUND"


def _raw(*contents):
    request = pb.ModelInferRequest(raw_input_contents=contents)
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1])
    return request


def _changed(**fields):
    request = infer_request()
    request.inputs[0].MergeFrom(pb.ModelInferRequest.InferInputTensor(**fields))
    return request


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (pb.ModelInferRequest(), "text_input is missing"),
        (_raw(b"Hi"), "4-byte little-endian length"),
        (_raw(b"\1\0\0\0\xff"), "not valid UTF-8"),
        (_raw(b"", b""), "2 entries, for 1 inputs"),
        (_changed(name="prompt"), "no input 'prompt'; there are text_input"),
        (_changed(datatype="INT32"), "it must be BYTES"),
        (_changed(shape=[2]), "has shape [1, 2]"),
        (_changed(contents={"bytes_contents": [b"more"]}), "has 2 elements"),
        (infer_request(stream=True), "call ModelStreamInfer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_refused_with_the_reason_and_counted(served, sent, message):
    before = served.metric("tokenloom_router_requests_total", outcome="invalid_argument")
    with stub_of(served) as stub, pytest.raises(grpc.RpcError) as raised:
        stub.ModelInfer(sent)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in raised.value.details()
    assert served.metric("tokenloom_router_requests_total", outcome="invalid_argument") == before + 1


def test_statistics_count_successes_and_failures(served, triton):
    def counts():
        [model] = triton(served, "get_inference_statistics", model_name="tiny")["model_stats"]
        assert model["version"] == "1"
        return [int(model["inference_stats"][name].get("count", 0)) for name in ("success", "queue", "fail")]

    eventually(served.idle)
    before = counts()
    triton(served, "stream", requests=[asking(), asking(), asking(sampling={"max_tokens": 10**6})])
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [2, 2, 1]


def test_a_timeout_or_a_cancelled_call_frees_its_requests(served, triton):
    endless = {"max_tokens": 60_000, "ignore_eos": True}
    assert triton(served, "infer", **asking(sampling=endless), timeout=50_000)["status"].endswith("DEADLINE_EXCEEDED")
    with stub_of(served) as stub:
        call = stub.ModelStreamInfer(infer_request(id=id, stream=True, **endless) for id in "abc")
        eventually(lambda: next(call) and running(served) == 3)
        call.cancel()
        eventually(served.idle)


def test_keys_are_asked_for_on_all_but_the_probes(guarded, triton):
    router, _ = guarded
    assert triton(router, "is_server_ready") is True
    [on_stream] = triton(router, "stream", requests=[asking(sampling="{")])
    refusals = (on_stream, triton(router, "infer", **asking()), triton(router, "is_model_ready", model_name=NAME))
    assert {each["status"] for each in refusals} == {"StatusCode.UNAUTHENTICATED"}
    before = router.metric("tokenloom_router_key_requests_total", "secret", key="team", outcome="ok")
    assert "text_output" in triton(router, "infer", **asking(model=NAME), headers=KEY)
    assert router.metric("tokenloom_router_key_requests_total", "secret", key="team", outcome="ok") == before + 1


def test_an_adapter_is_chosen_by_lora_name_or_as_the_model(guarded, triton):
    router, client = guarded
    base, tuned = ("Hi" + client.generate("Hi", seed=0, max_tokens=16, adapter=a).choices[0].text for a in ("", "poet"))
    assert base != tuned
    for request in (
        asking("Hi", {"seed": 0, "lora_name": "poet"}, model=NAME),
        asking("Hi", {"seed": 0}, model="poet"),
    ):
        assert triton(router, "infer", **request, headers=KEY)["text_output"] == [tuned]
    index = triton(router, "get_model_repository_index", headers=KEY)["models"]
    assert [each["name"] for each in index] == [NAME, "poet"]
    assert triton(router, "get_model_metadata", model_name="poet", headers=KEY)["name"] == "poet"


def test_more_requests_on_a_stream_than_the_queue_holds_wait_and_are_all_answered(guarded):
    router, _ = guarded
    count = 2 * MAX_OPEN_REQUESTS
    with stub_of(router) as stub:
        requests = (infer_request(id=str(number), max_tokens=4) for number in range(count))
        responses = list(stub.ModelStreamInfer(requests, metadata=tuple(KEY.items())))
    assert not any(each.error_message for each in responses)
    assert sorted(int(each.infer_response.id) for each in responses) == list(range(count))


def test_a_stream_outlives_its_worker_and_readiness_follows_the_workers():
    with fleet(stand_in(), stand_in()) as (router, first, second), stub_of(router) as stub:
        expected = router.client.generate("Hi", seed=0, max_tokens=200).choices[0].text
        requests = queue.Queue()
        call = stub.ModelStreamInfer(iter(requests.get, None), timeout=60)
        for id in "ab":
            requests.put(infer_request(id=id, stream=True, seed=0, max_tokens=200))
        requests.put(None)
        responses = [next(call)]
        eventually(lambda: running(first) or running(second))
        (first if running(first) else second).process.kill()
        responses += call
        for id in "ab":
            assert (
                "".join(text_of(each.infer_response) for each in responses if each.infer_response.id == id) == expected
            )
        assert router.metric("tokenloom_router_failovers_total") >= 1

        for worker in (first, second):
            worker.process.kill()
        eventually(lambda: not stub.ServerReady(pb.ServerReadyRequest()).ready)
        assert stub.ServerLive(pb.ServerLiveRequest()).live
        assert not stub.ModelReady(pb.ModelReadyRequest(name="m")).ready
