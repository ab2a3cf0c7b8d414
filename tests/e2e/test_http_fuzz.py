"""Valid bodies with parts replaced at random."""

import copy
import json

from hypothesis import given
from hypothesis import strategies as st

from tests.e2e.test_fuzzed_requests import SAMPLING, some
from tests.support.fuzz_rounds import each_round, one_round, watched
from tests.support.http import call, events, named_events
from tokenloom_router.frontends.anthropic import bodies as anthropic
from tokenloom_router.frontends.openai import bodies
from tokenloom_router.frontends.responses import bodies as responses

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "é"]}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}}
MESSAGES = [
    {"role": "user", "name": "me", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]
SHAPE = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
FLAT = {"type": "function", **TOOL["function"]}
RAW = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
RESPONSE = {
    "instructions": "Be",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "2"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [FLAT]}, RAW],
    "reasoning": {"effort": "low"},
}
MESSAGE = {
    "system": [{"type": "text", "text": "Be"}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": MESSAGES[0]["content"]}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "thinking": {"type": "enabled", "budget_tokens": 2},
}
VALID = [
    ("/v1/completions", {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 2, "logit_bias": {"5": 1}, "stop": ["a"]}),
    ("/v1/completions", {"prompt": "Hi", "n": 2, "stream": True, "stream_options": {"include_usage": True}}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": [TOOL], "tool_choice": TOOL, "stream": True}),
    ("/v1/chat/completions", {"messages": MESSAGES[:1], "tools": [TOOL], "response_format": SHAPE, "logprobs": True}),
    ("/v1/responses", RESPONSE | {"tool_choice": {"type": "custom", "name": "g"}, "stream": True}),
    ("/v1/responses", RESPONSE | {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}}),
    ("/v1/messages", MESSAGE | {"tool_choice": {"type": "tool", "name": "f"}, "stream": True}),
    ("/v1/messages", MESSAGE | {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ("/v1/messages/count_tokens", MESSAGE),
    ("/tokenize", {"messages": MESSAGES, "tools": [TOOL]}),
    ("/detokenize", {"tokens": [5, 6]}),
]
# A long answer is no fault, and takes long.
LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens")
BODIES = (bodies.Chat, bodies.Completion, responses.Create, anthropic.Create)
FIELDS = sorted({field for body in BODIES for field in body.__struct_fields__} - {*LENGTHS})
ODD = [0, -1, 1, 2, 300, 2**31, 2**63, -(2**63), 10**30, 1e-320, 1e308, "", "\0", "\ud800", "<s>", "nan", "auto", "{}"]
SETTINGS = some(SAMPLING, 3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from(ODD) | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "5", "$ref", "function", "properties", "url"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@st.composite
def requests(draw):
    def pick(options):  # a new `sampled_from` for each example is slow
        return options[draw(st.integers(0, len(options) - 1))]

    path, body = json.loads(json.dumps(pick(VALID)))
    body |= copy.deepcopy(draw(SETTINGS))
    for _ in range(pick([1, 1, 2, 0])):
        container, key = (body, pick(FIELDS)) if draw(st.booleans()) else pick([*places(body)])
        container[key] = draw(VALUES)
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    data = json.dumps(body | {limit: pick([3, 3, 3, 0])}).encode()
    if draw(st.integers(0, 9)) == 9:
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=2)) + data[at + 1 :]
    return path, data


@each_round
def test_no_body_fails_the_server_or_changes_another_stream(served, number):
    def bystander():
        body = {"prompt": "Calm", "seed": 1, "max_tokens": 100, "ignore_eos": True, "stream": True, "logprobs": 0}
        choices = [chunk["choices"][0] for chunk in events(call(served, "/v1/completions", body).text)]
        scores = [score for each in choices for score in each["logprobs"]["token_logprobs"]]
        return "".join(each["text"] for each in choices), scores

    @one_round(number)
    @given(requests())
    def send(request):
        reply = call(served, *request)
        assert reply.status in (200, 400, 404), reply.text
        read = named_events if reply.text.startswith("event:") else events
        for answer in [reply.json] if reply.json else read(reply.text):
            assert (answer.get("error") or {}).get("type") not in ("server_error", "api_error"), reply.text
        count(request, reply.status != 200)

    with watched(served, "HTTP", bystander) as count:
        send()
