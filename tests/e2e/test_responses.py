"""The Responses API. Every response and event is checked against the SDK's own types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.e2e.test_tools import PLACE, Weather
from tests.support.http import call, named_events, sdk
from tests.support.scripted_worker import ECHO, FAIL, THOUGHT, WAIT, calling, say

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
MAPS = {"type": "namespace", "name": "mcp__maps__", "description": "Places.", "tools": [WEATHER]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+-]a"}}
QUICK = {"reasoning": {"effort": "none"}}


def whole(server, **body):
    reply = call(server, "/v1/responses", body)
    assert reply.status == 200, reply.text
    Response.model_validate(reply.json, strict=True)
    return reply.json


def streamed(server, **body):
    reply = call(server, "/v1/responses", body | {"stream": True})
    assert reply.status == 200, reply.text
    events = named_events(reply.text)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        if "context_length_exceeded" not in json.dumps(event):  # OpenAI sends this code too, but its SDK lacks it
            EVENT.validate_python(event, strict=True)
    return events


def prompt_of(server, **body):
    return bytes.fromhex(whole(server, **body)["output"][-1]["content"][0]["text"]).decode()


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def test_reasoning_text_and_calls_are_the_same_items_whole_or_streamed(actor):
    calls = calling("weather", '{"city": "北京"}') + calling("weather", '{"city": "Oslo"}')
    body = {"input": say(f"<think>Hm, so.</think>Wait here.{calls}"), "tools": [WEATHER]}
    response, events = whole(actor, **body), streamed(actor, **body)
    thought, text, *made = response["output"]
    assert (thought["content"][0]["text"], text["content"][0]["text"]) == ("Hm, so.", "Wait here.")
    assert [json.loads(each["arguments"])["city"] for each in made] == ["北京", "Oslo"]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len("<think>Hm, so.</think>")

    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(response["output"])
    for index, item in enumerate(done):
        own = [event for event in events if event.get("output_index") == index]
        assert "".join(event.get("delta", "") for event in own) == (item.get("arguments") or item["content"][0]["text"])
    names = [event["type"].removeprefix("response.") for event in events if "delta" not in event]
    assert [name for name in names if name != "in_progress"] == [
        "created",
        *("output_item.added", "content_part.added", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done") * 2,
        "completed",
    ]


def test_what_codex_sends_reaches_the_prompt_in_its_order(actor):
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Sandboxed."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ECHO}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "AAAA"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "web_search_call", "status": "completed"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "a", "namespace": "mcp__maps__", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Sleet"}]},
        {"role": "developer", "content": "Hurry."},
    ]
    extras = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {},
    }
    extras |= {"tools": [MAPS, {"type": "web_search"}], "text": {"verbosity": "low"}, "max_output_tokens": 128_000}
    tools, turns = prompt_of(actor, instructions="Be brief.", input=history, **extras).split("</s>", 1)
    assert "mcp__maps__weather" in tools
    assert "Places." in tools
    assert "web_search" not in tools
    assert turns == (
        f"[system]\nBe brief.\n\nSandboxed.</s>[user]\n{ECHO}</s>"
        f"[assistant]\n<think>\nHm.\n</think>\n\nOn it.{calling('mcp__maps__weather', '{}')}</s>"
        "[tool]\nSleet</s>[system]\nHurry.</s>[assistant]\n"
    )


def test_a_call_in_a_namespace_comes_back_with_both_names(actor):
    script = say(calling("mcp__maps__weather", "{}") + calling("weather", "{}"))
    output = streamed(actor, input=script, tools=[MAPS, WEATHER])[-1]["response"]["output"]
    assert [(item.get("namespace"), item["name"]) for item in output] == [("mcp__maps__", "weather"), (None, "weather")]


def test_a_custom_tool_gets_text_that_follows_its_grammar(served):
    body = {"input": "Fix", "tools": [WEATHER, PATCH], "parallel_tool_calls": False, "seed": 1}
    events = streamed(served, **body, tool_choice={"type": "custom", "name": "patch"})
    [made] = events[-1]["response"]["output"]
    assert (made["type"], made["name"]) == ("custom_tool_call", "patch")
    assert made["input"] in ("+a", "-a")
    assert "".join(each["delta"] for each in events if each["type"].endswith("call_input.delta")) == made["input"]

    result = {"type": "custom_tool_call_output", "call_id": made["call_id"], "output": "Done"}
    body["input"] = [{"role": "user", "content": "Fix"}, made, result]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    assert [item["name"] for item in whole(served, **body, tool_choice=allowed)["output"]] == ["patch"]


def test_a_patch_under_a_grammar_like_codexs_comes_back_as_plain_text(actor):
    rules = 'start: "*** Begin" LF line+ "*** End" LF?\nline: ("+" | "-") /(.*)/ LF -> change\n%import common.LF'
    tool = PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": rules}}
    patch = '*** Begin\n+say("é\\n")\n*** End\n'
    script = say(calling("patch", json.dumps({"input": patch}, ensure_ascii=False)))
    for response in (
        whole(actor, input=script, tools=[tool]),
        streamed(actor, input=script, tools=[tool])[-1]["response"],
    ):
        assert [(item["type"], item["input"]) for item in response["output"]] == [("custom_tool_call", patch)]


def test_the_sdk_parses_structured_output_and_a_forced_call(served):
    with sdk(served) as client:
        shared = {"model": "tiny", "input": "Rain?", "extra_body": {"seed": 1}}
        assert isinstance(client.responses.parse(**shared, text_format=Weather).output_parsed, Weather)
        tools = [WEATHER | {"parameters": PLACE, "strict": True}]
        with client.responses.stream(
            **shared, tools=tools, tool_choice="required", parallel_tool_calls=False
        ) as stream:
            [made] = stream.get_final_response().output
    Weather.model_validate_json(made.arguments)


def test_a_seeded_answer_is_the_one_that_grpc_gives_and_its_repeat_is_cached(served):
    ask, settings = "Tell me all that you know of owls.", {"seed": 4, "temperature": 1.2, "ignore_eos": True}
    expected = served.client.generate(messages=[{"role": "user", "content": ask}], max_tokens=9, **settings)
    response = whole(served, input=ask, max_output_tokens=9, **settings)
    [item], usage = response["output"], response["usage"]
    assert item["content"][0]["text"] == expected.choices[0].text
    assert response["status"] == item["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    counted = call(served, "/v1/responses/input_tokens", {"input": ask}).json["input_tokens"]
    assert usage["input_tokens"] == usage["total_tokens"] - 9 == counted == expected.usage.prompt_tokens
    assert usage["input_tokens_details"]["cached_tokens"] == (counted - 1) // 16 * 16


def test_the_effort_switches_reasoning_off(actor):
    assert whole(actor, input="Hi")["output"][0]["content"][0]["text"] == THOUGHT
    assert [item["type"] for item in whole(actor, input="Hi", **QUICK)["output"]] == ["message"]


def test_a_slow_start_repeats_in_progress(actor):
    names = [event["type"] for event in streamed(actor, input=WAIT)]
    assert names[:3] == ["response.created", "response.in_progress", "response.in_progress"]
    assert names[-1] == "response.completed"


@pytest.mark.parametrize(("text", "code"), [("a" * 9000, "context_length_exceeded"), (FAIL, "server_error")], ids=len)
def test_a_stream_that_overflows_or_breaks_ends_as_failed(actor, text, code):
    last = streamed(actor, input=text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", code)
    with sdk(actor) as client, pytest.raises(openai.APIError, match=r"maximum context length|the script says so"):
        list(client.responses.create(input=text, stream=True))


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"previous_response_id": "resp_1", "stream": True}, "previous_response_id", "stores no responses"),
        ({"conversation": "conv_1"}, "conversation", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores no responses"),
        ({"input": []}, "input", "holds no message"),
        ({"input": "a" * 9000}, "input", "maximum context length is 8192"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "it must be message"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]", "'input_file'"),
        ({"input": [{"role": "user", "content": ""}] * 20_000}, "input", "at most 16384"),
        ({"tools": [{"type": "mcp"}]}, "tools[0].type", "runs no tools"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].function", "not valid"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "one of weather"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "has no schema"),
        ({"max_tokens": 5}, "max_tokens", "cannot honour"),
        ({"documents": [{"text": "a"}]}, "documents", "cannot honour"),
        ({"guided_json": {}}, "guided_json", "cannot honour"),
        ({"enable_thinking": False}, "enable_thinking", "cannot honour"),
        ({"prompt_logprobs": 0}, "prompt_logprobs", "cannot honour"),
        ({"temperature": -1, "stream": True}, "temperature", "at least 0"),
    ],
)
def test_a_bad_body_is_refused_with_its_field(actor, body, param, message):
    reply = call(actor, "/v1/responses", {"input": "Hi"} | body)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
    assert message in reply.json["error"]["message"]


def test_a_response_cannot_be_fetched_again(actor):
    with sdk(actor) as client, pytest.raises(openai.NotFoundError, match="stores no responses"):
        client.responses.retrieve(client.responses.create(input="Hi").id)
