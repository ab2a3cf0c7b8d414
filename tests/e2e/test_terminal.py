"""`chat`, `generate --input`, `status --watch` and `bench --sweep`, as a person at a terminal meets them."""

import contextlib
import itertools
import json
import re
import sys

import grpc
import pytest

from tests.support.fleets import fleet, stand_in
from tests.support.servers import error_line, eventually, run_command
from tests.support.terminals import CTRL_C, CTRL_D, UP, Terminal
from tokenloom.client import Client
from tokenloom.v1.inference_pb2 import GenerateRequest
from tokenloom.v1.inference_pb2_grpc import InferenceStub

FEW = {"seed": 0, "max_tokens": 5}


@pytest.fixture(scope="module")
def router():
    """Its answers depend on all of the prompt, never end early, and come a few at a time."""
    worker = stand_in("--max-batch-size=2", "--max-model-len=20000", step=0.002)
    with fleet(worker, flags=["--max-queue=8", "--log-prompts", "--log-format=json"]) as (router, worker):
        router.worker = worker
        yield router


def flags(router, **options):
    return ["--address", router.address, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]


def asked(router, terminal, keys):
    """The roles and the user's messages that the router gets for these keys."""

    def prompts():
        return [entry["prompt"] for entry in map(json.loads, router.log.split("\n")[:-1]) if entry.get("prompt")]

    terminal.wait_for("\n> ")
    before = len(prompts())
    terminal.type(keys)
    terminal.wait_for(r"\[\d+ tokens")
    [prompt] = eventually(lambda: prompts()[before:])
    return re.sub(r"(?s)assistant: .*?\nuser", "assistant\nuser", prompt).split("\n")


def test_chat_keeps_history_and_follows_its_commands(router):
    with Terminal("chat", *flags(router, **FEW)) as terminal:
        terminal.wait_for("Talking to m")
        assert asked(router, terminal, "one\n") == ["user: one"]
        assert asked(router, terminal, UP + "!\n") == ["user: one", "assistant", "user: one!"]
        assert asked(router, terminal, "/retry\n") == ["user: one", "assistant", "user: one!"]
        terminal.type("/undo\n")
        terminal.wait_for("forgotten")
        assert asked(router, terminal, '"""a\n b"""\n') == ["user: one", "assistant", "user: a", " b"]
        terminal.type("/clear\n")
        terminal.wait_for("forgotten")
        assert asked(router, terminal, "/etc/hosts is what?\n") == ["user: /etc/hosts is what?"]
        terminal.wait_for("> ")
        terminal.type("/what\n")
        terminal.wait_for("/retry +answer(?s:.*)\n> ")
        terminal.type(CTRL_D)
        assert terminal.status() == 0


def test_ctrl_c_stops_only_the_reply_or_the_line_being_typed(router):
    with Terminal("chat", *flags(router)) as terminal:
        terminal.wait_for("> ")
        terminal.type("Go on\n")
        terminal.wait_for("Go on\n(?s:.{20})")  # long before the reply's end
        terminal.type(CTRL_C)
        terminal.wait_for(r"\[stopped\](?s:.*)> ")
        eventually(router.worker.idle)
        terminal.type("half a line")
        terminal.wait_for("half a line")
        terminal.type(CTRL_C)
        terminal.wait_for("Ctrl-D or /exit leaves(?s:.*)> ")
        terminal.type("x" * 30 + "\n")
        terminal.wait_for("x\n(?s:.{20})")
        terminal.type(CTRL_C)
        eventually(lambda: re.search(r"user: Go on\\nassistant: .+\\nuser: x{30}", router.log))
        terminal.wait_for(r"\[stopped\](?s:.*)> ")
        terminal.type("/exit\n")
        assert terminal.status() == 0


def test_a_client_streams_on_after_an_interruption_at_any_line_of_a_stream(router):
    """A signal's handler can raise between any two lines that the main thread runs, gRPC's own included."""

    def interrupt(stream, lines):
        left = itertools.count(lines, -1)

        def trace(frame, event, _):
            if event in ("line", "return") and next(left) == 0:
                raise KeyboardInterrupt
            return trace

        next(stream)
        sys.settrace(trace)
        list(stream)

    with Client(router.address) as client:
        for lines in range(40):
            with contextlib.closing(client.stream("Hi", timeout=20)) as stream, pytest.raises(KeyboardInterrupt):
                interrupt(stream, lines)
            assert sum(len(each.choices[0].token_ids) for each in client.stream("Hi", timeout=20, **FEW)) == 5
    eventually(router.idle)


