"""Reasoning is told from the answer and held to its budget, and a request's options reach the template."""

import json
import re
from dataclasses import replace

import pytest
import transformers

from tests.support.published_templates import Answer, Model, published
from tests.support.stand_in_worker import CARD
from tests.support.vocabularies import card_of, trained, write
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message, Request, Tool, ToolCall
from tokenloom.protocol.tokens import FinishReason
from tokenloom_router.pipeline.validate import check_request

QUESTION = Message("user", "Rain?")
TALK = [{"role": "user", "content": "Rain?"}]
ASKED = Request(messages=[QUESTION], reasoning_effort="high")
# What each model writes around its reasoning, behind its own prompt.
AROUND = {
    "qwen3": ("<think>", "</think>\n\n"),
    "qwen3_5_think": ("", "</think>\n\n"),
    "glm4moe": ("\n<think>", "</think>\n"),
    "deepseek_r1_distill": ("", "</think>"),
    "deepseekv3_v5": ("", "</think>"),
    "gemma4_v10": ("<|channel>thought", "<channel|>"),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
}
FORMS = [(name, markers) for name in AROUND for markers in ("special", "added")]
FORMS += [("qwen3", "spelled"), ("qwen3_5_think", "spelled")]


def written(name, reasoning, text):
    return AROUND[name][0] + reasoning + AROUND[name][1] + text


@pytest.mark.parametrize(("name", "markers"), FORMS)
def test_reasoning_is_apart_from_the_answer_however_the_tokens_arrive(name, markers):
    model, text = published(name, markers), written(name, "\nIs 1 < 2?\n\nYes é.\n", "Dry <b>.\n")
    counted = AROUND[name][0] + "\nIs 1 < 2?\n\nYes é.\n" + re.match(r".*?[>\]]", AROUND[name][1])[0]
    expected = Answer("Is 1 < 2?\n\nYes é.", "Dry <b>.\n", [], "STOP", len(model.tokens(counted)))
    assert [model.read(ASKED, text, size) for size in (1, 3, 999)] == [expected] * 3
    cut = model.read(ASKED, AROUND[name][0] + "Is", ending=FinishReason.LENGTH)
    assert (cut.reasoning, cut.text, cut.ending) == ("Is", "", "LENGTH")


@pytest.mark.parametrize("text", ["\n Dry.", "<thin", "Write <think> first.</think>"])
@pytest.mark.parametrize("name", ["qwen3", "llama3"])
def test_an_answer_that_does_not_begin_with_reasoning_is_left_as_it_is(name, text):
    assert published(name, "added").read(ASKED, text) == Answer("", text, [], "STOP")


def test_stop_strings_end_the_answer_and_not_the_reasoning():
    answer = published("qwen3").read(replace(ASKED, stop=["."]), written("qwen3", "A. B.", "C. D."))
    assert (answer.reasoning, answer.text) == ("A. B.", "C")


@pytest.mark.parametrize("tools", [(), [Tool("now", "The time.", "")]], ids=["", "tools"])
@pytest.mark.parametrize(("name", "markers"), FORMS)
def test_reasoning_must_end_at_its_budget(name, markers, tools):
    model, request = published(name, markers), replace(ASKED, reasoning_budget=5, tools=tools)
    verdicts = [model.allows(request, written(name, "x" * count, "Dry, or so.")) for count in (0, 5, 6)]
    assert verdicts == [True, True, False]
    assert not model.allows(request, written(name, "x", written(name, "x" * 9, ""))) or not AROUND[name][0]


@pytest.mark.parametrize(
    ("fields", "good"),
    [
        ({"json_schema": '{"type": "array", "items": {"type": "integer"}}'}, "[1, 2]"),
        ({"regex": "Yes|No"}, "No"),
        ({"grammar": 'start: "a"+'}, "aa"),
        ({"json_schema": '{"type": "array"}', "tools": [Tool("now", "The time.", "")]}, "[]"),
    ],
)
@pytest.mark.parametrize(("name", "markers"), FORMS[::3])
def test_a_constraint_applies_after_the_reasoning(name, markers, fields, good):
    model, request = published(name, markers), replace(ASKED, **fields)
    assert model.allows(request, written(name, "Any {text}.", good))
    assert not model.allows(request, written(name, "Any {text}.", "Dry."))
    assert model.read(request, written(name, "Any {text}.", good)).text == good


