"""Anthropic's Messages API, as JSON. test_agent_clients.py checks it against the SDK's types."""

import json

import pytest

from tests.e2e.test_tools import PLACE, Weather
from tests.support.fleets import fleet, stand_in
from tests.support.http import call, named_events
from tests.support.scripted_worker import ECHO, FAIL, THOUGHT, WAIT, calling, say, scripted

WEATHER = {"name": "weather", "input_schema": {"type": "object"}}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def body_of(ask, **fields):
    messages = [{"role": "user", "content": ask}] if isinstance(ask, str) else ask
    return {"messages": messages, "max_tokens": 64_000, **fields}


def whole(server, ask, **fields):
    reply = call(server, "/v1/messages?beta=true", body_of(ask, **fields))
    assert reply.status == 200, reply.text
    return reply.json


def streamed(server, ask, **fields):
    return named_events(call(server, "/v1/messages", body_of(ask, stream=True, **fields)).text)


def prompt_of(message):
    return bytes.fromhex(message["content"][-1]["text"]).decode()


def text(value, **more):
    return {"type": "text", "text": value, **more}


def test_thinking_text_and_calls_are_the_same_blocks_whole_or_streamed(actor):
    script = say("<think>Hm, so.</think>Wait here." + calling("weather", '{"city": "北京"}') + calling("weather", "{}"))
    message = whole(actor, script, tools=[WEATHER], thinking=THINKING)
    thought, said, *made = message["content"]
    assert (thought["thinking"], said, message["stop_reason"]) == ("Hm, so.", text("Wait here."), "tool_use")
    assert [each["input"] for each in made] == [{"city": "北京"}, {}]

    events = streamed(actor, script, tools=[WEATHER], thinking=THINKING)
    assert [event["type"] for event in events if event["type"] not in ("content_block_delta", "ping")] == [
        "message_start",
        *("content_block_start", "content_block_stop") * 4,
        *("message_delta", "message_stop"),
    ]

    def joined(index, field):
        return "".join(event.get("delta", {}).get(field, "") for event in events if event.get("index") == index)

    assert (joined(0, "thinking"), joined(0, "signature"), joined(1, "text")) == (
        "Hm, so.",
        thought["signature"],
        said["text"],
    )
    assert [json.loads(joined(index, "partial_json")) for index in (2, 3)] == [{"city": "北京"}, {}]
    assert events[-2]["delta"]["stop_reason"] == "tool_use"
    assert events[-2]["usage"]["output_tokens"] == message["usage"]["output_tokens"]


def test_what_claude_code_sends_reaches_the_prompt_in_its_order_and_stays_cached(actor):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("Sleet")], "is_error": True}
    history = [
        {"role": "user", "content": [text("Reminder."), text(ECHO, cache_control={"type": "ephemeral"})]},
        {"role": "assistant", "content": [thought, text("On it."), use]},
        {"role": "user", "content": [text("And?"), result]},
        {"role": "system", "content": "Hurry."},
    ]
    fields = {"model": "claude-opus-9", "tools": [WEATHER], "thinking": {"type": "adaptive"}}
    fields |= {"output_config": {"effort": "high"}, "metadata": {"user_id": "u"}, "context_management": {"edits": []}}
    for turn in range(2):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"), text("Be brief.")]
        message = whole(actor, history, system=system, **fields)
    prompt = prompt_of(message)
    assert prompt.split("</s>", 1)[1] == (
        f"[system]\nBe brief.</s>[user]\nReminder.\n\n{ECHO}</s>"
        f"[assistant]\n<think>\nHm.\n</think>\n\nOn it.{calling('weather', '{}')}</s>"
        "[tool]\nError:\n\nSleet</s>[user]\nAnd?</s>[system]\nHurry.</s>[assistant]\n"
    )
    count = call(actor, "/v1/messages/count_tokens", {"messages": history, "system": system, **fields}).json
    assert count == {"input_tokens": len(prompt.replace("</s>", "."))}
    usage = message["usage"]
    assert (message["model"], usage["input_tokens"], usage["cache_read_input_tokens"]) == (
        "m",
        1,
        count["input_tokens"] - 1,
    )


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_the_count_is_that_of_the_prompt_whatever_the_choice_of_tools(actor, choice):
    fields = {"tools": [WEATHER], "tool_choice": {"type": choice}}
    count = call(actor, "/v1/messages/count_tokens", body_of(ECHO, **fields)).json
    assert count == {"input_tokens": len(prompt_of(whole(actor, ECHO, **fields)).replace("</s>", "."))}


def test_thinking_is_off_unless_it_is_asked_for(actor):
    for off in ({}, {"thinking": {"type": "disabled"}}, {"output_config": {"effort": "high"}}):
        assert whole(actor, "Hi", **off)["content"] == [text("Hello.")]
    assert whole(actor, "Hi", thinking=THINKING)["content"][0]["thinking"] == THOUGHT


def test_a_last_message_of_the_assistant_is_continued(actor):
    message = whole(actor, [{"role": "user", "content": ECHO}, {"role": "assistant", "content": "It is"}])
    assert prompt_of(message) == f"[user]\n{ECHO}</s>[assistant]\nIt is"


@pytest.mark.parametrize(
    ("fields", "said", "reason", "stop"),
    [
        ({"stop_sequences": ["four"]}, "One two three", "end_turn", None),
        ({"stop_sequences": ["three", " two"]}, "One", "stop_sequence", " two"),
        ({"stop_sequences": ["One"]}, "", "stop_sequence", "One"),
        ({"max_tokens": 5}, "One t", "max_tokens", None),
    ],
)
def test_the_stop_reason_says_what_ended_the_answer(actor, fields, said, reason, stop):
    message, ending = whole(actor, say("One two three"), **fields), {"stop_reason": reason, "stop_sequence": stop}
    assert message == message | ending | {"content": [text(said)]}
    assert streamed(actor, say("One two three"), **fields)[-2]["delta"] == ending


