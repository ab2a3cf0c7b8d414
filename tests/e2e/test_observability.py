"""Logs, traces, and the gauges that gateways and autoscalers read."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.fleets import fleet, stand_in
from tests.support.ports import free_ports
from tests.support.servers import ENDLESS, Server, eventually
from tokenloom.errors import InvalidArgumentError
from tokenloom.v1.inference_pb2 import EmbedRequest, GenerateRequest
from tokenloom.v1.inference_pb2_grpc import InferenceStub

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
METADATA = [("traceparent", f"00-{TRACE}-{PARENT}-01"), ("tracestate", "vendor=1"), ("x-request-id", "from-mesh")]


@pytest.fixture
def collector():
    """An OTLP collector's URL, and the spans that it has received, each with its service's name."""
    spans = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            for each in request.resource_spans:
                service = attributes(each.resource)["service.name"]
                spans.extend((service, span) for scope in each.scope_spans for span in scope.spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"http://127.0.0.1:{port}", spans
    server.stop(None)


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


def lines(server, **fields):
    return [line for line in map(json.loads, server.log.splitlines()) if fields.items() <= line.items()]


def fail_over(router, doomed, metadata):
    with grpc.insecure_channel(router.address) as channel:
        stream = InferenceStub(channel).StreamGenerate(
            GenerateRequest(prompt="private", max_tokens=200), metadata=metadata
        )
        assert next(stream).request_id == "from-mesh"
        doomed.process.kill()
        list(stream)


def test_a_trace_continues_the_callers_through_the_router_and_each_worker_that_had_the_request(collector):
    url, spans = collector
    workers = stand_in(), stand_in(env={"OTEL_EXPORTER_OTLP_ENDPOINT": url})
    with fleet(*workers, flags=["--otlp-endpoint", url]) as (router, first, second):
        fail_over(router, first, METADATA)
        with grpc.insecure_channel(router.address) as channel:
            unsampled = [("traceparent", f"00-{'1' * 32}-{PARENT}-00")]
            InferenceStub(channel).Generate(GenerateRequest(prompt="Hi", max_tokens=1), metadata=unsampled)
        for server in (router, second):
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(20) == 0

    assert [(service, span.name) for service, span in spans] == [
        ("tokenloom-router", "worker"),
        ("tokenloom-router", "worker"),
        ("tokenloom-router", "text_completion m"),
        ("tokenloom-worker", "generate"),
    ]
    lost, resumed, request, generate = (span for _, span in spans)
    assert {(span.trace_id.hex(), span.trace_state) for _, span in spans} == {(TRACE, "vendor=1")}
    assert request.parent_span_id.hex() == PARENT
    assert lost.parent_span_id == resumed.parent_span_id == request.span_id
    assert generate.parent_span_id == resumed.span_id
    assert (attributes(lost)["error.type"], attributes(resumed)["server.address"]) == ("worker_lost", second.address)
    expected = {"gen_ai.usage.output_tokens": 200, "tokenloom.failovers": 1, "tokenloom.request_id": "from-mesh"}
    assert expected.items() <= attributes(request).items()
    assert "private" not in str(spans)


def test_texts_to_embed_are_traced_and_logged_without_their_words(collector):
    url, spans = collector
    flags = ["--otlp-endpoint", url, "--log-format=json"]
    with fleet(stand_in("--task=embed", *flags), flags=flags) as servers:
        with grpc.insecure_channel(servers[0].address) as channel:
            InferenceStub(channel).Embed(EmbedRequest(texts=["private", "too"]), metadata=METADATA)
        for server in servers:
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(20) == 0
        assert lines(servers[0], request_id="from-mesh", model="m", outcome="ok", prompt_tokens=12)
        assert "private" not in servers[0].log + servers[1].log + str(spans)

    part, request, work = (span for _, span in spans)
    assert (request.name, request.parent_span_id.hex()) == ("embeddings m", PARENT)
    assert (part.parent_span_id, work.parent_span_id) == (request.span_id, part.span_id)
    assert attributes(request)["gen_ai.usage.input_tokens"] == 12


def test_a_collector_that_is_down_and_a_garbled_context_cost_no_request_and_no_exit():
    with fleet(stand_in(), flags=[f"--otlp-endpoint=http://127.0.0.1:{free_ports(1)[0]}"]) as (router, _):
        with grpc.insecure_channel(router.address) as channel:
            garbled = [("traceparent", "00-nonsense"), ("tracestate", "=")]
            assert InferenceStub(channel).Generate(GenerateRequest(prompt="Hi", max_tokens=1), metadata=garbled).choices
        router.process.send_signal(signal.SIGTERM)
        assert router.process.wait(10) == 0


def test_json_logs_follow_a_request_by_its_id_and_hold_no_prompt_unless_asked():
    flags = ["--log-format=json", "--log-level=debug"]
    with fleet(stand_in(), stand_in(*flags), flags=flags) as (router, first, second):
        fail_over(router, first, METADATA)
        with pytest.raises(InvalidArgumentError, match="private"):
            router.client.generate(messages=[{"role": "private", "content": "private"}], request_id='a "b"\n')
        eventually(lambda: lines(router, request_id='a "b"\n', outcome="invalid_argument"))

        moved, ended = lines(router, request_id="from-mesh", trace_id=TRACE, role="router", level="info")
        assert second.address in moved["message"]
        assert {"model": "m", "outcome": "ok", "completion_tokens": 200, "failovers": 1}.items() <= ended.items()
        assert lines(second, request_id="from-mesh", trace_id=TRACE, role="worker", outcome="ok")
        assert "private" not in router.log + second.log

        with Server("router", "--worker", second.address, "--log-prompts") as telling:
            telling.ready().client.generate("private", max_tokens=1)
            eventually(lambda: "prompt='private'" in telling.log)


def test_a_gateway_finds_the_cache_and_an_autoscaler_finds_demand_with_no_worker_at_all(served):
    [config] = [each for each in served.samples() if each.name == "tokenloom_worker_cache_config_info"]
    tokens = int(config.labels["block_size"]) * int(config.labels["num_gpu_blocks"])
    assert tokens == served.metric("tokenloom_worker_kv_cache_capacity_tokens")
    next(stream := served.client.stream(**ENDLESS))
    eventually(lambda: 0 < served.metric("tokenloom_router_kv_cache_usage_ratio") < 1)
    stream.close()

    with fleet(stand_in()) as (router, only), ThreadPoolExecutor() as pool:
        only.process.kill()
        eventually(lambda: router.metric("tokenloom_router_model_batch_capacity", model="m") == 0)
        waiting = pool.submit(router.client.generate, "Hi", max_tokens=1)
        eventually(lambda: router.metric("tokenloom_router_model_requests_queued", model="m") == 1)
        with stand_in(port=only.port):
            assert waiting.result().choices
