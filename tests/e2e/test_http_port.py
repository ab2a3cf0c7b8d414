"""The HTTP port under keys, TLS, overload, stalled clients and a drain. It must be no way round what gRPC enforces."""

import contextlib
import json
import select
import signal
import socket
import ssl

import openai
import pytest
import trustme

from tests.e2e.test_security import issue, serving
from tests.support.fleets import stand_in
from tests.support.http import call, events, read_reply, sdk, send_raw
from tests.support.servers import ENDLESS, Server, eventually
from tests.support.stand_in_worker import answer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions

SHORT = {"prompt": "Hi", "max_tokens": 1}
KEY = "authorization: Bearer secret\r\n"
KEYED = {"authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    (adapter := tmp_path_factory.mktemp("adapters") / "poet").mkdir()
    (adapter / "card.json").write_text("{}")
    with stand_in("--max-batch-size=32", "--adapter-dir", adapter.parent, step=0.001) as worker:
        yield worker


@pytest.fixture(scope="module")
def strict(worker, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("secret name=alice\n")
    flags = ("--api-keys-file", keys, "--max-queue=0", "--reader-timeout=2", "--log-format=json")
    with Server("router", "--worker", worker.address, *flags) as router:
        yield router.ready()
        assert "Traceback" not in router.log


def test_all_but_health_and_metrics_need_a_key(strict):
    posts = [
        (path, b"not even JSON") for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")
    ]
    for path, body in (*posts, ("/v1/models", None), ("/v1/models/m", None), ("/tokenizer_info", None)):
        assert call(strict, path, body).status == call(strict, path, body, {"x-api-key": "wrong"}).status == 401
    with sdk(strict, "wrong") as client, pytest.raises(openai.AuthenticationError, match="not valid"):
        client.models.list()
    assert call(strict, "/health").status == call(strict, "/metrics").status == 200
    assert strict.metric("tokenloom_router_requests_total", outcome="unauthenticated") >= 4
    one = call(strict, "/metrics?name[]=tokenloom_router_workers_ready", None, KEYED).text
    assert [line for line in one.splitlines() if line[0] != "#"] == ["tokenloom_router_workers_ready 1.0"]


def test_a_web_page_is_served_only_if_its_origin_is_allowed_and_can_then_read_answers_and_errors(worker):
    ours, asking = "http://localhost:3000", {"access-control-request-method": "POST"}
    with Server("router", "--worker", worker.address, "--allowed-origins", ours) as router:
        router.ready()
        for origin in ("https://other.example", "http://localhost:3001", "http://localhost:3000.example", "null"):
            simple = call(router, "/v1/completions", SHORT, {"origin": origin, "content-type": "text/plain"})
            preflight = call(router, "/v1/completions", None, {"origin": origin, **asking}, method="OPTIONS")
            for reply in (simple, preflight):
                assert (reply.status, reply.headers["access-control-allow-origin"]) == (403, None)
        assert router.metric("tokenloom_router_requests_total") == 0

        headers = {"origin": ours, **asking, "access-control-request-headers": "authorization,x-stainless-os"}
        preflight = call(router, "/v1/completions", None, headers, method="OPTIONS")
        assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
        replies = [call(router, "/v1/completions", body, {"origin": ours}) for body in (SHORT | {"stream": True}, b"{")]
        assert [(each.status, each.headers["access-control-allow-origin"]) for each in (preflight, *replies)] == [
            (status, ours) for status in (200, 200, 400)
        ]
        assert call(router, "/v1/completions", SHORT, {"origin": "vscode-webview://abc"}).status == 200

        port = router.http_port
        assert call(router, "/v1/models", None, {"host": f"rebound.example:{port}"}).status == 403
        for host in (f"localhost:{port}", f"[::1]:{port}", f"host.docker.internal:{port}", "proxied.example"):
            assert call(router, "/v1/models", None, {"host": host}).status == 200


def test_no_origin_is_allowed_by_default_but_a_call_with_a_key_passes(strict):
    page = {"origin": "http://localhost:3000"}
    assert call(strict, "/metrics", None, page).status == 403
    keyed = call(strict, "/v1/completions", SHORT, page | KEYED)
    assert (keyed.status, keyed.headers["access-control-allow-origin"]) == (200, None)


def test_a_request_keeps_its_key_id_and_trace(strict):
    headers = {"x-api-key": "secret", "x-request-id": "a1", "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    assert call(strict, "/v1/completions", SHORT, headers).headers["x-request-id"] == "a1"
    [line] = [json.loads(line) for line in strict.log.splitlines() if '"a1"' in line]
    assert (line["key"], line["trace_id"], line["outcome"]) == ("alice", "ab" * 16, "ok")


def test_an_adapter_is_listed_and_chosen_as_a_model(strict):
    with sdk(strict, "secret") as client:
        assert [(model.id, model.parent) for model in client.models.list()] == [("m", None), ("poet", "m")]
        reply = client.completions.create(model="poet", prompt=[9], seed=0, extra_body={"return_token_ids": True})
    assert (reply.model, reply.choices[0].token_ids) == ("poet", answer("m", [9], 16, "{}"))


def test_the_default_length_of_a_completion_yields_to_the_context(strict):
    assert call(strict, "/v1/completions", {"prompt": [9] * 65533}, KEYED).json["usage"]["completion_tokens"] == 3


def test_unfinished_bodies_are_bounded_together_and_small_ones_still_pass(worker):
    start = f"POST /tokenize HTTP/1.1\r\ncontent-length: {16 << 20}\r\n\r\n".encode() + b" " * ((16 << 20) - 1)
    large = {"prompt": "a", "padding": "x" * 100_000}
    with Server("router", "--worker", worker.address) as router:
        with contextlib.ExitStack() as stack:
            address = "127.0.0.1", router.ready().http_port
            writers = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(17)]
            for writer in writers:
                writer.sendall(start)
            # One more than fit, so one of them is refused.
            [refused, *_] = eventually(lambda: select.select(writers, [], [], 1)[0])
            assert read_reply(refused).status == 429
            assert call(router, "/v1/completions", SHORT).status == 200
        eventually(lambda: call(router, "/tokenize", large).status == 200)


def test_a_full_queue_says_when_to_retry_and_a_long_list_does_not_fill_it_against_itself(strict):
    with send_raw(strict, ENDLESS | {"n": 32}, KEY):
        eventually(lambda: strict.metric("tokenloom_router_requests_running"))
        for body in (SHORT, SHORT | {"prompt": ["a", "b"], "stream": True}):
            reply = call(strict, "/v1/completions", body, KEYED)
            assert (reply.status, reply.headers["retry-after"], reply.headers["retry-after-ms"]) == (429, "1", "1000")
    eventually(strict.idle)
    prompts = [[10 + index] for index in range(100)]
    reply = call(strict, "/v1/completions", {"prompt": prompts, "seed": 0, "return_token_ids": True}, KEYED)
    assert [choice["token_ids"] for choice in reply.json["choices"]] == [answer("m", each, 16) for each in prompts]


def test_clients_that_stall_or_send_endless_headers_are_dropped(strict):
    starts = (b"", b"POST /v1/comp", f"POST /tokenize HTTP/1.1\r\n{KEY}content-length: 9\r\n\r\n{{".encode())
    with contextlib.ExitStack() as stack:
        *writers, flood = (
            stack.enter_context(socket.create_connection(("127.0.0.1", strict.http_port), 60)) for _ in range(4)
        )
        for writer, start in zip(writers, starts, strict=True):
            writer.sendall(start)
        flood.sendall(b"GET /health HTTP/1.1\r\nlong: " + b"x" * 66_000)
        assert read_reply(flood).status == 400

        stack.enter_context(send_raw(strict, ENDLESS | {"n": 32, "stream": True}, KEY, window=1024))
        eventually(lambda: strict.metric("tokenloom_router_requests_running"))
        eventually(strict.idle)
        for writer in writers:
            with contextlib.suppress(ConnectionResetError):
                assert writer.recv(1) == b""
    assert call(strict, "/v1/completions", SHORT, KEYED).status == 200


def test_under_tls_only_metrics_and_health_are_plain_and_certificates_are_checked_and_replaced(worker, tmp_path):
    def context(ca, cert=None, key=None):
        made = ssl.create_default_context(cafile=ca)
        if cert:
            made.load_cert_chain(cert, key)
        return made

    def answers(tls):
        with contextlib.suppress(OSError):
            return call(router, "/v1/completions", SHORT, tls=tls).status == 200
        return False

    old, new = trustme.CA(), trustme.CA()
    files, before = (issue(tmp_path / name, old, "127.0.0.1") for name in ("router", "old"))
    after = issue(tmp_path / "new", new, "127.0.0.1")
    with Server("router", "--worker", worker.address, *serving(*files)) as router:
        assert call(router.ready(), "/health").status == call(router, "/metrics").status == 200
        assert call(router, "/v1/completions", SHORT).status == call(router, "/v1/models").status == 403
        assert answers(context(*before))
        assert not answers(context(before[0]))
        assert not answers(context(before[0], *after[1:]))

        issue(tmp_path / "router", new, "127.0.0.1")
        eventually(lambda: answers(context(*after)))
        assert not answers(context(after[0], *before[1:]))
        assert "Traceback" not in router.log


@pytest.mark.parametrize("flags", [(), ("--drain-delay=0",)])
def test_a_drain_lets_streams_go_on_refuses_new_ones_and_ends_the_rest_with_an_error(worker, flags):
    with Server("router", "--worker", worker.address, "--drain-timeout=60", *flags) as router:
        with send_raw(router.ready(), ENDLESS | {"stream": True}) as stream, send_raw(router, ENDLESS) as whole:
            eventually(lambda: router.metric("tokenloom_router_requests_running") == 2)
            router.process.terminate()
            eventually(lambda: call(router, "/v1/completions", SHORT).status == 503)
            health = call(router, "/health")
            assert (health.status, health.headers["connection"]) == (503, "close")
            assert router.metric("tokenloom_router_requests_running") == 2

            router.process.send_signal(signal.SIGINT)
            *chunks, last = events(read_reply(stream).read().decode())
            assert chunks
            assert "shut down" in last["error"]["message"]
            assert read_reply(whole).status == 503
        assert router.process.wait(60) == 0
        assert "Traceback" not in router.log
