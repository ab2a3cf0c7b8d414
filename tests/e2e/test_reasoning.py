"""Reasoning through real workers. The model is random and would reason for ever, so only its budget ends that."""

import json

import pytest

from tests.support.checkpoints import edit_json, save_tiny
from tests.support.fleets import fleet, running
from tests.support.published_templates import source_of
from tests.support.resumption import assert_same_from_every_message
from tests.support.servers import Server, run_command
from tests.support.tokenizers import EOS, byte_level
from tokenloom.client import join_tool_calls

ASK = [{"role": "user", "content": "Rain?"}]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CLOSE, CALL = 264, 265
SHAPE = {"type": "object", "properties": {"city": {"enum": ["Bonn", "北京"]}}, "required": ["city"]}
ENDLESS_THOUGHT = {"messages": ASK, "seed": 1, "logit_bias": {CLOSE: -100}}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, tokenizer = (
        save_tiny(tmp_path_factory.mktemp("reasoner"), "llama", max_position_embeddings=4096),
        byte_level(),
    )
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=source_of("qwen3_5_think"))
    with fleet(*(Server("worker", folder, "--served-model-name=m", "--device=cpu") for _ in range(2))) as started:
        yield started


def test_a_schema_applies_once_the_budget_has_ended_the_reasoning(servers):
    response = servers[0].client.generate(**ENDLESS_THOUGHT, reasoning_budget=20, json_schema=SHAPE)
    [choice] = response.choices
    assert (list(choice.token_ids).index(CLOSE), response.usage.reasoning_tokens) == (20, 21)
    assert choice.reasoning
    assert json.loads(choice.text)["city"] in ("Bonn", "北京")


def test_a_call_that_the_model_begins_by_itself_is_valid(servers):
    tools, bias = [{"name": "weather", "parameters": SHAPE}], {CALL: 50, EOS: 100}
    options = {"tools": tools, "reasoning_effort": "none", "seed": 1, "logit_bias": bias, "min_tokens": 1}
    [call] = join_tool_calls(servers[0].client.stream(messages=ASK, **options))
    assert (call.name, json.loads(call.arguments)) in [("weather", {"city": city}) for city in ("Bonn", "北京")]


def test_the_command_line_keeps_reasoning_out_of_its_output(servers):
    options = ["--regex", "Yes", "--seed=1", "--reasoning-budget=9", f"--address={servers[0].address}"]
    result = run_command("generate", "--chat", "Rain?", *options)
    assert result.stdout == "Yes\n"
    assert result.stderr.strip()


def test_reasoning_and_calls_can_be_resumed_behind_any_message(servers):
    tools = [{"name": "note", "parameters": {"properties": {"text": {"const": "é" * 60}}, "required": ["text"]}}]
    options = ENDLESS_THOUGHT | {"reasoning_budget": 100, "tools": tools, "tool_choice": "note"}
    whole = assert_same_from_every_message(servers[0].client, **options)
    assert [call.name for call in join_tool_calls(whole)] == ["note"]


def test_the_parts_and_the_budget_are_the_same_when_a_worker_dies_during_the_reasoning(servers):
    router, *workers = servers
    options = ENDLESS_THOUGHT | {"reasoning_budget": 1500, "regex": "Yes|No"}
    whole = router.client.generate(**options)
    for worker in workers:
        worker.idle()
    stream = router.client.stream(**options)
    responses = [next(stream)]
    [busy] = [worker for worker in workers if running(worker)]
    busy.process.kill()
    responses += stream
    parts = [choice for response in responses for choice in response.choices]
    assert "".join(each.reasoning for each in parts) == whole.choices[0].reasoning
    assert "".join(each.text for each in parts) == whole.choices[0].text
    assert responses[-1].usage.reasoning_tokens == whole.usage.reasoning_tokens == 1501
    assert router.metric("tokenloom_router_failover_pause_seconds_count") == 1
