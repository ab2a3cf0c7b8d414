"""A vLLM launch line, or a file of flags, gives the options that our own flags do."""

import os
import shlex

import pytest

from tokenloom.cli.main import commands, parse
from tokenloom.cli.vllm_flags import RULES
from tokenloom.config.flags import options_of
from tokenloom.errors import StartupError


def options(line):
    return {name: value for group in parse(shlex.split(line))[1] for name, value in vars(group).items()}


def changed(line):
    defaults = options(line.split()[0])
    return {name: value for name, value in options(line).items() if value != defaults[name]}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--gpu-memory-utilization 0.8 --max-num-seqs=9", {"memory_fraction": 0.8, "max_batch_size": 9}),
        (
            "--max_num_batched_tokens 512 -tp 2 --model m",
            {"max_batch_tokens": 512, "tensor_parallel_size": 2, "model": "m"},
        ),
        ("--dtype half --kv-cache-dtype fp8_e4m3 m", {"dtype": "float16", "kv_cache_dtype": "fp8", "model": "m"}),
        ("--max-model-len 4k", {"max_model_len": 4000}),
        ("--max-model-len 1.5K --enforce-eager", {"max_model_len": 1536, "cuda_graphs": False}),
        ("--max-model-len -1 --quantization awq_marlin", {}),
        ("-q fp8 --swap-space 4", {"quantize": "fp8", "swap_space": 4 << 30}),
        ("--swap-space 4000000", {"swap_space": 4_000_000}),
        ("m --served-model-name a b c", {"model": "m", "served_model_name": "a", "model_alias": ("b=a", "c=a")}),
        ("--served-model-name a m", {"model": "m", "served_model_name": "a"}),
        ("""m --lora-modules a=/x '{"name": "b", "path": "/y"}'""", {"model": "m", "adapter": ("a=/x", "b=/y")}),
        ("""--limit-mm-per-prompt '{"image": 2, "video": 0}'""", {"limit_images_per_request": 2}),
        ("""--speculative-config '{"model": "small", "num_speculative_tokens": 3}'""", {"speculate": "small"}),
        ("""--speculative-config '{"method": "eagle3", "model": "head"}'""", {"speculate": "head"}),
        ("""--speculative-config '{"method": "qwen3_next_mtp"}'""", {"speculate": "mtp"}),
        ("""--allowed-origins '["*"]'""", {"allowed_origins": ("*",)}),
        (
            "--max-num-batched-tokens 8K --kv-cache-memory-bytes 1G",
            {"max_batch_tokens": 8192, "kv_cache_memory": 1 << 30},
        ),
        ("--served-model-name a b --model m", {"model": "m", "served_model_name": "a", "model_alias": ("b=a",)}),
        ("--limit-mm-per-prompt.image 2 --limit_mm_per_prompt.video=0", {"limit_images_per_request": 2}),
        ("""--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}}'""", {"limit_images_per_request": 2}),
        ("--speculative-config.method ngram -cc.mode=3 -O3 m", {"speculate": "ngram", "model": "m"}),
        ("--no-enable-chunked-prefill m --no-enforce-eager -dp 1 --generation-config auto", {"model": "m"}),
        ("--language-model-only m", {"limit_images_per_request": 0, "model": "m"}),
        ("--log-level DEBUG --convert embed", {"log_level": "debug", "task": "embed"}),
        ("--stream-interval 1.0 --api-key k m", {"stream_interval": 1, "api_key": "k", "model": "m"}),
        ("m --cudagraph-capture-sizes 1 2 4 --enable-reasoning --max-logprobs 20", {"model": "m"}),
        ("--config-format mistral --load-format mistral --tokenizer-mode mistral m", {"model": "m"}),
        ("--port 8000", {}),
        ("--port 8000 --http-port 9000", {"port": 8000, "http_port": 9000}),
        ("--threads 1 a b", {"model": "a", "more_models": ("b",), "threads": 1}),
    ],
)
def test_vllms_flags_and_values_set_ours(line, expected):
    assert changed(f"serve {line}") == expected


def test_every_rule_leads_to_a_flag_that_exists():
    ours = {option.flag for group in commands()["serve"].groups for option in options_of(group)}
    assert {rule.ours.replace("--no-", "--") for rule in RULES.values()} - {""} <= ours
    assert all(rule.remark for rule in RULES.values() if not rule.ours)