def test_grpc_names_the_stop_string_too(actor):
    assert actor.client.generate(say("One two"), stop=["x", "tw"]).choices[0].stop_string == "tw"


def test_a_call_that_is_cut_off_has_no_input(actor):
    message = whole(actor, say(calling("weather", '{"city": "Oslo"}')), tools=[WEATHER], max_tokens=56)
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})


def test_a_schema_and_a_forced_tool_are_enforced(served):
    shaped = whole(served, "Rain?", seed=1, output_config={"format": {"type": "json_schema", "schema": PLACE}})
    Weather.model_validate_json(shaped["content"][0]["text"])
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        fields = {"tools": [WEATHER | {"input_schema": PLACE}], "seed": 1}
        [made] = whole(served, "Rain?", **fields, tool_choice=choice | {"disable_parallel_tool_use": True})["content"]
        Weather.model_validate(made["input"])


def test_many_tools_with_schemas_as_zod_writes_them_are_taken(actor):
    properties = {
        "url": {"type": "string", "format": "uri"},
        "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
        "labels": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    }
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "properties": properties}
    tools = [{"name": f"mcp__web__f{number}", "input_schema": schema} for number in range(18)]
    [made] = whole(actor, say(calling("mcp__web__f7", '{"limit": 3}')), tools=tools)["content"]
    assert (made["name"], made["input"]) == ("mcp__web__f7", {"limit": 3})


def test_a_slow_start_is_bridged_by_pings_and_the_usage_follows(actor):
    events = streamed(actor, WAIT)
    assert [event["type"] for event in events[:2]] == ["message_start", "ping"]
    count = call(actor, "/v1/messages/count_tokens", body_of(WAIT)).json["input_tokens"]
    assert events[-2]["usage"]["input_tokens"] + events[-2]["usage"]["cache_read_input_tokens"] == count


def test_a_stream_that_breaks_ends_with_an_error_event(actor):
    assert streamed(actor, FAIL)[-1] == {
        "type": "error",
        "error": {"type": "api_error", "message": "the script says so"},
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [8200, 40_000])
def test_a_full_context_is_worded_as_claude_code_expects(actor, length, stream):
    reply = call(actor, "/v1/messages", body_of("a" * length, stream=stream))
    tokens = length + len("[user]\n.[assistant]\n<think>\n\n</think>\n\n")
    error = named_events(reply.text)[-1] if reply.status == 200 else reply.json  # 200 only after a keep-alive
    assert error["error"] == {
        "type": "invalid_request_error",
        "message": f"prompt is too long: {tokens} tokens > 8191 maximum",
    }
    assert stream or reply.status == 400


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "gpt"}, 404, "--model-alias"),
        ({"max_tokens": 0}, 400, "max_tokens is not valid"),
        ({"messages": [{"role": "tool", "content": ""}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, 400, "messages.0.content.0 has the type"),
        ({"system": [{"type": "image", "source": {"type": "url", "url": "cat.png"}}]}, 400, "fetches nothing"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "only Anthropic's servers"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, 400, "tool_choice.name"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "cannot honour"),
        ({"documents": [{"text": "a"}]}, 400, "documents is set"),
        ({"guided_regex": "a"}, 400, "guided_regex is set"),
        ({"allowed_tools": ["weather"]}, 400, "allowed_tools is set"),
        ({"parallel_tool_calls": False}, 400, "parallel_tool_calls is set"),
    ],
)
def test_a_bad_body_is_refused_in_anthropics_shape(actor, fields, status, message):
    reply = call(actor, "/v1/messages", body_of("Hi") | fields)
    kind = {400: "invalid_request_error", 404: "not_found_error"}[status]
    assert (reply.status, reply.json["type"], reply.json["error"]["type"]) == (status, "error", kind)
    assert message in reply.json["error"]["message"]


@pytest.fixture(scope="module")
def guarded():
    """Two models, of which one has a name that the alias of the other fits."""
    flags = ["--api-key=k", "--allowed-origins=http://localhost:3000", "--model-alias", "claude-*=m", "lost=gone"]
    with fleet(scripted(), stand_in("--served-model-name=claude-2", weights="n"), flags=flags) as (router, *_):
        yield router


@pytest.mark.parametrize(
    ("asked", "answering"),
    [("claude-9", "m"), ("claude-2", "claude-2"), ("m", "m"), ("claude", None), ("lost", None), ("", None)],
)
def test_an_alias_never_hides_a_served_name_and_the_answer_names_its_model(guarded, asked, answering):
    reply = call(guarded, "/v1/messages", body_of("Hi", model=asked, max_tokens=1), {"x-api-key": "k"})
    assert reply.json.get("model") == answering


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/messages", body_of("Hi")), ("/v1/responses", {"input": "Hi"})],
)
def test_keys_origins_bounds_and_metrics_apply_as_on_the_other_paths(guarded, path, body):
    def served():
        return guarded.metric("tokenloom_router_requests_total", model="m", outcome="ok")

    body, before = body | {"model": "m"}, served()
    assert call(guarded, path, body, {"x-api-key": "wrong"}).json["error"]["type"] == "authentication_error"
    assert call(guarded, path, body, {"origin": "http://localhost:4000"}).status == 403
    assert call(guarded, path, b"", {"x-api-key": "k", "content-length": str(1 << 30)}).status == 413
    for key in ({"x-api-key": "k"}, {"authorization": "Bearer k"}):
        reply = call(guarded, path, body, key | {"origin": "http://localhost:3000"})
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, "http://localhost:3000")
    assert served() == before + 2
