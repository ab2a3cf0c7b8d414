"""The examples of docs/guides/clients.md as they stand, and one answer over three protocols."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.http import sdk
from tests.support.tools import client_tool, tool

ROOT = Path(__file__).parents[2]
EXAMPLES = dict(re.findall(r"(?ms)^## ([^\n]+).*?^```\w+\n(.*?)^```", (ROOT / "docs/guides/clients.md").read_text()))
RUNNERS = {
    "Python": lambda: ([sys.executable, "-c"], {}),
    "grpcurl": lambda: (["sh", "-c"], {"PATH": f"{client_tool('bin')}{os.pathsep}{os.environ['PATH']}"}),
    "OpenAI SDK": lambda: ([sys.executable, "-c"], {}),
    "tritonclient": lambda: ([client_tool("triton/bin/python"), "-c"], {}),
    "Node": lambda: ([tool("node"), "-e"], {"NODE_PATH": str(client_tool("node/node_modules"))}),
}


@pytest.mark.parametrize("heading", sorted({*EXAMPLES, *RUNNERS}))
def test_an_example_prints_the_answer(served, heading):
    command, env = RUNNERS[heading]()
    code = EXAMPLES[heading].replace("localhost:50051", served.address)
    code = code.replace("localhost:8000", f"127.0.0.1:{served.http_port}")
    env = os.environ | env | {"no_proxy": "127.0.0.1", "PYTHONUTF8": "1"}
    printed = subprocess.check_output([*command, code], env=env, cwd=ROOT, timeout=120).decode()
    text = json.loads(printed)["choices"][0]["text"] if heading == "grpcurl" else printed
    expected = served.client.generate("Once upon a time", max_tokens=20, temperature=0.8, seed=1).choices[0].text
    assert text == expected != ""


@pytest.mark.parametrize("seed", [0, 2**40 + 1, -7])
def test_a_seeded_request_gets_the_same_text_over_all_three_protocols(served, triton, seed):
    usual = {"seed": seed, "n": 2, "max_tokens": 60, "temperature": 1.3, "top_p": 0.95, "frequency_penalty": 0.2}
    extra = {"top_k": 100, "min_p": 0.001, "ignore_eos": True}
    texts = [choice.text for choice in served.client.generate("Grüße", **usual, **extra).choices]
    assert texts[0] != texts[1]

    with sdk(served) as client:
        completion = client.completions.create(model="tiny", prompt="Grüße", **usual, extra_body=extra)
    assert [choice.text for choice in completion.choices] == texts
    inputs = {"text_input": "Grüße", "sampling_parameters": usual | extra, "exclude_input_in_output": True}
    assert triton(served, "infer", model_name="tiny", inputs=inputs)["text_output"] == texts