def test_a_flag_that_is_not_needed_gets_one_line(capsys):
    assert changed("serve --enable-lora m --tool-call-parser hermes --enable-prefix-caching") == {"model": "m"}
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[1] for line in lines] == ["--enable-lora", "--tool-call-parser", "--enable-prefix-caching"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --max-num-seq 4", r"did you mean --max-num-seqs\?"),
        ("serve --tensor-paralel-size=2", r"did you mean --tensor-parallel-size\?"),
        ("chat --adress x:1", r"did you mean --address\?"),
        ("serve --max-num-seq 4 --dtyp half", r"--max-num-seqs\?.*--dtype\?"),
        ("serve --hf-overrides {} -dp 2", "edit config.json.*-dp is vLLM's"),
        ("serve --stream-interval 10", "vLLM counts tokens"),
        ("serve m --api-key first second", "^--api-key takes one key; put several in --api-keys-file, one a line$"),
        ("serve m --lora-modules {}", "lacks 'name'"),
        ("serve --max-model-len 4x", "--max-model-len is '4x'"),
        ("serve --dtype", "expected one argument"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(StartupError, match=message):
        options(line)


@pytest.mark.parametrize(
    ("line", "is_told"),
    [
        ("serve --port 8080 --max-num-seqs 4", True),
        ("serve --config {file}", True),
        ("serve --port 8080 --max-batch-size 4 --dtype float32", False),
        ("serve --port 8080 --max-num-seqs 4 --http-port 9000", False),
        ("worker --port 8080 --max-num-seqs 4", False),
    ],
)
def test_a_vllm_line_with_a_port_of_its_own_is_told_of_the_http_port(tmp_path, capsys, line, is_told):
    (file := tmp_path / "server.yaml").write_text("port: 8080\nmax-num-seqs: 4\n")
    assert options(line.format(file=file))["port"] == 8080
    assert ("write --http-port 8080" in capsys.readouterr().err) == is_told


def test_vllms_key_protects_a_server_unless_ours_is_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {"VLLM_API_KEY": "theirs"})
    assert options("serve")["api_key"] == options("router --worker a:1 b:2")["api_key"] == "theirs"
    os.environ["TOKENLOOM_API_KEY"] = "ours"
    assert options("serve")["api_key"] == "ours"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    (file := tmp_path / "server.yaml").write_text(
        "model: stored  # a comment\r\nrevision: 0123456\nspeculate: off\nmax_num_seqs: 7\nthreads:\n"
        "enable-prefix-caching: false\nenforce-eager: false\noffline: Yes\nserved-model-name: [a, b]\n"
        "adapter:\n  - x=/x\n  - y=/y\nlimit-mm-per-prompt: {image: 1}\n",
        encoding,
    )
    stored = {"model": "stored", "revision": "0123456", "speculate": "off", "max_batch_size": 7, "offline": True}
    stored |= {"prefix_cache": False, "served_model_name": "a", "model_alias": ("b=a",), "adapter": ("x=/x", "y=/y")}
    stored |= {"limit_images_per_request": 1}
    assert changed(f"serve --config {file}") == stored
    given = {"model": "m", "max_batch_size": 3, "adapter": ("z=/z",), "offline": False}
    found = options(f"serve m --config {file} --max-batch-size 3 --adapter z=/z --no-offline")
    assert found.items() >= (stored | given).items()
    assert found["more_models"] == ()
    found = options(f"serve --config {file} --enable-prefix-caching --served-model-name c")
    assert (found["prefix_cache"], found["served_model_name"], found["model_alias"]) == (True, "c", ())
    found = options(f"serve --config {file} --served-model-name c d")
    assert (found["model"], found["model_alias"]) == ("stored", ("d=c",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-modle-len: 4", r"has max-modle-len, which is no option \(did you mean --max-model-len\?\)"),
        ("\n", "which is empty"),
        ("api-key:", "api-key in .* is empty"),
        ("ssl-certfile: ''", "ssl-certfile in .* is empty"),
        ("offline: maybe", "must be true or false"),
        ("--port 80", "a line for each flag"),
        ("a: [", "is not valid YAML"),
        ("config: other.yaml", "which is no option"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (file := tmp_path / "server.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        options(f"serve --config {file}")
