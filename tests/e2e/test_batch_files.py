"""`generate --input` with OpenAI's batch format, with an output to go on with, and with a model of its own."""

import json

import pytest
from openai.types.chat import ChatCompletion

from tests.support.http import call
from tests.support.servers import error_line, run_command


def chat(label, **body):
    body = {"messages": [{"role": "user", "content": label}], "max_tokens": 4, "seed": 1} | body
    return {"custom_id": label, "method": "POST", "url": "/v1/chat/completions", "body": body}


def save(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def rows(path):
    return [*map(json.loads, path.read_text().split("\n")[:-1])]


def generate(served, *arguments):
    return run_command("generate", f"--address={served.address}", f"--http-port={served.http_port}", *arguments)


def test_a_batch_is_answered_in_its_format_and_goes_on_behind_a_line_that_was_cut(served, tmp_path):
    requests = [chat("a"), chat("é", stream=True), chat("bad", top_p=2), chat("d")]
    files = ("--input", save(tmp_path / "in.jsonl", requests), "--output", output := tmp_path / "out.jsonl")
    assert "1 of 4 requests failed, first line 3" in error_line(generate(served, *files))
    whole = {row["custom_id"]: row["response"] for row in rows(output)}
    assert (whole["bad"]["status_code"], whole["bad"]["body"]["error"]["param"]) == (400, "top_p")
    expected = call(served, "/v1/chat/completions", chat("é")["body"]).json["choices"][0]["message"]["content"]
    assert ChatCompletion.model_validate(whole["é"]["body"]).choices[0].message.content == expected

    kept = rows(output)[:2]
    output.write_text(save(output, kept).read_text() + '{"id": "batch_req_')
    generate(served, *files)
    assert rows(output)[:2] == kept
    assert sorted(row["custom_id"] for row in rows(output)) == sorted(whole)


def test_plain_prompts_go_on_too_and_an_output_of_other_prompts_is_left_alone(served, tmp_path):
    (prompts := tmp_path / "in.txt").write_text("one\ntwo\n")
    output = save(tmp_path / "out.jsonl", [first := {"prompt": "one", "answer": "kept"}])
    assert generate(served, "--input", prompts, "--output", output, "--max-tokens=2").returncode == 0
    assert (rows(output)[0], [row["prompt"] for row in rows(output)]) == (first, ["one", "two"])
    assert "name a new file" in error_line(generate(served, "--input", prompts, "--output", prompts))
    assert prompts.read_text() == "one\ntwo\n"


@pytest.mark.parametrize(
    ("second", "message"), [(chat("a"), "has the custom_id 'a', as line 1"), ({"prompt": "b"}, "needs a custom_id")]
)
def test_a_faulty_batch_is_refused_before_a_model_is_loaded(tmp_path, second, message):
    file = save(tmp_path / "in.jsonl", [chat("a"), second])
    assert message in error_line(run_command("generate", "--serve=missing", "--input", file))


def test_a_job_can_load_its_own_model(served, tiny, tmp_path):
    (config := tmp_path / "server.yaml").write_text(
        "model: another\ndevice: cpu\nserved-model-name: tiny\napi-key: of-the-usual-server\nssl-certfile: its.crt\n"
    )
    file = save(tmp_path / "in.jsonl", [chat("a", model="tiny") | {"custom_id": 1}])
    result = run_command("generate", "--serve", tiny, "--serve-config", config, "--input", file)
    assert result.returncode == 0, result.stderr
    expected = call(served, "/v1/chat/completions", chat("a")["body"]).json["choices"]
    assert json.loads(result.stdout)["response"]["body"]["choices"] == expected
