"""The `tokenloom` command, as a person at a terminal meets it."""

import json
import os
import signal

import pytest
import trustme

from tests.support.ports import free_ports
from tests.support.servers import ENDLESS, Server, error_line, eventually, gone, run_command
from tokenloom.client import Client
from tokenloom.tls import ClientTls

ANY_PORTS = ("--port=0", "--http-port=0")


def test_generate_prints_the_answer_to_an_argument_or_to_standard_input(served):
    expected = served.client.generate("Hi", seed=3, max_tokens=9, top_k=5).choices[0].text + "\n"
    flags = ("--address", served.address, "--seed=3", "--max-tokens=9", "--top-k=5")
    for result in (
        run_command("generate", "--stop", "never", "Hi", *flags),
        run_command("generate", "-", *flags, input="Hi"),
    ):
        assert result.stdout == expected.replace("\r", "\n")


def test_chat_sends_the_history_with_each_turn(served):
    messages, expected = [{"role": "system", "content": "Be brief"}], ""
    for line in ("Hi", "More"):
        messages.append({"role": "user", "content": line})
        answer = served.client.generate(messages=messages, temperature=0, max_tokens=6).choices[0].text
        messages.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    flags = ("--address", served.address, "--temperature=0", "--max-tokens=6", "--system=Be brief")
    assert run_command("chat", *flags, input="Hi\n\nMore\n").stdout == expected.replace("\r", "\n")


def test_status_shows_the_model_and_its_worker(served):
    output = run_command("status", "--address", served.address).stdout
    assert "tiny: float32, context 65536" in output
    assert served.client.list_models()[0].workers[0].address in output


def test_bench_sends_the_load_that_it_reports(served):
    before = served.metric("tokenloom_worker_generation_tokens_total")
    flags = ("--requests=6", "--concurrency=2", "--input-tokens=20", "--output-tokens=50", "--json")
    figures = json.loads(run_command("bench", "--address", served.address, *flags).stdout)
    assert served.metric("tokenloom_worker_generation_tokens_total") - before == 300
    assert figures["output_tokens_per_second"] * figures["seconds"] == pytest.approx(300)
    assert 0 < figures["first_token_p50_ms"] <= figures["first_token_p99_ms"] < figures["seconds"] * 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--prot=1"], "arguments: --prot=1 (did you mean --port?); see `tokenloom serve --help`"),
        (["serve", "a", "--quantize=int8", "b"], "unrecognized arguments: b (models go side by side)"),
        (["serve", "--dtype=int3"], "--dtype is 'int3': expected one of auto, bfloat16, float16, float32"),
        (["serve", "--kv-cache-memory=lots"], "--kv-cache-memory is 'lots': expected a size"),
        (
            ["serve", "./no/such/folder", "--workers=2", *ANY_PORTS],
            "'./no/such/folder' is neither a folder nor a hub name",
        ),
        (["worker", ".", *ANY_PORTS], "model '.' has no config.json"),
        (["router"], "needs at least one --worker"),
        (["router", "--worker=nowhere"], "--worker is 'nowhere': expected host:port"),
        (["generate"], "needs a PROMPT"),
        (["generate", "Once", "upon"], "unrecognized arguments: upon (a value with spaces needs quotes)"),
        (["generate", "Hi", "--stop=\udce9"], "--stop is not valid UTF-8"),
        (["frobnicate"], "invalid choice"),
    ],
    ids=lambda value: "" if isinstance(value, str) else ascii(" ".join(value)),
)
def test_a_mistake_gives_one_clear_line(arguments, message):
    assert message in error_line(run_command(*arguments))


def test_a_client_says_when_there_is_no_router_or_the_request_is_bad(served):
    absent = f"127.0.0.1:{free_ports(1)[0]}"
    assert f"no router answers at {absent}" in error_line(run_command("status", "--address", absent))
    assert "top_p is 2.0" in error_line(run_command("generate", "Hi", "--top-p=2", "--address", served.address))


def test_a_proxy_for_downloads_is_not_used_to_reach_a_local_router(served):
    proxy = {"https_proxy": f"http://127.0.0.1:{free_ports(1)[0]}", "no_proxy": "", "NO_PROXY": ""}
    assert run_command("status", "--address", served.address, env=proxy).returncode == 0


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_port_in_use_is_never_shared(served, tiny, command):
    for flag, port in (("--port", served.port), ("--http-port", served.http_port)):
        line = error_line(run_command(command, tiny, *ANY_PORTS, f"{flag}={port}"))
        assert f"cannot listen on 127.0.0.1:{port}: Address already in use; choose another {flag}" in line


def test_serve_keeps_the_routers_variables_from_its_workers(tiny, tmp_path):
    authority, [health_port] = trustme.CA(), free_ports(1)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.crt")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "router.pem")
    variables = {"TOKENLOOM_TLS_CERT": own, "TOKENLOOM_TLS_KEY": own, "TOKENLOOM_HEALTH_PORT": health_port}
    with Server("serve", tiny, "--device=cpu", env={name: str(value) for name, value in variables.items()}) as server:
        eventually(lambda: "router: ready" in server.log or server.process.poll() is not None)
        with Client(server.address, tls=ClientTls(ca)) as client:
            assert client.generate("Hi", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(("name", "workers"), [("SIGINT", 1), ("SIGTERM", 2), ("SIGKILL", 1)])
def test_serve_leaves_no_process_behind(tiny, name, workers):
    sign = signal.Signals[name]
    injected = {"TOKENLOOM_PORT": "tcp://127.0.0.1:50051"}
    with Server("serve", tiny, "--device=cpu", f"--workers={workers}", "--drain-timeout=1", env=injected) as server:
        stream = server.ready(workers).client.stream(**ENDLESS)
        next(stream)
        assert len({sample.labels["worker"] for sample in server.samples() if "worker" in sample.labels}) == workers
        children = server.process.children(recursive=True)
        assert len(children) == 1 + workers
        os.killpg(server.process.pid, sign)  # as a terminal does
        assert server.process.wait(30) == (-sign if sign == signal.SIGKILL else 0)
        eventually(lambda: all(map(gone, children)), 10)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("moment", ["", "loading"], ids=["at once", "while loading"])
def test_ctrl_c_during_start_up_is_quiet_and_leaves_no_process_behind(tiny, moment):
    with Server("serve", tiny, "--device=cpu") as server:
        eventually(lambda: len(server.process.children()) == 2 and moment in server.log)
        children = server.process.children()
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 0
        assert all(map(gone, children))
        assert "Traceback" not in server.log
