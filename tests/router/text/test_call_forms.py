"""Each family's calls, as its published template writes them: found with no option, read back, and enforced."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest
import transformers

from tests.support.published_templates import Model, parsed, published
from tests.support.stand_in_worker import CARD
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message, Request, Tool, ToolCall
from tokenloom.protocol.tokens import FinishReason
from tokenloom_router.pipeline.validate import check_request
from tokenloom_router.text.grammars.as_regex import as_regex
from tokenloom_router.text.grammars.compiler import compile_constraint

SCHEMA = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "description": "Any text."},
        "code": {"type": "string", "pattern": "^[0-9]{3}$", "description": "Digits."},
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many."},
        "exact": {"type": "boolean", "description": "No rounding."},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2, "description": "Where."},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}], "description": "Of heat."},
    },
    "required": ["days", "code"],
    "$defs": {"place": {"type": "object", "properties": {"city": {"enum": ["北京", "Bonn"]}}, "required": ["city"]}},
}
NONE = {"type": "object", "properties": {}}
TOOLS = [Tool("weather", "The forecast.", json.dumps(SCHEMA)), Tool("now", "The time.", "")]
DESCRIBED = [
    {"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": schema}}
    for tool, schema in zip(TOOLS, (SCHEMA, NONE), strict=True)
]
ARGUMENTS = {
    "note": ' é <b> "c", d)',
    "code": "007",
    "days": 3,
    "exact": True,
    "places": [{"city": "北京"}],
    "unit": "C",
}
QUESTION = Message("user", "Rain?")
ASKED = Request(messages=[QUESTION], tools=TOOLS)
THINKING = replace(ASKED, chat_template_kwargs='{"enable_thinking": true}')

# Kimi's own template is among the slow cases. This short one writes calls as that does.
KIMI = (
    "{% if tools %}<|im_system|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.tool_call_id }}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}{{ '<|im_assistant|>' * add_generation_prompt }}"
)
WRITE_CALLS = ["qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_8", "nemotron_3_nano", "glm4moe", "glm4_7"]
WRITE_CALLS += ["deepseekv4_1_flash", "gemma4", "gemma4_v10", "lfm2_2_5", "gptoss", "mistral_medium_3_5", KIMI]
PUBLISHED_KIMI = "moonshotai-Kimi-K2.jinja"
WRITE_CALLS += [PUBLISHED_KIMI, "deepseek-ai-DeepSeek-V3.2.jinja", "deepseek-ai-DeepSeek-V4.jinja"]
WRITE_CALLS += ["ibm-granite-granite-4.0.jinja"]
TAKE_JSON_TEXT = ["deepseekv3_v2", "deepseekv3_v5"]  # for the arguments, and list no tools
ALL = [*WRITE_CALLS, *TAKE_JSON_TEXT]
ONE_OF_EACH = ["qwen3_5_think", "glm4moe", "deepseekv4_1_flash", "gemma4", "lfm2_2_5", "gptoss", "deepseekv3_v2", KIMI]
ENDS = r"(<\|(im_end|end_of_text)\|>\n?|<｜end▁of▁sentence｜>|<\|call\|>|<\|tool_response>|<turn\|>\n|</s>)$"


def each_of(names):
    cases = [pytest.param(name, marks=[pytest.mark.slow] * name.endswith(".jinja")) for name in names]
    return pytest.mark.parametrize("name", cases, ids=lambda name: "kimi" if name == KIMI else name)


def model_of(name, markers="special"):
    return published(name, markers, "<|constrain|>" * (name == "gptoss"))


def turn(name, calls):
    listed = []
    for number, (called, arguments) in enumerate(calls):
        given = json.dumps(arguments, ensure_ascii=False) if name in TAKE_JSON_TEXT else arguments
        label = f"functions.{called}:{number}" if name in (KIMI, PUBLISHED_KIMI) else f"call0000{number}"
        listed.append({"id": label, "type": "function", "function": {"name": called, "arguments": given}})
    return {"role": "assistant", "content": "", "tool_calls": listed, "reasoning_content": "Hm.", "thinking": "Hm."}


def written(name, calls):
    """What the model was trained to write: its turn as the template renders it, behind the prompt."""
    model, talk = model_of(name), [{"role": "user", "content": "Rain?"}]
    prompt = model.oracle(talk, tools=DESCRIBED, add_generation_prompt=True, enable_thinking=True)
    whole = model.oracle([*talk, turn(name, calls)], tools=DESCRIBED, enable_thinking=True)
    assert whole.startswith(prompt)
    return re.sub(ENDS, "", whole.removeprefix(prompt))


def request_for(name):
    return ASKED if name in TAKE_JSON_TEXT else THINKING


@pytest.mark.parametrize("markers", ["special", "added"])
@each_of(ALL)
def test_calls_as_the_template_writes_them_are_allowed_and_read_back(name, markers):
    model, request = model_of(name, markers), request_for(name)
    calls = [("weather", ARGUMENTS), ("now", {})][: 1 if name == "gptoss" else 2]
    text = written(name, calls)
    answer = model.read(request, text)
    assert (answer.text, parsed(answer.calls), answer.ending) == ("", calls, "TOOL_CALLS")
    assert answer.reasoning == ("Hm." if "Hm." in text else "")
    assert model.read(request, text, size=999) == answer
    if name != "lfm2_2_5":  # whose template quotes the strings inside a list as Python does, where we ask for JSON
        assert model.allows(request, text)
        assert model.allows(replace(request, tool_choice="required"), text)


@each_of(ALL)
def test_a_call_that_the_model_chose_to_begin_must_be_valid(name):
    model, request, good = model_of(name), request_for(name), {"code": "007", "days": 3}
    assert model.allows(request, written(name, [("weather", good)]))
    for call in (("snow", good), ("weather", good | {"days": 10}), ("weather", good | {"code": "x"}), ("now", good)):
        assert not model.allows(request, written(name, [call]))
    assert not model.allows(request, written(name, [("weather", {"days": 3})]))
    assert not model.allows(replace(request, allowed_tools=["now"]), written(name, [("weather", good)]))
    assert model.prompt(replace(request, allowed_tools=["now"])) == model.prompt(request)


@pytest.mark.parametrize("markers", ["special", "added"])
@each_of(ONE_OF_EACH)
def test_whatever_the_grammar_allows_is_read_as_valid_calls(name, markers):
    model, request = model_of(name, markers), replace(ASKED, tool_choice="weather", reasoning_budget=3)
    for seed in range(3):
        tokens = model.walk(request, seed)
        answer = model.read(request, tokens)
        assert (answer.text, answer.ending, len(answer.calls)) == ("", "TOOL_CALLS", 1)
        jsonschema.validate(json.loads(answer.calls[0][1]), SCHEMA)


@each_of(ONE_OF_EACH)
def test_wherever_the_token_limit_cuts_a_call_none_of_it_becomes_text(name):
    model, request = model_of(name), request_for(name)
    tokens = model.tokens(written(name, [("weather", {"code": "007", "days": 3})]))
    for count in range(1, len(tokens), 3):
        answer = model.read(request, tokens[:count], 999, FinishReason.LENGTH)
        assert (answer.text.strip("<\n"), answer.ending) == ("", "LENGTH")
        assert [called for called, _ in answer.calls] in ([], ["weather"])


@each_of(WRITE_CALLS)
def test_reasoning_calls_and_results_reach_the_template_as_from_transformers(name):
    model, said = model_of(name), turn(name, [("weather", ARGUMENTS)])
    result = {"role": "tool", "content": "dry", "tool_call_id": said["tool_calls"][0]["id"], "name": "weather"}
    talk = [{"role": "user", "content": "Rain?"}, said, result]
    call = ToolCall("call00000", "weather", json.dumps(ARGUMENTS))
    history = [
        QUESTION,
        Message("assistant", tool_calls=[call], reasoning="Hm."),
        Message("tool", "dry", tool_call_id=call.id),
    ]
    assert model.prompt(replace(ASKED, messages=history)) == model.oracle(
        talk, tools=DESCRIBED, add_generation_prompt=True
    )


@each_of([*TAKE_JSON_TEXT, "gptoss"])
def test_a_template_without_room_for_some_of_a_turn_loses_none_of_it(name):
    calls = [ToolCall("a", "weather", '{"days": 3}'), ToolCall("b", "now", "")]
    results = [Message("tool", "dry", tool_call_id="a"), Message("tool", "noon", tool_call_id="b")]
    history = [QUESTION, Message("assistant", "Wait.", tool_calls=calls, reasoning="Hm."), *results]
    system, _, rest = model_of(name).prompt(replace(ASKED, messages=history)).partition("Rain?")
    assert "The forecast." in system
    assert all(each in rest for each in ("Wait.", '{"days": 3}', "now", "dry", "noon"))
    assert name == "gptoss" or written(name, [("weather", {"days": 3}), ("now", {})]) in rest


def test_lfm2_gets_its_own_calls_back_though_its_template_writes_none():
    model = published("lfm2", extra="<|tool_call_start|><|tool_call_end|>")
    text = '<|tool_call_start|>[weather(code="007", days=3, exact=True), now()]<|tool_call_end|>'
    answer = model.read(ASKED, text)
    assert parsed(answer.calls) == [("weather", {"code": "007", "days": 3, "exact": True}), ("now", {})]
    assert model.allows(ASKED, text)
    said = Message("assistant", tool_calls=[ToolCall("", *call) for call in answer.calls])
    talk = [{"role": role, "content": each} for role, each in (("user", "Rain?"), ("assistant", text), ("tool", "dry"))]
    expected = model.oracle(talk, tools=DESCRIBED, add_generation_prompt=True)
    assert model.prompt(replace(ASKED, messages=[QUESTION, said, Message("tool", "dry")])) == expected


@pytest.mark.parametrize("opening", ["<|tool_call|>", "<tool_call>", "Let me see. <tool_call>"])
def test_granite_3_calls_in_a_list_behind_its_own_token_or_the_tag_that_its_small_models_write(opening):
    real = transformers.AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    fields = {"chat_template": real.chat_template, "vocab_size": len(real), "eos_token_ids": [real.eos_token_id]}
    model = Model(replace(CARD, tokenizer=real.backend_tokenizer.to_str(), **fields))
    listed = '[{"name": "weather", "arguments": {"code": "007", "days": 3}}]'
    text = opening + listed
    answer = model.read(ASKED, text)
    assert parsed(answer.calls) == [("weather", {"code": "007", "days": 3})]
    assert (model.allows(ASKED, text), model.allows(ASKED, text.replace("3", "0"))) == (True, False)
    assert (model.read(ASKED, "A <tool> is").text, model.allows(ASKED, "A <tool> is")) == ("A <tool> is", True)
    said, text = Message("assistant", tool_calls=[ToolCall("", *answer.calls[0])]), "<|tool_call|>" + listed
    talk = [{"role": role, "content": each} for role, each in (("user", "Rain?"), ("assistant", text), ("tool", "dry"))]
    request = replace(ASKED, messages=[QUESTION, said, Message("tool", "dry")], documents=['{"text": "It is May."}'])
    expected = real.apply_chat_template(talk, DESCRIBED, [{"text": "It is May."}], add_generation_prompt=True)
    assert model.prompt_ids(request) == expected["input_ids"]


def test_harmony_takes_the_recipient_behind_the_channel_and_a_remark_before_the_call():
    model = model_of("gptoss")
    text = "<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant"
    text += "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
    answer = model.read(ASKED, text)
    assert (answer.text, answer.calls, model.allows(ASKED, text)) == ("Let me see.", [["now", "{}"]], True)


def test_an_opening_that_is_spelled_in_other_tokens_is_only_text():
    model, text = model_of("qwen3", "added"), '<tool_call>\n{"name": "snow", "arguments": {}}\n</tool_call>'
    answer = model.read(ASKED, [token for character in text for token in model.tokens(character)])
    assert (answer.text, answer.calls) == (text, [])


def test_a_schema_that_cannot_be_enforced_is_refused_only_for_a_strict_tool():
    tool = Tool("f", "", '{"properties": {"a": {"$ref": "#/nowhere"}}}')
    model = model_of("qwen3_coder")
    assert model.allows(replace(ASKED, tools=[tool]), written("qwen3_coder", [("f", {"a": 1})]))
    assert compile_constraint(model.rules(replace(ASKED, tools=[replace(tool, strict=True)])).constraint).fault


PATCH = """
start: begin hunk+ "*** End Patch" LF?  // a comment
begin: "*** Begin Patch" LF
hunk: "*** Add File: " /(.+)/ LF line+
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""


