"""`generate --input` with OpenAI's batch format, with an output to go on with, and with a model of its own."""

import json
import subprocess

import psutil
import pytest
from openai.types.chat import ChatCompletion

from tests.support.http import call
from tests.support.servers import TOKENLOOM, error_line, eventually, gone, run_command
from tokenloom.cli.answer_file import AnswerFile, stored_rows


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
    assert "already has 2 of 4 answers" in generate(served, *files).stderr
    assert rows(output)[:2] == kept
    assert sorted(row["custom_id"] for row in rows(output)) == sorted(whole)


def test_plain_prompts_go_on_too_and_an_output_of_other_prompts_is_left_alone(served, tmp_path):
    (prompts := tmp_path / "in.txt").write_text("one\ntwo\n")
    output = save(tmp_path / "out.jsonl", [first := {"prompt": "one", "answer": "kept", "finish_reason": "stop"}])
    assert generate(served, "--input", prompts, "--output", output, "--max-tokens=2").returncode == 0
    assert (rows(output)[0], [row["prompt"] for row in rows(output)]) == (first, ["one", "two"])
    assert "name a new file" in error_line(generate(served, "--input", prompts, "--output", prompts))
    assert prompts.read_text() == "one\ntwo\n"


def test_another_batch_with_the_same_custom_ids_does_not_pass_for_answered(served, tmp_path):
    files = ("--input", file := save(tmp_path / "in.jsonl", [chat("a")]), "--output", output := tmp_path / "out.jsonl")
    assert generate(served, *files).returncode == 0
    answered = output.read_bytes()
    save(file, [chat("a", seed=2)])
    assert "answer to 'a' is for another request than line 1" in error_line(generate(served, *files))
    assert output.read_bytes() == answered


@pytest.mark.parametrize("content", ['{"my": "settings"}', '{"prompt": "one"}', '{"prompt": "one"}\n', "{ notes"])
def test_an_output_that_holds_no_answers_is_left_alone(served, tmp_path, content):
    (output := tmp_path / "mine.json").write_text(content)
    prompts = save(tmp_path / "in.jsonl", [{"prompt": "one"}])
    assert "name a new file" in error_line(generate(served, "--input", prompts, "--output", output))
    assert output.read_text() == content


@pytest.mark.parametrize("length", range(1, len('{"prompt": "é"}'.encode()) + 1))
def test_an_output_goes_on_wherever_its_last_line_was_cut(tmp_path, length):
    line = '{"prompt": "é"}'.encode()
    (output := tmp_path / "out.jsonl").write_bytes(b'{"prompt": "a"}\n' + line[:length])
    kept = [{"prompt": "a"}, *([{"prompt": "é"}] if length == len(line) else [])]
    assert stored_rows(str(output)) == kept
    with (answers := AnswerFile(str(output), 3, len(kept))).opened():
        answers.write({"prompt": "z"})
    assert rows(output) == [*kept, {"prompt": "z"}]


def test_a_job_without_a_terminal_logs_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("tokenloom.cli.answer_file._REPORT_SECONDS", 0)
    with (answers := AnswerFile(None, 3, 0)).opened():
        answers.count(5, failed=False)
        answers.count(0, failed=True)
    lines = capsys.readouterr().err.splitlines()
    assert [line.rpartition(", ")[0] for line in lines] == ["1 of 3 prompts", "2 of 3 prompts, 1 failed"]


def test_a_config_for_no_model_is_refused():
    assert "--serve-config is for" in error_line(run_command("generate", "Hi", "--serve-config=server.yaml"))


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


def test_a_job_that_is_killed_leaves_no_server_behind(tiny):
    line = [*TOKENLOOM, "generate", "Hi", "--serve", str(tiny)]
    with psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        eventually(lambda: len(job.children(recursive=True)) >= 3)  # serve, its router and its worker
        started = job.children(recursive=True)
        job.kill()
    try:
        eventually(lambda: all(map(gone, started)))
    finally:
        for process in started:
            if not gone(process):
                process.kill()


def test_a_job_whose_server_cannot_start_says_why(tmp_path):
    (config := tmp_path / "server.yaml").write_text("max-num-seqs: many\n")
    assert "'many'" in error_line(run_command("generate", "Hi", "--serve=m", "--serve-config", config))


def test_an_answer_reaches_a_pipe_in_utf_8_whatever_the_locale(served):
    asked = ("generate", "Hi", f"--address={served.address}", "--regex=größe")
    assert run_command(*asked, env={"PYTHONIOENCODING": "ascii"}).stdout == "größe\n"
