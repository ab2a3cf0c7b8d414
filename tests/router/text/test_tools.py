"""Tools in a prompt, calls in an answer, and the grammar that forces one, for each way of writing a call."""

import functools
import json
import random

import jsonschema
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from tokenizers import Tokenizer

from tests.support.tokenizers import EOS
from tests.support.tool_templates import TEMPLATES, card_with
from tests.support.vocabularies import card_of, library, trained, write
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message, Request, Tool, ToolCall
from tokenloom.protocol.tokens import FinishReason, Sampling, TokenEvent, TokenRequest
from tokenloom_router.pipeline.choice import Choice
from tokenloom_router.pipeline.validate import check_request
from tokenloom_router.text.grammars.compiler import compile_constraint
from tokenloom_router.text.grammars.tool_calls import call_grammar
from tokenloom_router.text.model_text import ModelText
from tokenloom_router.text.parsers.tool_calls import CallParser, CallRules
from tokenloom_worker.grammars.vocabulary import open_vocabulary

PLACE = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Zürich", '</tool_call>")\n```', "北京"]}},
}
TOOLS = [Tool("weather", "The forecast.", json.dumps(PLACE)), Tool("now", "", "")]
DESCRIBED = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": PLACE}},
    {
        "type": "function",
        "function": {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}},
    },
]
CALLS = [ToolCall("first0001", "weather", '{"city": "Zürich"}'), ToolCall("second002", "now", "")]
TALK = [
    Message("user", "Rain?"),
    Message("assistant", "Wait.", tool_calls=CALLS),
    Message("tool", "noon", tool_call_id="second002"),
    Message("tool", "dry", tool_call_id="first0001"),
]
FORMS = [(name, special) for name in ("tagged", "bare", "listed", "named") for special in (True, False)]
PLAIN = library(trained())
GMASK, SOP, SYSTEM, USER, ASSISTANT, OBSERVATION = (PLAIN.vocab_size() + offset for offset in (1, 3, 5, 6, 7, 8))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def build(name, special=True):
        if name != "python":
            return (card := card_with(name, special)), ModelText(card)
        folder = write(tmp_path_factory.mktemp("glm"), {"tokenizer.model": trained()}, config={"model_type": "chatglm"})
        return (card := card_of(folder, OBSERVATION + 1, chat_template="chatglm3")), ModelText(card)

    return build


def prompt_of(text, messages, tools=TOOLS):
    return text.tokenizer.decode(text.encode(None, messages, 10_000, tools=tools), False)


def answer(text, tokens, ending=FinishReason.STOP, stops=(), grammar="", **rules):
    """As a client joins it, taking what is new after every token."""
    request = TokenRequest([5], Sampling(max_tokens=9999, stop_token_ids=frozenset([EOS])), grammar=grammar)
    choice = Choice(0, request, text.tokenizer, stops, CallRules(text.tools.form, {"weather", "now"}, **rules))
    content, calls = "", []
    for count, token in enumerate(tokens, 1):
        choice.add(TokenEvent(0, 0, [token], finish_reason=ending if count == len(tokens) else None))
        delta = choice.take_news()
        content += delta.text
        for piece in delta.tool_calls:
            assert (piece.index == len(calls)) == bool(piece.id) == bool(piece.name)
            calls += [[piece.name, ""]] * bool(piece.id)
            calls[piece.index][1] += piece.arguments
        if delta.finish_reason:
            return content, [tuple(call) for call in calls], delta.finish_reason.name
    raise AssertionError("it did not end")


def tokens_of(text, written):
    first, *rest = (text.tokenizer.encode(each, False) for each in written.split("<|assistant|>"))
    return [*first, *(token for each in rest for token in (ASSISTANT, *each))]


@pytest.mark.parametrize("name", ["tagged", "bare", "listed", "named"])
def test_a_template_gets_tools_calls_and_results_as_from_transformers(model, name):
    card, text = model(name)
    calls = [
        {"id": "first0001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}},
        {"id": "second002", "type": "function", "function": {"name": "now", "arguments": {}}},
    ]
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "content": "noon", "tool_call_id": "second002", "name": "now"},
        {"role": "tool", "content": "dry", "tool_call_id": "first0001", "name": "weather"},
    ]
    inner = Tokenizer.from_str(card.tokenizer)
    oracle = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATES[name], eos_token="</s>"
    )
    assert prompt_of(text, TALK) == oracle.apply_chat_template(messages, tools=DESCRIBED, tokenize=False)
    assert text.tools.form.syntax.name == name.upper()


def test_ids_from_another_server_are_fitted_to_a_template_that_wants_nine_characters(model):
    talk = [TALK[0], Message("assistant", "", tool_calls=[ToolCall("call_long_id", "now", "")])]
    prompt = prompt_of(model("listed")[1], [*talk, Message("tool", "noon", tool_call_id="call_long_id")])
    fitted = prompt.partition('"id": "')[2][:9]
    assert f"[tool now {fitted}]" in prompt


@pytest.mark.parametrize("template", ["unknown", "ignores tools", "no system"])
def test_where_a_template_has_no_way_for_them_tools_calls_and_results_become_text(model, template):
    plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    no_system = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + plain
    text = model({"ignores tools": plain, "no system": no_system}.get(template, template))[1]
    prompt = prompt_of(text, [*TALK, Message("user", "And?")])
    assert prompt.startswith("[user]" if template == "no system" else "[system]")
    assert all(prompt.count(json.dumps(tool, ensure_ascii=False)) == 1 for tool in DESCRIBED)
    assert (
        'Wait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n<tool_call>' in prompt
    )
    assert "<tool_response>\nnoon\n</tool_response>\n<tool_response>\ndry\n</tool_response>\nAnd?" in prompt


@pytest.mark.parametrize("known", [["user"], ["system", "user"]])
def test_a_template_that_skips_a_role_does_not_lose_the_tools_with_it(model, known):
    text = model(f"{{% for m in messages if m.role in {known} %}}{{{{ m.content }}}}{{% endfor %}}")[1]
    prompt = prompt_of(text, [Message("developer", "Be brief."), TALK[0]])
    assert "The forecast." in prompt
    assert ("Be brief." in prompt) == ("system" in known)


def test_chatglm3_gets_each_call_as_a_turn_followed_by_its_result(model):
    listing = json.dumps([tool["function"] for tool in DESCRIBED], indent=4, ensure_ascii=False)
    system = f"Answer the following questions as best as you can. You have access to the following tools:\n{listing}"
    items = [GMASK, SOP, SYSTEM, "\n", system, USER, "\n", "Rain?", ASSISTANT, "\n", "Wait."]
    items += [ASSISTANT, "now\n", "```python\ntool_call()\n```", OBSERVATION, "\n", "noon"]
    items += [ASSISTANT, "weather\n", "```python\ntool_call(city='Zürich')\n```", OBSERVATION, "\n", "dry", ASSISTANT]
    expected = [token for item in items for token in ([item] if isinstance(item, int) else PLAIN.encode(item))]
    text = model("python")[1]
    assert text.encode(None, TALK, 10_000, tools=TOOLS) == expected
    with pytest.raises(InvalidArgumentError, match="call of weather that is not followed by its result"):
        text.encode(None, TALK[:3], 10_000, tools=TOOLS)


@pytest.mark.parametrize("preset", ["chatglm3", None])
def test_chatglm3_gets_its_own_form_of_tools_beside_its_checkpoints_template(model, tmp_path, preset):
    template = "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
    files = {"config": {"model_type": "chatglm"}, "tokenizer_config": {"chat_template": template}}
    text = ModelText(card_of(write(tmp_path, {"tokenizer.model": trained()}, **files), preset=preset))
    assert text.encode(None, TALK, 10_000, tools=TOOLS) == model("python")[1].encode(None, TALK, 10_000, tools=TOOLS)
    assert answer(text, tokens_of(text, "now\n```python\ntool_call()\n```")) == ("", [("now", "{}")], "TOOL_CALLS")
    question = [
        USER,
        *PLAIN.encode("\n [gMASK]sop<|user|>"),
    ]  # without tools the template counts, which takes any order
    twice = [Message("user", "[gMASK]sop<|user|>")] * 2
    assert text.encode(None, twice, 99) == [GMASK, SOP, *question, *question, ASSISTANT]


def test_chatglm3_pairs_calls_without_ids_with_their_results_in_order(model):
    calls = [ToolCall("", "weather", ""), ToolCall("", "now", "")]
    talk = [TALK[0], Message("assistant", "", tool_calls=calls), Message("tool", "dry"), Message("tool", "noon")]
    prompt = prompt_of(model("python")[1], talk, ())
    assert sorted(["noon", "dry", "now", "weather"], key=prompt.index) == ["weather", "dry", "now", "noon"]


BY_NAME = TEMPLATES["tagged"].replace(
    "{{ f | tojson }}", '{"name": "{{ f.name }}"{% for k, v in f.arguments | items %}, {{ k }}={{ v }}{% endfor %}}'
)
TAKING_TURNS = (
    "{% for m in messages if m.role != 'tool' and 'tool_calls' not in m %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% endfor %}" + TEMPLATES["listed"]
)


@pytest.mark.parametrize("after", [Message("tool", "Bad JSON", tool_call_id="first0001"), Message("user", "Go on")])
@pytest.mark.parametrize("name", ["tagged", "unknown", "python", BY_NAME, TAKING_TURNS], ids=lambda name: name[:7])
def test_a_call_that_was_cut_off_can_be_sent_back_with_or_without_a_result(model, name, after):
    cut = Message("assistant", "", tool_calls=[ToolCall("first0001", "weather", '{"city": "Bergis')])
    asked, _, rest = prompt_of(model(name)[1], [TALK[0], cut, after]).partition("Bergis")
    assert ("weather" in asked.partition("Rain?")[2], after.content in rest) == (True, True)


def test_a_schema_that_indenting_makes_huge_is_refused_before_it_is_encoded(model):
    schema = '{"enum": ' + "[" * 60 + "1," * 10_000 + "1" + "]" * 60 + "}"
    with pytest.raises(InvalidArgumentError, match="characters when laid out; at most 2097152"):
        model("python")[1].encode(None, TALK[:1], 10_000, tools=[Tool("f", "", schema)])


ARGS = r'{"city": "北\"}</x>\\", "n": [1, {}]}'
BOTH = [("weather", ARGS), ("now", "{}")]
WEATHER, NOW = f'{{"name": "weather", "arguments": {ARGS}}}', '{"arguments":{},"name":"now"}'
ANSWERS = [
    (
        "tagged",
        f"Let me see.\n<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>{NOW}</tool_call>\n",
        "Let me see.",
        BOTH,
    ),
    ("tagged", '<tool_call>{"name": "made_up", "arguments": "{}"} then', " then", [("made_up", "{}")]),
    ("tagged", " 1 < 2, <tool> and <tool_cal \n", " 1 < 2, <tool> and <tool_cal \n", []),
    ("tagged", WEATHER, WEATHER, []),
    ("tagged", f"<tool_call>{WEATHER[:-1]}, I will wait: here", " I will wait: here", BOTH[:1]),
    ("tagged", f"<tool_call>{WEATHER[:-1]}\n</tool_call>", "", BOTH[:1]),
    ("bare", f"{WEATHER.replace('arguments', 'parameters')}; {NOW}", "", BOTH),
    ("bare", '<|python_tag|>{"type": "function", "name": "now"}', "", [("now", "{}")]),
    ("bare", '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', []),
    ("bare", f' {{"a": 1}} {WEATHER}', f' {{"a": 1}} {WEATHER}', []),
    ("listed", f'[TOOL_CALLS] [{WEATHER[:-1]}, "id": "abcdefghi"}}, {NOW}]', "", BOTH),
    ("listed", "See [1] and [TOOL].", "See [1] and [TOOL].", []),
    ("named", f"Well.[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{{}}", "Well.", BOTH),
]
PYTHON_ANSWERS = [
    ("weather\n```python\ntool_call(city='é)', n=[1, None, true])\n```", "", '{"city": "é)", "n": [1, null, true]}'),
    ('\nLet me see.<|assistant|>weather\n ```python\ntool_call(**{"a": 1})', " \nLet me see.", '{"a": 1}'),
    ("weather\n```python\ntool_call(city=open('x'))\n```", None, None),
    ("\nweather\n```python\ntool_call()\n```", None, None),
    ("weather is fine", None, None),
]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(("name", "written", "content", "calls"), ANSWERS)
def test_calls_are_read_out_of_an_answer(model, name, special, written, content, calls):
    text = model(name, special)[1]
    assert answer(text, tokens_of(text, written)) == (content, calls, "TOOL_CALLS" if calls else "STOP")


