"""Agent SDKs finish a tool loop on their default settings, over each API that they speak, whole and streamed."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support import agent_clients
from tests.support.servers import Server, eventually
from tests.support.tools import client_tool

KEYS = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "dummy")
LITELLM_LISTS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
NO_CALLS_HOME = {
    **dict.fromkeys(("DO_NOT_TRACK", "OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_OFFLINE"), "1"),
    **{f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_LISTS},
    "LITELLM_MODE": "PRODUCTION",  # or it looks for a .env file
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}


def tool_loops(client, server, model, home, seconds):
    url = f"http://127.0.0.1:{server.http_port}"
    env = {"HOME": str(home), "OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, **KEYS, **NO_CALLS_HOME}
    command = [client_tool("agents/bin/python"), "-I", agent_clients.__file__, client, model]
    result = subprocess.run(command, env=env, cwd=home, capture_output=True, text=True, timeout=seconds)
    assert result.returncode == 0, result.stderr[-4000:]
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert len(outcomes) >= 2
    return outcomes


@pytest.mark.parametrize("client", agent_clients.CLIENTS)
def test_a_client_finishes_a_tool_loop_with_a_scripted_model(actor, client, tmp_path):
    outcomes = tool_loops(client, actor, "m", tmp_path, seconds=240)
    assert outcomes == {
        way: {"cities": ["Oslo"], "answer": "It is 17 degrees Celsius in Oslo now."} for way in outcomes
    }


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def real(request, tmp_path_factory):
    """Each client's outcomes to come. They run side by side, since a batch takes a CPU little longer than one answer.

    The model is greedy by its own defaults, so that the clients set nothing and a run can be repeated. It reasons only
    for the clients that ask, since that makes an answer ten times as long.
    """
    folder = tmp_path_factory.mktemp("real")
    for file in Path(
        snapshot_download(request.param, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    ).iterdir():
        if file.name == "generation_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_sample": False}))
        elif file.name == "chat_template.jinja":
            (folder / file.name).write_text(
                file.read_text().replace("enable_thinking = true", "enable_thinking = false")
            )
        else:
            (folder / file.name).symlink_to(file)
    flags = ("--served-model-name=m", "--max-model-len=8192", "--quantize=int8", "--kv-cache-memory=1GiB")
    with Server("serve", folder, *flags) as server, ThreadPoolExecutor(len(agent_clients.CLIENTS)) as threads:
        eventually(lambda: server.health() or server.process.poll() is not None, seconds=900)
        server.ready()
        yield {
            client: threads.submit(tool_loops, client, server, "m", tmp_path_factory.mktemp("home"), seconds=3000)
            for client in agent_clients.CLIENTS
        }


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("client", agent_clients.CLIENTS)
def test_a_client_finishes_a_tool_loop_with_a_real_model(real, client):
    for way, outcome in real[client].result().items():
        assert any("Oslo" in city for city in outcome["cities"]), (way, outcome)
        assert "17" in outcome["answer"], (way, outcome)
        assert "think>" not in outcome["answer"], (way, outcome)
