"""The docs' shell examples as they stand, in a folder where each name that they use is a tiny model or a small file.

test_real_model.py runs the Python examples whose text matters, and test_clients.py those of docs/guides/clients.md.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import trustme

from tests.support.adapters import lora, save_adapter
from tests.support.calibrating import prose
from tests.support.checkpoints import save_tiny
from tests.support.docs import ROOT, blocks, shell_lines
from tests.support.engines import request, run
from tests.support.fleets import fleet, stand_in
from tests.support.gguf_files import save_llama
from tests.support.quantized import gptq_packer, repack
from tests.support.servers import Server, eventually
from tests.support.tools import client_tool
from tests.support.vision import picture
from tokenloom.cli.main import parse
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.config.presets import PRESETS
from tokenloom_worker.startup.engine import start_engine

NOT_RUN = {
    "it installs or builds, as test_install.py does": r"pip |scripts/(serve|setup|fleet-tools)",
    "it is a benchmark or the tests": r"scripts/(benchmark|test)|\.venv/bin/python -m (benchmarks|tests)\b",
    "it needs a GPU": r"scripts/gpu|TOKENLOOM_CUDA_|tokenloom .*--device cuda",
    "it needs Docker or a cluster": r"for target|docker |done|kubectl |helm |tokenloom chat$",
    "it needs other machines": r"torchrun |tokenloom (worker|router) (?!.*--tls-cert)",
    "it needs a large tool and its data": r"lm_eval |guidellm ",
    "it needs gigabytes of weights": rf"tokenloom serve (benchmarks/|({'|'.join(PRESETS)})\b)",
}
LINES = [line for line in shell_lines() if not any(re.match(pattern, line.text) for pattern in NOT_RUN.values())]
# These pages have a test of their own. Of the rest, a line either starts a server, or is run beside one.
OWN_TEST = [f"docs/guides/{name}.md" for name in ("calibration", "clients", "images", "retrieval")]
OWN_TEST += ["docs/operate/memory.md", "docs/operate/security.md"]
SERVERS = [line for line in LINES if line.page not in OWN_TEST and line.text.startswith("tokenloom serve")]
CLIENTS = [line for line in LINES if line.page not in OWN_TEST and line not in SERVERS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, idefics):
    """A local folder wins over a hub name, so nothing is downloaded."""
    folder = tmp_path_factory.mktemp("docs")
    model = save_tiny(folder / "MODEL", "llama", hidden_size=64, intermediate_size=128, num_attention_heads=4)
    for name in ("BASE", "DELTA", "my-llama", "weights", "vocabulary", "llama-gptq", DEFAULT_MODEL):
        shutil.copytree(model, folder / name)
    shutil.copytree(idefics.folder, folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    repack(
        folder / "llama-gptq",
        gptq_packer(4, 64),
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 64},
    )
    for name in ("Qwen3-30B-A3B-FP8", "gpt-oss-20b", "Llama-3.1-8B-Instruct-NVFP4"):  # each format has its own tests
        shutil.copytree(folder / "llama-gptq", folder / name)
    save_adapter(folder / "sql-lora", model, lora())
    (folder / "owner/repo").mkdir(parents=True)
    shutil.copy(save_llama(folder / "model.gguf", "Q8_0", 32), folder / "owner/repo/model-Q4_K_M.gguf")
    (folder / "adapters").mkdir()
    (folder / "cat.jpg").write_bytes(picture(format="JPEG"))
    (folder / "cat.json").write_text(json.dumps({"enum": ["tabby", "calico"]}))
    (folder / "prompts.txt").write_text("Hi\nWho are you?\n")
    (folder / "prompts.jsonl").write_text(json.dumps({"text": prose(400)}))
    return folder


def start(line, folder, *more):
    """On free ports of this machine alone."""
    return Server(*[word.replace("0.0.0.0", "127.0.0.1") for word in line.words[1:]], *more, cwd=folder)


def output(program, code, folder, server):
    """Each address in the example becomes that of the server."""
    code = re.sub(r"(localhost|llm\.example\.com):50051", server.address, code)
    code = code.replace("localhost:8000", f"127.0.0.1:{server.http_port}")
    path = [Path(sys.executable).parent, *([client_tool("bin")] if "grpcurl" in code else ()), os.environ["PATH"]]
    variables = {"PATH": os.pathsep.join(map(str, path)), "TOKENLOOM_ADDRESS": server.address, "no_proxy": "127.0.0.1"}
    command = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[program]
    return subprocess.check_output([*command, code], cwd=folder, env=os.environ | variables, timeout=120)


def assert_starts(line):
    """In this process, which saves each example the seconds that importing torch takes."""
    _, (options, *_) = parse(line.words[1:])
    engine = start_engine(replace(options, device="cpu", kv_cache_memory=1 << 22))
    try:
        assert len(run(engine, request([5, 6, 7], max_tokens=2))[0].tokens) == 2
    finally:
        engine.close(None)


@pytest.fixture(scope="module")
def server(folder):
    with start(shell_lines("docs/guides/adapters.md")[0], folder) as server:
        yield server.ready()


@pytest.mark.parametrize(
    "line", [pytest.param(line, marks=[pytest.mark.slow] * ("parallel" in line.text)) for line in SERVERS], ids=str
)
def test_the_options_of_a_serve_example_start_an_engine_that_answers(folder, monkeypatch, line):
    monkeypatch.chdir(folder)
    assert_starts(line)


@pytest.mark.parametrize("line", CLIENTS, ids=str)
def test_a_client_example_succeeds_and_prints(folder, server, line):
    printed = output("sh", line.text, folder, server)
    assert printed or (folder / line.text.rpartition("> ")[2]).read_text()
    assert b'"error"' not in printed.replace(b'"error":null', b"")  # curl succeeds whatever the status


def test_the_examples_with_images_get_answers(folder):
    serve, ask = shell_lines("docs/guides/images.md")
    with start(serve, folder) as server:
        assert output("sh", ask.text, folder, server.ready())
        assert output("python", blocks("docs/guides/images.md", "python")[0], folder, server)
        assert server.metric("tokenloom_router_requests_total", outcome="ok") == 2


def test_the_examples_with_tls_and_keys_get_answers(folder):
    page, authority = "docs/operate/security.md", trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    for role in ("router", "worker"):
        leaf = authority.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / f"{role}.crt")
        leaf.private_key_pem.write_to_path(folder / f"{role}.key")
    (folder / "keys").write_text(blocks(page, "text")[0])
    *_, worker_line, router_line, export, generate = shell_lines(page)
    client = export, generate
    with start(worker_line, folder) as worker:
        router_line = replace(router_line, text=re.sub(r"dns:///\S+", worker.address, router_line.text))
        with start(router_line, folder, "--api-keys-file=keys") as router:
            assert output("sh", "\n".join(line.text for line in client), folder, router.ready())
            assert output("python", blocks(page, "python")[0], folder, router)
            assert router.metric("tokenloom_router_requests_total", outcome="ok") == 2


def retrieval_outputs(folder, server):
    """What the Python example prints, and then the JSON values of each shell example."""
    page = "docs/guides/retrieval.md"
    (folder / "passages.txt").write_text("Dogs bark.\nCats purr with their larynx.\nFish swim.\nBirds sing.\n")
    printed = [output("sh", line.text, folder, server) for line in shell_lines(page)[1:]]
    values = [[*map(json.loads, (each or (folder / "vectors.jsonl").read_bytes()).splitlines())] for each in printed]
    return output("python", blocks(page, "python")[0], folder, server).decode(), *values


def test_the_retrieval_examples_get_answers(tmp_path):
    workers = [stand_in(f"--task={task}", f"--served-model-name={task}") for task in ("embed", "rerank")]
    with fleet(stand_in(), *workers) as (router, *_):
        text, [embedded], [ranked], vectors, best = retrieval_outputs(tmp_path, router)
    assert [len(each) for each in (embedded["data"], ranked["results"], vectors, best)] == [1, 2, 4, 3]
    assert text.partition("\n")[0].endswith(".")


@pytest.mark.slow
def test_the_retrieval_examples_find_the_right_passages_with_their_real_models(tmp_path):
    with start(shell_lines("docs/guides/retrieval.md")[0], tmp_path) as server:
        eventually(lambda: server.health() or server.process.poll() is not None, seconds=300)
        text, [embedded], [ranked], vectors, best = retrieval_outputs(tmp_path, server.ready())
    passage, answer = text.split("\n", 1)
    assert passage == "Maurice Koechlin designed the Eiffel Tower in 1884."
    assert "Koechlin" in answer
    assert (len(embedded["data"][0]["embedding"]), len(vectors[0]["embedding"])) == (8, 384)
    assert (ranked["results"][0]["index"], best[0]["text"]) == (0, "Cats purr with their larynx.")


def test_the_calibration_example_writes_what_its_next_line_serves(folder, monkeypatch):
    monkeypatch.chdir(folder)
    write, serve = (line for line in LINES if line.page == "docs/guides/calibration.md")
    command, options = parse(write.words[1:])
    command.run(*options)
    assert_starts(serve)


def test_the_planner_prints_what_its_page_shows(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    [line], [shown] = (
        (line for line in LINES if line.page == "docs/operate/memory.md"),
        blocks("docs/operate/memory.md", "console"),
    )
    command, options = parse(line.words[1:])
    command.run(*options)
    expected = shown.splitlines()[1:]
    assert capsys.readouterr().out.splitlines()[: len(expected)] == expected