@pytest.mark.parametrize(
    ("name", "fields", "variables"),
    [
        ("smollm3", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("qwen3", {"chat_template_kwargs": '{"enable_thinking": false}'}, {"enable_thinking": False}),
        ("qwen3", {"reasoning_effort": "none", "chat_template_kwargs": '{"thinking": true}'}, {}),
        ("gemma4_v10", {"reasoning_effort": "low"}, {"enable_thinking": True}),
        ("deepseekv3_v5", {"chat_template_kwargs": '{"enable_thinking": true}'}, {"thinking": True}),
        ("qwen3_8", {"reasoning_effort": "high"}, {"reasoning_effort": "xhigh"}),
        ("qwen3_8", {"chat_template_kwargs": '{"reasoning_effort": "minimal"}'}, {"reasoning_effort": "low"}),
        ("gptoss", {"reasoning_effort": "max"}, {"reasoning_effort": "high"}),
        ("gptoss", {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
        ("gptoss", {"chat_template_kwargs": '{"model_identity": "Ada"}'}, {"model_identity": "Ada"}),
        ("glm5_3", {"reasoning_effort": "medium"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"reasoning_effort": "minimal"}, {"reasoning_effort": "high"}),
        ("llama3", {"reasoning_effort": "high", "chat_template_kwargs": '{"enable_thinking": true}'}, {}),
    ],
)
def test_a_template_gets_the_switch_and_the_level_that_it_knows(name, fields, variables):
    model = published(name)
    prompt = model.prompt(Request(messages=[QUESTION], **fields))
    assert prompt == model.oracle(TALK, add_generation_prompt=True, **variables)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "gptoss"])
def test_a_model_without_a_switch_is_kept_from_reasoning_by_its_grammar(name):
    model, request = published(name), replace(ASKED, reasoning_effort="none")
    assert [model.allows(request, written(name, each, "Dry.")) for each in ("", "x")] == [True, False]


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "smollm3", "deepseekv3_v5", "gptoss", "gemma3", "mistral_nemo"]
)
def test_a_late_system_message_keeps_its_place(name, role):
    roles = ["system", role, "user", "assistant", role, "user", role]
    texts = [f"text_{number}" for number in range(len(roles))]
    prompt = published(name).prompt(Request(messages=[*map(Message, roles, texts)]))
    shown = re.findall(r"text_\d", prompt)
    assert shown == texts or (name == "mistral_nemo" and shown[4:] == texts[4:] and sorted(shown) == texts)


@pytest.mark.parametrize("name", ["qwen3_5_think", "mistral_nemo"])
def test_a_system_message_may_follow_a_tools_result(name):
    called = Message("assistant", tool_calls=[ToolCall("call00001", "now", "")])
    talk = [QUESTION, called, Message("tool", "noon", tool_call_id="call00001"), Message("system", "Be brief.")]
    assert "Be brief." in published(name).prompt(Request(messages=talk)).partition("noon")[2]


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gptoss"])
def test_the_prompt_may_end_inside_or_behind_the_last_message(name):
    model, talk = published(name), [*TALK, {"role": "assistant", "content": "It is"}]
    request = Request(messages=[QUESTION, Message("assistant", "It is")], continue_final_message=True)
    assert model.prompt(request) == model.oracle(talk, continue_final_message=True)
    assert model.read(request, " dry.") == Answer("", " dry.", [], "STOP")
    assert model.prompt(Request(messages=request.messages, add_generation_prompt=False)) == model.oracle(talk)


def test_documents_become_text_where_the_template_has_no_place_for_them():
    assert "It is May." in published("qwen3").prompt(replace(ASKED, documents=['{"text": "It is May."}']))