def test_chat_forgets_the_oldest_turns_when_the_context_is_full(router):
    lines = [letter * 8000 for letter in "abc"]
    result = run_command("chat", *flags(router, **FEW), input="\n".join(lines))
    assert result.returncode == 0
    assert "the oldest 1 of 2 turns are forgotten" in result.stderr
    eventually(lambda: "user: bbb" in router.log)


def test_a_file_is_answered_in_its_order_even_past_a_full_queue(router, tmp_path):
    records = [{"id": number, "prompt": f"né {number}", "max_tokens": 60 - 4 * number} for number in range(14)]
    (path := tmp_path / "prompts.jsonl").write_text("\r\n\r\n".join(map(json.dumps, records)), "utf-16")
    refused = router.metric("tokenloom_router_requests_total", outcome="resource_exhausted")
    with (
        (tmp_path / "out").open("w") as out,
        Terminal("generate", "--input", path, *flags(router, seed=0), stdout=out) as bar,
    ):
        bar.wait_for(r"14/14 prompts, \d+ tokens/s")
        assert bar.status() == 0
    assert router.metric("tokenloom_router_requests_total", outcome="resource_exhausted") > refused
    rows = map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    for row, record in zip(rows, records, strict=True):
        expected = router.client.generate(record["prompt"], seed=0, max_tokens=record["max_tokens"]).choices[0].text
        assert (row["id"], row["prompt"], row["answer"]) == (record["id"], record["prompt"], expected)


def test_a_prompt_that_fails_gets_a_line_and_the_others_are_answered(router):
    turns = [{"role": "user", "content": "Hi"}]
    lines = "\n".join(map(json.dumps, [{"messages": turns}, {"prompt": "Hi", "top_p": 2}, {"text": "Hi"}]))
    result = run_command("generate", "--input=-", "--system=Be brief", *flags(router, **FEW), input=lines)
    assert "1 of 3 prompts failed, first line 2 of standard input: top_p is 2" in error_line(result)
    first, failed, last = map(json.loads, result.stdout.split("\n")[:-1])
    expected = router.client.generate(messages=[{"role": "system", "content": "Be brief"}, *turns], **FEW)
    assert first["answer"] == last["answer"] == expected.choices[0].text
    assert "top_p" in failed["error"]


def test_generate_takes_a_constraint_as_text_or_from_a_file(served, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"enum": [["é"]]}', "utf-8-sig")
    for flag, value, answer in (("--json-schema", path, r'\["é"\]'), ("--grammar", 'start: "a" /[0-9]/', r"a\d")):
        assert re.fullmatch(answer + "\n", run_command("generate", "Hi", flag, value, *flags(served)).stdout)
    cut = run_command("generate", "Hi", "--regex=x{9}", *flags(served, max_tokens=3))
    assert (cut.stdout, "cut at the limit" in cut.stderr) == ("xxx\n", True)


def test_a_watch_shows_load_queues_and_speed(router):
    with (
        Terminal("status", "--watch", "--interval=0.1", *flags(router)) as terminal,
        grpc.insecure_channel(router.address) as channel,
    ):
        terminal.wait_for("0 running, 0 waiting, 0 queued in the router, 0 tokens/s")
        stub = InferenceStub(channel)
        streams = [stub.StreamGenerate(GenerateRequest(prompt="Hi")) for _ in range(10)]
        terminal.wait_for(rf"{router.worker.address} +none +none +2 +\d+ +0% +[1-9]\d*")
        terminal.wait_for(r"2 running, \d+ waiting, [1-9] queued in the router, [1-9]\d* tokens/s")
        for stream in streams:
            stream.cancel()
        terminal.type(CTRL_C)
        assert terminal.status() == 0
    eventually(router.idle)


def test_a_sweep_doubles_the_load_and_draws_each(served):
    sweep = ("bench", "--sweep", *flags(served, requests=6, concurrency=3, input_tokens=1, output_tokens=10))
    before = served.metric("tokenloom_worker_generation_tokens_total")
    results = json.loads(run_command(*sweep, "--json").stdout)
    assert [(each["concurrency"], each["requests"]) for each in results] == [(1, 4), (2, 4), (3, 6)]
    assert served.metric("tokenloom_worker_generation_tokens_total") - before == 10 * (1 + 4 + 4 + 6)
    table, drawing = run_command(*sweep).stdout.split("\n\n", 1)
    assert [line.split()[0] for line in table.splitlines()[2:]] == ["1", "2", "3"]
    assert "[3]" in drawing