@pytest.mark.parametrize(("written", "content", "arguments"), PYTHON_ANSWERS)
def test_a_python_call_is_read_as_literals_and_anything_else_stays_text(model, written, content, arguments):
    text = model("python")[1]
    expected = (content, [("weather", arguments)], "TOOL_CALLS") if arguments else (f" {written}", [], "STOP")
    assert answer(text, tokens_of(text, written)) == expected


def test_a_call_that_is_cut_off_or_is_none_does_not_count_as_made(model):
    text = model("tagged", False)[1]
    start = tokens_of(text, '<tool_call>{"name": "now", "arguments": {"a": "bc')
    assert answer(text, start, FinishReason.LENGTH) == ("", [("now", '{"a": "bc')], "LENGTH")
    assert answer(text, start, stops=["bc"]) == ("", [("now", '{"a": "')], "STOP")
    assert answer(text, tokens_of(text, "Use <tool_call> tags")) == ("Use <tool_call> tags", [], "STOP")


@pytest.mark.parametrize(("name", "special"), [*FORMS, ("python", True)])
def test_wherever_the_token_limit_cuts_forced_calls_none_of_them_becomes_text(model, name, special):
    card, text = model(name, special)
    tokens = max((walk(card, text, Request(tools=TOOLS, tool_choice="required"), seed) for seed in range(3)), key=len)
    for count in range(1, len(tokens)):
        content, _, ending = answer(text, tokens[:count], FinishReason.LENGTH, after_text=False, forced=True)
        assert (content, ending) == ("", "LENGTH")


