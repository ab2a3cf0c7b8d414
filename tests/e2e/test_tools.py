"""Tool calls through a real server, on gRPC and with the OpenAI SDK. The model is random, so grammars lead it."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.http import call, sdk
from tests.support.tokenizers import EOS, byte_level
from tokenloom.client import join_tool_calls
from tokenloom.errors import InvalidArgumentError
from tokenloom.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS


class Weather(pydantic.BaseModel):
    city: Literal["Zürich", "北京"]
    hourly: bool


PLACE = Weather.model_json_schema()
TOOLS = [{"name": "weather", "description": "The forecast.", "parameters": PLACE}, {"name": "now"}]
OFFERS = [{"type": "function", "function": tool} for tool in TOOLS]
ASK = [{"role": "user", "content": "Rain?"}]


@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_forced_call_is_valid_and_the_same_on_both_protocols_whole_or_streamed(served, choice):
    shared = {"model": "tiny", "messages": ASK, "seed": 3, "n": 3, "logit_bias": {EOS: 100}}  # or it calls for ever
    whole = served.client.generate(**shared, tools=TOOLS, tool_choice=choice)
    stream = list(served.client.stream(**shared, tools=TOOLS, tool_choice=choice))
    shared |= {"tools": OFFERS, "tool_choice": OFFERS[0] if choice == "weather" else choice}
    with sdk(served) as client, client.chat.completions.stream(**shared) as chunks:
        answers = client.chat.completions.create(**shared), chunks.get_final_completion()

    for each in whole.choices:
        assert (each.text, each.finish_reason) == ("", FINISH_REASON_TOOL_CALLS)
        assert join_tool_calls(stream, each.index) == list(each.tool_calls)
        assert choice == "required" or [made.name for made in each.tool_calls] == ["weather"]
        for made in each.tool_calls:
            jsonschema.validate(json.loads(made.arguments), PLACE if made.name == "weather" else {"const": {}})
        for other in (answer.choices[each.index] for answer in answers):
            assert (other.finish_reason, other.message.content or None) == ("tool_calls", None)
            assert [(made.id, made.function.name, made.function.arguments) for made in other.message.tool_calls] == [
                (made.id, made.name, made.arguments) for made in each.tool_calls
            ]
    ids = [made.id for each in whole.choices for made in each.tool_calls]
    assert len(set(ids)) == len(ids)


def test_the_sdk_parses_a_call_and_its_result_reaches_the_next_prompt(served):
    shared = {"model": "tiny", "tools": [openai.pydantic_function_tool(Weather)], "seed": 1}
    with sdk(served) as client:
        forced = client.chat.completions.parse(
            **shared, messages=ASK, tool_choice="required", parallel_tool_calls=False
        )
        [made] = (message := forced.choices[0].message).tool_calls
        assert isinstance(made.function.parsed_arguments, Weather)

        talk = [*ASK, message, {"role": "tool", "tool_call_id": made.id, "content": "SLEET"}]
        free = client.chat.completions.create(
            **shared, messages=talk, max_tokens=4, extra_body={"return_token_ids": True}
        )
        prompt = byte_level().decode(free.choices[0].prompt_token_ids)
        assert all(part in prompt for part in ("hourly", made.function.parsed_arguments.city, "SLEET"))

        shaped = client.chat.completions.parse(model="tiny", messages=ASK, response_format=Weather, seed=1)
        assert isinstance(shaped.choices[0].message.parsed, Weather)


def test_tools_are_in_the_prompt_unless_none_may_be_called(served):
    def prompt_tokens(**options):
        return served.client.generate(messages=ASK, max_tokens=1, **options).usage.prompt_tokens

    assert prompt_tokens(tools=TOOLS, tool_choice="none") == prompt_tokens() < prompt_tokens(tools=TOOLS)
    assert call(served, "/tokenize", {"messages": ASK, "tools": OFFERS}).json["count"] == prompt_tokens(tools=TOOLS)


def test_a_call_that_runs_out_of_tokens_says_so(served):
    [choice] = served.client.generate(messages=ASK, tools=TOOLS, tool_choice="weather", max_tokens=50).choices
    assert (choice.finish_reason, choice.tool_calls[0].name) == (FINISH_REASON_LENGTH, "weather")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "other"}, "it must be auto, none, required or one of weather, now"),
        ({"tools": TOOLS * 2}, r"tools\[2\].name is 'weather', as is an earlier"),
        ({"tools": [{"name": "a b"}]}, r"tools\[0\].name is 'a b'"),
        ({"tools": [{"name": f"f{index}"} for index in range(513)]}, "at most 512"),
        ({"tools": [{"name": "f", "description": "x" * 1_100_000}]}, "at most 1048576"),
        ({"tools": [{"name": "f", "parameters": "[1"}]}, "parameters of the tool 'f' must be a JSON object"),
        ({"tools": [{"name": "f", "parameters": '{"a":' * 99 + "1" + "}" * 99}]}, "at most 64 deep"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "of the type object"),
        (
            {"tools": [{"name": "f", "parameters": {"not": {}}}], "tool_choice": "f"},
            "the parameters of the tool 'f' cannot be enforced",
        ),
        ({"regex": "a"}, "regex is set beside tools"),
        ({"messages": [*ASK, {"role": "assistant", "tool_calls": [{}]}]}, r"messages\[1\].tool_calls\[0\].name"),
    ],
)
def test_bad_tools_are_refused_with_the_reason(served, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        served.client.generate(**{"messages": ASK, "tools": TOOLS, "max_tokens": 1} | options)