@each_of(["qwen3", *ONE_OF_EACH])
def test_a_raw_tool_gets_the_text_itself_under_its_grammar(name):
    model, request = (
        model_of(name),
        replace(request_for(name), tools=[Tool("patch", "Edits.", "", raw=True, grammar=PATCH)]),
    )
    patch = '*** Begin Patch\n*** Add File: a/b.py\n+print("\\n")\n*** End Patch'
    if name == "lfm2_2_5":  # whose template escapes nothing
        good, bad = (f"<|tool_call_start|>[patch(input={json.dumps(each)})]<|tool_call_end|>" for each in (patch, "Hi"))
    else:
        good, bad = (written(name, [("patch", {"input": each})]) for each in (patch, "Hi"))
    assert (model.allows(request, good), model.allows(request, bad)) == (True, False)
    assert model.read(request, good).calls == [["patch", patch]]
    history = [QUESTION, Message("assistant", tool_calls=[ToolCall("call00000", "patch", "a_text", raw=True)])]
    prompt = model.prompt(replace(request, messages=[*history, Message("tool", "ok", tool_call_id="call00000")]))
    assert re.search(r"Rain\?.*input.*a_text", prompt, re.DOTALL)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('?start: sum\nsum: sum "+" atom\n  | atom\natom: INT | "(" sum ")"\n%ignore " "', "1 + (2+30)", "1 + (2"),
        ('start: "a"i ["-"] ("0".."7"){2,3} WORD~2\nWORD: /x|y/', "A17xy", "a18xy"),
        ('root ::= "[" ([a-c] ",")* "]"', "[a,b,]", "[d,]"),
    ],
)
def test_a_raw_tools_grammar_becomes_a_pattern_for_the_same_texts(grammar, good, bad):
    assert [bool(re.fullmatch(as_regex(grammar), each)) for each in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"allowed_tools": ["snow"]}, "allowed_tools has 'snow'"),
        ({"allowed_tools": ["now"], "tool_choice": "weather"}, "tool_choice is 'weather'"),
        ({"tools": [Tool("f", "", "", regex="a")]}, "a raw tool may have"),
        (
            {"tools": [Tool("f", "", "", raw=True, grammar="start: other")]},
            r"tools\[0\].grammar .* 'other' is not a rule",
        ),
    ],
)
def test_tools_that_contradict_themselves_are_refused(fields, reason):
    request = replace(ASKED, **fields)
    with pytest.raises(InvalidArgumentError, match=reason):
        check_request(request) or model_of("qwen3").rules(request)