@pytest.mark.parametrize(
    ("name", "written", "content", "calls"),
    [
        ("tagged", f"Hm. <tool_call>{WEATHER}\n</tool_c", "Hm.", BOTH[:1]),
        ("tagged", f"<tool_call>{WEATHER}</tool_call>\n<t", "", BOTH[:1]),
        ("tagged", 'Hm. <tool_call>\n{"name": "wea', "Hm.", []),
        ("tagged", "Hm. <tool_ca", "Hm.", []),
        ("tagged", "Is 1 <", "Is 1 <", []),
        ("tagged", "Use <tool_call> tags", "Use <tool_call> tags", []),
        ("bare", '{"name": "weather", "param', "", []),
        ("bare", '{"name": "Ad', '{"name": "Ad', []),
        ("named", "Hm.[TOOL_CALLS]weather[AR", "Hm.", []),
        ("python", "weather\n```python\ntool_call(city='Z", "", []),
    ],
)
def test_the_token_limit_leaves_no_piece_of_a_chosen_call_in_the_text(model, name, written, content, calls):
    text = model(name, False)[1]
    assert answer(text, tokens_of(text, written), FinishReason.LENGTH) == (content, calls, "LENGTH")


def test_without_parallel_calls_the_first_ends_the_answer(model):
    text = model("tagged")[1]
    assert answer(text, tokens_of(text, ANSWERS[0][1]), single=True) == ("Let me see.", BOTH[:1], "TOOL_CALLS")


