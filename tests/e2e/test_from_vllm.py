"""What tools that were written for vLLM read from the HTTP port."""

import re
from importlib.metadata import version

import jsonschema
import pytest

from tests.support.docs import ROOT
from tests.support.http import call
from tests.support.servers import ENDLESS, eventually


def test_the_gauges_that_gateways_read_follow_the_load(served):
    streams = [served.client.stream(**ENDLESS) for _ in range(2)]
    for stream in streams:
        next(stream)
    assert served.metric("vllm:num_requests_running", model_name="tiny") == 2
    assert served.metric("vllm:num_requests_waiting", model_name="tiny") == 0
    eventually(lambda: 0 < served.metric("vllm:kv_cache_usage_perc", model_name="tiny") < 1)
    for stream in streams:
        stream.close()
    eventually(served.idle)


def test_the_metrics_that_the_guide_names_exist(served):
    named = set(re.findall(r"tokenloom_(?:router|worker)_\w+", (ROOT / "docs/start/from-vllm.md").read_text()))
    assert named <= {sample.name.removesuffix("_count") for sample in served.samples()}


def test_the_description_has_every_route_and_tells_good_bodies_from_bad(served):
    assert call(served, "/version").json == {"version": version("tokenloom")}
    document = call(served, "/openapi.json").json
    assert {"/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/models/{id}"} <= document["paths"].keys()
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]
    schema, chat = body["schema"] | document, {"messages": [{"role": "user", "content": "Hi"}], "top_k": 3}
    jsonschema.validate(chat, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(chat | {"top_k": "many"}, schema)
