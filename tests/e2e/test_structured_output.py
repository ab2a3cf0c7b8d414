"""JSON schemas, regexes and grammars through the router. The oracles are `jsonschema` and `re`."""

import asyncio
import json
import re

import jsonschema
import pytest

from benchmarks.suites.schemas import SCHEMAS
from tests.support.fleets import fleet, running
from tests.support.instruction_sets import needs_kernels
from tests.support.servers import Server, joined
from tests.support.tokenizers import EOS
from tokenloom.errors import InvalidArgumentError, SchemaViolationError
from tokenloom.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from tokenloom_router.pipeline.constraints import Grammars
from tokenloom_router.text.grammars.constraint import Constraint

LINKED = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "boolean"}]}, "minItems": 1, "maxItems": 1}
VARIED = SCHEMAS | {"recursive": LINKED}


@pytest.mark.parametrize("name", VARIED)
def test_sampled_answers_validate(served, name):
    response = served.client.generate("Hi", json_schema=json.dumps(VARIED[name]), n=10, seed=1, max_tokens=2000)
    for choice in response.choices:
        assert choice.finish_reason == FINISH_REASON_STOP
        jsonschema.validate(json.loads(choice.text), VARIED[name], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "(yes|no), [0-9]{2}"},
        {"grammar": 'start: ("yes" | "no") ", " /[0-9]{2}/'},
        {"grammar": 'root ::= ("yes" | "no") ", " digit digit\ndigit ::= [0-9]'},
        {"regex": "(yes|no), [0-9]{2}", "ignore_eos": True, "stop_token_ids": [EOS], "min_tokens": 20},
    ],
    ids=["regex", "Lark", "GBNF", "told not to stop"],
)
def test_regexes_and_grammars_hold(served, constraint):
    [choice] = served.client.generate("Hi", max_tokens=50, **constraint).choices
    assert re.fullmatch("(yes|no), [0-9]{2}", choice.text)
    assert choice.finish_reason == FINISH_REASON_STOP


def test_an_answer_that_is_cut_short_says_so(served):
    [choice] = served.client.generate("Hi", regex="a{9}", max_tokens=5).choices
    assert (choice.text, choice.finish_reason) == ("aaaaa", FINISH_REASON_LENGTH)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"regex": "(abc"}, "regex cannot be enforced.*unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"json_schema": "{'type': 'string'}"}, "not JSON"),
        ({"json_schema": "false"}, "must be a JSON object"),
        ({"json_schema": '{"properties": {"a": "b"}}'}, "at '#/properties/a'"),
        ({"json_schema": '{"x-guidance": {"lenient": true}, "not": {}}'}, "no value fits it"),
        ({"json_schema": '{"$ref": "elsewhere.json"}'}, "elsewhere.json"),
        ({"json_schema": '{"$ref": "#"}'}, "cannot be enforced"),
        ({"json_schema": '{"items":' * 200 + "{}" + "}" * 200}, "recursion limit|nested too deeply"),
        ({"json_schema": "[" * 100_000}, "nested too deeply"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root = 'a'"}, "GBNF"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "cannot be enforced"),
        ({"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(12_000))}, "nested too deeply"),
        ({"regex": "a" * 300_000}, "length of regex is 300000"),
        ({"regex": "a+", "stop": ["aa"]}, "stop could cut short"),
        ({"regex": "a+", "stop_token_ids": [70]}, "stop_token_ids holds 70"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(served, fields, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        served.client.generate("Hi", max_tokens=5, **fields)
    assert served.client.generate("Hi", regex="ok", max_tokens=5).choices[0].text == "ok"


def test_an_answer_that_breaks_a_rule_beyond_the_grammar_never_ends_with_stop(served):
    twice = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with pytest.raises(SchemaViolationError, match="the answer does not fit its schema: at '#'"):
        served.client.generate("Hi", json_schema=twice)
    reasons = []
    with pytest.raises(SchemaViolationError):
        reasons.extend(each.choices[0].finish_reason for each in served.client.stream("Hi", json_schema=twice))
    assert not any(reasons)
    assert (
        served.client.generate("Hi", json_schema=twice, max_tokens=3).choices[0].finish_reason == FINISH_REASON_LENGTH
    )


def test_a_stop_string_does_not_cut_json_or_a_forced_call(served):
    value = {"id": 1234567890123456789, "text": "a END b"}
    [choice] = served.client.generate("Hi", json_schema={"const": value}, stop=["END"]).choices
    assert (json.loads(choice.text), choice.finish_reason) == (value, FINISH_REASON_STOP)

    asked = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f", "parameters": {"const": value}}]}
    [choice] = served.client.generate(**asked, tool_choice="f", stop=["END", "\n"]).choices
    assert (json.loads(choice.tool_calls[0].arguments), choice.finish_reason) == (value, FINISH_REASON_TOOL_CALLS)


def test_a_huge_bound_is_served(served):
    schema = json.dumps({"type": "array", "items": {"const": 1}, "minItems": 50, "maxItems": 100_000})
    assert re.fullmatch(
        r"\[1(, ?1)*,? ?", served.client.generate("Hi", json_schema=schema, max_tokens=20).choices[0].text
    )


def test_a_grammar_past_the_time_limit_is_stopped_and_the_next_one_compiles():
    doubling = "".join(f"R{n}: R{n + 1} R{n + 1}\n" for n in range(60))

    async def compile_both(grammars):
        with pytest.raises(InvalidArgumentError, match=r"compiling it takes more than 0\.05 s"):
            await grammars.compile(Constraint("grammar", f'start: R0\n{doubling}R60: "a"'))
        assert "quick" in (await grammars.compile(Constraint("regex", "quick")))[0]

    asyncio.run(compile_both(Grammars(seconds=0.05)))


@needs_kernels
@pytest.mark.slow
def test_a_constrained_stream_outlives_its_worker(tiny):
    asked = {"regex": "([a-z]{3}[0-9]{2}世){500}", "seed": 4, "max_tokens": 5000}
    with fleet(*(Server("worker", tiny, "--threads=1") for _ in range(2))) as (router, *workers):
        stream = router.client.stream("Hi", **asked)
        begun = [next(stream) for _ in range(3)]
        next(each for each in workers if running(each)).process.kill()
        text, tokens = joined([*begun, *stream])
        assert router.metric("tokenloom_router_failover_pause_seconds_count") == 1
        assert re.fullmatch(asked["regex"], text)
        assert tokens == joined([router.client.generate("Hi", **asked)])[1]