FRAGMENTS = [*'{}[]",:;\\\n <', "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "now", WEATHER, NOW, "é"]
FRAGMENTS += ['{"name": "now", "arguments": ', "\n```python\ntool_call(", "a=1", ")\n```", '"\\ud800"']


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(["tagged", "bare", "listed", "named", "python"]),
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    size=st.integers(1, 9),
)
def test_any_text_is_read_the_same_however_it_is_split(model, name, fragments, size):
    def read(pieces):
        parser = CallParser(CallRules(model(name, False)[1].tools.form, {"weather", "now"}), 0)
        for piece in pieces:
            parser.push(piece)
        parser.finish()
        return parser.take_news()

    written = "".join(fragments)
    content, calls = read([written])
    assert read(written[start : start + size] for start in range(0, len(written), size)) == (content, calls)
    assert calls or content == written


def grammar_of(request, text):
    return compile_constraint(call_grammar(request, text.tools.form)).grammar


def walk(card, text, request, seed):
    """Tokens drawn at random from those that the grammar allows."""
    matcher = LLMatcher(open_vocabulary(card), grammar_of(request, text))
    draw, tokens = random.Random(seed), []
    while not matcher.is_stopped():
        bits = int.from_bytes(matcher.compute_bitmask(), "little")
        assert not matcher.is_error(), matcher.get_error()
        tokens.append(draw.choice([token for token in range(card.vocab_size) if bits >> token & 1]))
        matcher.consume_token(tokens[-1])
    return tokens


