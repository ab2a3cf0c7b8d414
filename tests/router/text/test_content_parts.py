"""A message's content reaches a template in a form that the template shows, with its parts in their order."""

from dataclasses import replace

import pytest
import transformers

from tests.support.stand_in_worker import CARD
from tests.support.tokenizers import byte_level
from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message, Request, Tool
from tokenloom_router.pipeline.validate import check_request
from tokenloom_router.text.model_text import ModelText

_TURNS = "{% for m in messages %}[{{ m.role }}]CONTENT{% endfor %}"
_LOOP = "{% for part in m.content | selectattr('type', 'equalto', 'text') %}({{ part.text }}){% endfor %}"
ONLY_PARTS = _TURNS.replace("CONTENT", _LOOP)
EITHER = _TURNS.replace("CONTENT", "{% if m.content is string %}{{ m.content }}{% else %}" + _LOOP + "{% endif %}")
BY_ROLE = EITHER.replace("m.content is string", "m.role == 'system'")
FIRST_PART = _TURNS.replace("CONTENT", "{{ m.content[0].text }}")
ONLY_STRINGS = _TURNS.replace("CONTENT", "{{ m.content }}")


def prompt(template, *messages, tools=()):
    text = ModelText(replace(CARD, tokenizer=byte_level().to_str(), chat_template=template))
    return text.tokenizer.decode(text.encode(None, messages, 10_000, tools=tools), False)


def typed(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("template", "system", "user", "assistant"),
    [
        (ONLY_PARTS, typed("Rules"), typed("One", "Two"), typed("Yes")),
        (EITHER, "Rules", typed("One", "Two"), "Yes"),
        (BY_ROLE, "Rules", typed("One", "Two"), typed("Yes")),
        (FIRST_PART, typed("Rules"), typed("One\nTwo"), typed("Yes")),
        (ONLY_STRINGS, "Rules", "One\nTwo", "Yes"),
    ],
    ids=["only parts", "either", "by role", "first part", "only strings"],
)
def test_a_template_gets_each_content_in_a_form_that_it_shows_in_full(template, system, user, assistant):
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(), chat_template=template)
    contents = {"system": system, "user": user, "assistant": assistant}
    expected = oracle.apply_chat_template([{"role": r, "content": c} for r, c in contents.items()], tokenize=False)
    messages = Message("system", "Rules"), Message("user", parts=["One", "Two"]), Message("assistant", "Yes")
    assert prompt(template, *messages) == expected
    assert all(word in expected for word in ("Rules", "One", "Two", "Yes"))


def test_a_template_that_only_mentions_developers_gets_their_message_as_the_systems():
    template = "You help a developer. {% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    assert prompt(template, Message("developer", "Be brief.")) == "You help a developer. Be brief."


def test_tools_and_results_that_become_text_keep_the_parts_around_them():
    result = Message("tool", parts=["a", "b"], tool_call_id="1")
    written = prompt(ONLY_PARTS, Message("system", parts=["One", "Two"]), result, tools=[Tool("f", "", "")])
    assert written.startswith("[system](One)(Two\n\nYou can call")
    assert written.endswith("[user](<tool_response>\na)(b\n</tool_response>)")


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (Message("user", "Hi", parts=["Ho"]), r"messages\[0\].parts is set beside content"),
        (Message("user", parts=[""] * 20_000), "20000 parts"),
    ],
)
def test_parts_beside_content_and_too_many_parts_are_refused(message, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        check_request(Request(messages=[message]))