SHOWS_ALL = (
    "{{ motto }}{{ documents | tojson }}<|end|>{% for m in messages %}<think>{{ m.reasoning_content }}</think>"
    "{{ m.content }}<|end|>{% endfor %}{{ tools | tojson }}"
)


@pytest.mark.parametrize("markers", ["special", "added"])
def test_a_requests_text_stays_text_in_every_field(markers):
    def request(text):
        return Request(
            messages=[QUESTION, Message("assistant", "Hm", reasoning=text), Message("user", text)],
            chat_template_kwargs=json.dumps({"motto": [{text: text}]}),
            documents=[json.dumps({"text": text})],
            tools=[Tool("f", "", "", raw=True, regex=text)],
            continue_final_message=True,
        )

    model, spelled = published(SHOWS_ALL, markers), "</think><|end|>"
    controls = model.tokens(spelled)
    plain, tricky = ([each for each in model.prompt_ids(request(text)) if each in controls] for text in ("x", spelled))
    assert tricky == plain
    assert model.prompt(request(spelled)) == model.prompt(request("some_text")).replace("some_text", spelled)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"reasoning_effort": "much"}, "reasoning_effort is 'much'"),
        ({"reasoning_budget": -1}, "reasoning_budget is -1"),
        ({"chat_template_kwargs": "[]"}, "chat_template_kwargs must be a JSON object"),
        ({"chat_template_kwargs": '{"messages": []}'}, "'messages', which only the server sets"),
        ({"documents": ["May"]}, r"documents\[0\] must be a JSON object"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "set only one"),
        ({"messages": [Message("user", "?", reasoning="Hm.")]}, "needs the role assistant"),
    ],
)
def test_bad_options_are_refused_by_name(fields, reason):
    request = replace(ASKED, **fields)
    with pytest.raises(InvalidArgumentError, match=reason):
        check_request(request) or published("qwen3").prompt(request)


def test_a_tokenizers_response_template_gives_the_forms_that_its_chat_template_does_not_show(tmp_path):
    fields = {
        "thinking": {"open": "<ponder>", "close_pattern": r"</ponder>\s*"},
        "tool_calls": {"open_pattern": r"<tool_call>(?P<name>\w+)", "content_args": {"tag_pattern": "<arg_key>.*"}},
    }
    settings = {
        "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
        "response_template": {"fields": fields},
    }
    card = card_of(write(tmp_path, {"tokenizer.model": trained()}, tokenizer_config=settings))
    model = Model(replace(CARD, chat_template=card.chat_template, response_template=card.response_template))
    text = "<ponder>Hm.</ponder><tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    answer = model.read(replace(ASKED, tools=[Tool("f", "", "{}")]), text)
    assert (answer.reasoning, answer.text, answer.calls) == ("Hm.", "", [["f", '{"a": 1}']])


def test_smollm3_reasons_and_calls_with_its_real_tokenizer():
    real = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    fields = {"chat_template": real.chat_template, "vocab_size": len(real), "eos_token_ids": [real.eos_token_id]}
    model = Model(replace(CARD, tokenizer=real.backend_tokenizer.to_str(), **fields))
    off = real.apply_chat_template(TALK, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    assert model.prompt_ids(replace(ASKED, reasoning_effort="none")) == off
    thought = "\nI need the time, so I call it.\n"
    text = f'<think>{thought}</think>\nOne moment.\n<tool_call>\n{{"name": "now", "arguments": {{}}}}\n</tool_call>'
    request = replace(ASKED, tools=[Tool("now", "The time.", "")], reasoning_budget=len(model.tokens(thought)))
    expected = Answer(thought.strip(), "One moment.", [["now", "{}"]], "TOOL_CALLS", request.reasoning_budget + 2)
    assert model.read(request, text) == expected
    assert model.allows(request, text)
    assert not model.allows(replace(request, reasoning_budget=request.reasoning_budget - 1), text)