@pytest.mark.parametrize(("name", "special"), [*FORMS, ("python", True)])
def test_whatever_a_forced_grammar_allows_is_read_as_valid_calls(model, name, special):
    card, text = model(name, special)
    for seed, choice in enumerate(["required"] * 6 + ["weather", "now"] * 2):
        tokens = walk(card, text, Request(tools=TOOLS, tool_choice=choice), seed)
        content, calls, ending = answer(text, tokens, after_text=False)
        assert (content, ending) == ("", "TOOL_CALLS")
        assert choice == "required" or [called for called, _ in calls] == [choice]
        for called, arguments in calls:
            jsonschema.validate(json.loads(arguments), PLACE if called == "weather" else {"const": {}})


@pytest.mark.parametrize("parameters", ["", "{}", '{"type": "object"}'])
def test_a_forced_tool_that_lists_no_parameters_is_called_with_none(model, parameters):
    card, text = model("tagged")
    request = Request(tools=[Tool("now", "", parameters)], tool_choice="now")
    for seed in range(3):
        assert answer(text, walk(card, text, request, seed), after_text=False) == ("", [("now", "{}")], "TOOL_CALLS")


def is_allowed(card, text, request, written):
    matcher = LLMatcher(open_vocabulary(card), grammar_of(request, text), log_level=0)
    return matcher.consume_tokens(tokens_of(text, written)) and matcher.is_accepting()


def test_an_agent_may_offer_hundreds_of_tools(model):
    card, text = model("tagged")
    tools = [Tool(f"mcp__{index}", "It does this. " * 100, json.dumps(PLACE)) for index in range(300)]
    check_request(request := Request(messages=TALK[:1], tools=tools))
    assert is_allowed(
        card, text, request, '<tool_call>\n{"name": "mcp__299", "arguments": {"city": "北京"}}\n</tool_call>'
    )


GOOD, BAD = '{"city": "北京"}', '{"city": "Paris"}'
WRITTEN = {
    "tagged": 'Hm. <tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>',
    "bare": '{"name": "weather", "parameters": %s}',
    "listed": 'Hm. [TOOL_CALLS][{"name": "weather", "arguments": %s}]',
    "named": "Hm. [TOOL_CALLS]weather[ARGS]%s",
    "python": "\nHm.<|assistant|>weather\n```python\ntool_call(**%s)\n```",
}


@pytest.mark.parametrize(("name", "special"), [*FORMS, ("python", True)])
def test_beside_a_strict_tool_or_a_schema_the_model_chooses_and_is_then_held(model, name, special):
    card, text = model(name, special)
    allowed = functools.partial(is_allowed, card, text)
    strict = Request(tools=[Tool("weather", "", json.dumps(PLACE), strict=True)])
    verdicts = [allowed(strict, each) for each in ("\nNo [need] <here>.", WRITTEN[name] % GOOD, WRITTEN[name] % BAD)]
    assert verdicts == [True, True, False]
    assert not allowed(Request(tools=TOOLS), WRITTEN[name] % BAD)
    if name != "python":  # whose tokenizer would put a space before the JSON
        shaped, call = Request(tools=TOOLS, json_schema=json.dumps(PLACE)), WRITTEN[name].removeprefix("Hm. ") % GOOD
        assert [allowed(shaped, each) for each in (GOOD, BAD, call, "Hm.")] == [True, False, True, False]
        anything = Request(tools=TOOLS, json_schema='{"type": "object"}')
        assert all(allowed(anything, each) for each in ('{"name": "Ada", "age": 3}', '{"name": "now", "a": 1}', call))


def test_beside_a_strict_tool_a_stop_string_ends_the_text_but_not_a_call(model):
    _, text = model("tagged")
    tokens = tokens_of(text, WRITTEN["tagged"] % BAD + " To Paris!")
    assert answer(text, tokens, stops=["Paris"], grammar="any") == ("Hm. To", [("weather", BAD)], "TOOL_CALLS")


def test_with_no_marker_before_a_call_an_answer_under_a_schema_cannot_pass_for_one(model):
    card, text = model("bare", False)
    request = Request(tools=[Tool("weather", "", json.dumps(PLACE), strict=True)], json_schema='{"type": "object"}')
    assert is_allowed(card, text, request, WRITTEN["bare"] % GOOD)
    assert not is_allowed(card, text, request, WRITTEN["bare"] % BAD)
    for written in ('{"name": "weather"}', '{"name": "weather", "arguments": {"x": 1}}'):
        assert is_allowed(card, text, request, written)
        assert answer(text, tokens_of(text, written), after_text=False) == (written, [], "STOP")
    assert not is_allowed(card, text, Request(tools=request.tools), "<|python_tag|>" + WRITTEN["bare"] % BAD)
