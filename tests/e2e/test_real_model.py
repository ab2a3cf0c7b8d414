"""The default chat model, from a client through a router process and a worker process."""

import subprocess
import sys

import pytest
import torch
import transformers

from tests.support.checkpoints import load_oracle
from tests.support.docs import PAGES, blocks
from tests.support.servers import Server, joined
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.v1.inference_pb2 import FINISH_REASON_STOP


@pytest.fixture(scope="module")
def server():
    with Server("serve", "--device=cpu", "--dtype=fp32") as server:
        yield server.ready()


def test_a_chat_streams_the_text_that_transformers_generates(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = load_oracle(DEFAULT_MODEL).generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[
        0, len(prompt) :
    ]

    responses = list(server.client.stream(messages=messages, temperature=0, max_tokens=40))
    text, tokens = joined(responses)
    assert (text, tokens) == (tokenizer.decode(expected, skip_special_tokens=True), expected.tolist())
    assert "Paris" in text
    assert len(responses) > 1
    assert responses[-1].choices[0].finish_reason == FINISH_REASON_STOP
    assert server.client.tokenize(messages) == prompt


def test_the_python_examples_in_the_docs_run(server):
    elsewhere = (
        "docs/guides/clients.md",
        "docs/internals/families.md",
        "docs/guides/images.md",
        "docs/guides/retrieval.md",
        "docs/operate/security.md",
    )  # each needs more set-up
    examples = [code for page in PAGES if page not in elsewhere for code in blocks(page, "python")]
    assert examples
    for code in examples:
        assert "localhost:50051" in code  # or it would not reach this server
        assert subprocess.check_output([sys.executable, "-c", code.replace("localhost:50051", server.address)]).strip()
