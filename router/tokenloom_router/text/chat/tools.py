"""Puts tools, calls and results into a conversation, in the way that the model's template or format has for them.

What a template has no way for is written into the messages' text, so that nothing is ever dropped.
"""

import hashlib
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message, Tool, ToolCall
from tokenloom.protocol.text_rules import ChatFormat
from tokenloom_router.text.chat.answer_forms import PROBE_CALL, hinted_call_form, shown_call_form
from tokenloom_router.text.chat.template import ChatTemplate
from tokenloom_router.text.chat.turns import instructed, joined
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer
from tokenloom_router.text.tools.checks import parameters_of
from tokenloom_router.text.tools.forms import CLOSE_TAG, OPEN_TAG, CallForm, Syntax
from tokenloom_router.text.tools.markers import Marker
from tokenloom_router.text.tools.spelling import arguments_of, spell_calls

Json = dict[str, Any]

_OFFERED, _RESULT = "probe_offered", "probe_result"
_PROBE = (
    Message("user", "?"),
    Message("assistant", "", tool_calls=[PROBE_CALL]),
    Message("tool", _RESULT, tool_call_id=PROBE_CALL.id, name="probe"),
)
_CUT = "probe_cut"
_CUT_CALL = Message("assistant", "", tool_calls=[replace(PROBE_CALL, arguments=f'{{"key": "{_CUT}')])
_INSTRUCTION = """You can call these functions, each given with a JSON Schema of its arguments:
<tools>
%s
</tools>

To call one, answer in this form, and its result will follow:
%s"""
_TAGGED_EXAMPLE = f"""{OPEN_TAG}
{{"name": <the function's name>, "arguments": <a JSON object that fits its schema>}}
{CLOSE_TAG}"""
_EXAMPLE = ToolCall("", "function_name", '{"argument_name": "value"}')


class ToolPrompt:
    """Building and using it may block."""

    def __init__(self, layout: ChatTemplate | ChatFormat, tokenizer: Tokenizer, response_template: str = "") -> None:
        self._introduction = ""
        self._lists_tools = self._writes_calls = self._writes_results = False  # what the template does itself
        if isinstance(layout, ChatTemplate):
            self._takes_system = layout.takes_system
            self.form = self._probe(layout, tokenizer, response_template) or CallForm.of(Syntax.TAGGED, tokenizer)
            return
        self._introduction, self._takes_system = layout.tool_list, bool(layout.system)
        if layout.tool_list:
            self.form = CallForm(Syntax.PYTHON, "<call>", [Marker("<call>", int(layout.before_call.strip("{}")))])
        else:
            self.form = CallForm.of(Syntax.TAGGED, tokenizer)

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[Json]]:
        """The messages to lay out, and the tools to give the template."""
        described, form = [_describe(tool) for tool in tools], self.form
        if self._writes_calls:
            messages = messages if self._takes_unanswered else [*_unanswered_as_text(messages, form)]
            messages = messages if self._takes_text_arguments else [*map(_with_object_arguments, messages)]
            if form.syntax is Syntax.HARMONY:
                messages = [*_one_by_one([*map(_without_text_beside_calls, messages)])]
            return list(_labelled(messages, form)), described
        if self._introduction:
            arranged = list(_one_by_one(messages))
        elif self._writes_results:
            arranged = [_calls_as_text(message, form) for message in _labelled(messages, form)]
        else:
            arranged = list(_as_text(messages, form))
        if self._lists_tools or not tools:
            return arranged, described
        if self._introduction:
            listing = json.dumps([each["function"] for each in described], indent=4, ensure_ascii=False)
            return instructed(arranged, self._introduction + listing, self._takes_system), []
        lines = "\n".join(json.dumps(each, ensure_ascii=False) for each in described)
        example = _TAGGED_EXAMPLE if form.syntax is Syntax.TAGGED else spell_calls([_EXAMPLE], form)
        return instructed(arranged, _INSTRUCTION % (lines, example), self._takes_system), []

    def _probe(self, template: ChatTemplate, tokenizer: Tokenizer, response_template: str) -> CallForm | None:
        """Notes what the template does, by rendering a made-up call. None if the model has no form of its own."""
        tools = [_describe(Tool(_OFFERED, "A probe.", ""))]
        listing, history = template.attempt(_PROBE[:1], tools), template.attempt(_PROBE, tools)
        lists_tools = _OFFERED in listing
        if lists_tools and _RESULT in history and (form := shown_call_form(history, tokenizer)):
            self._writes_calls = True
            self._takes_unanswered = PROBE_CALL.name in template.attempt([*_PROBE[:2], _PROBE[0]], tools)
            self._takes_text_arguments = _CUT in template.attempt([_PROBE[0], _CUT_CALL, _PROBE[2]], tools)
            return form
        if form := hinted_call_form(template.source, response_template, tokenizer, lists_tools):
            self._lists_tools = lists_tools
            self._writes_results = _RESULT in template.attempt([_PROBE[0], Message("assistant", "!"), _PROBE[2]], tools)
            return form
        # Some ask for tagged calls, and leave it to the client to write earlier ones into the text.
        self._lists_tools = lists_tools and OPEN_TAG in listing and PROBE_CALL.name not in history
        return None


def _describe(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool)}
    return {"type": "function", "function": function}


def _labelled(messages: Sequence[Message], form: CallForm) -> Iterator[Message]:
    """Templates want each result's function by name, and some want ids of their own kind."""
    numbers = itertools.count()

    def fitted(call: ToolCall) -> str:
        if form.layout and form.layout.numbered:
            return f"functions.{call.name}:{next(numbers)}"
        fits = form.syntax not in (Syntax.LISTED, Syntax.NAMED) or re.fullmatch("[A-Za-z0-9]{9}", call.id)
        return call.id if fits else hashlib.sha256(call.id.encode()).hexdigest()[:9]

    calls: dict[str, ToolCall] = {}  # by the ids that they came with
    for message in messages:
        if message.role == "tool":
            unknown = ToolCall(message.tool_call_id, "", "")
            call = calls.get(message.tool_call_id) or replace(unknown, id=fitted(unknown))
            yield replace(message, tool_call_id=call.id, name=message.name or call.name)
        else:
            relabelled = [replace(call, id=fitted(call)) for call in message.tool_calls]
            calls |= zip((call.id for call in message.tool_calls), relabelled, strict=True)
            yield replace(message, tool_calls=relabelled)


def _without_text_beside_calls(message: Message) -> Message:
    """Harmony's template has room for the reasoning or the text before a call, and refuses both."""
    if not (message.tool_calls and message.reasoning and (text := message.as_text())):
        return message
    return replace(message, content="", parts=(), reasoning=f"{message.reasoning}\n\n{text}")


def _unanswered_as_text(messages: Sequence[Message], form: CallForm) -> Iterator[Message]:
    """A client goes on without a result after a call that was cut off, which some templates refuse."""
    for message, following in itertools.zip_longest(messages, messages[1:]):
        yield _calls_as_text(message, form) if following and following.role == "user" else message


def _with_object_arguments(message: Message) -> Message:
    """For a template that goes through arguments by name. Those of a call that was cut off are no object."""
    calls = [
        replace(call, arguments=json.dumps({"arguments": call.arguments}))
        if isinstance(arguments_of(call), str)
        else call
        for call in message.tool_calls
    ]
    return replace(message, tool_calls=calls)


def _as_text(messages: Sequence[Message], form: CallForm) -> Iterator[Message]:
    """Results are the user's. They join the question that follows them, since roles may have to take turns."""
    results: list[Message] = []
    for message in (*messages, None):
        if message and message.role == "tool":
            results.append(joined(message, "<tool_response>\n", message, "\n</tool_response>"))
            continue
        if results:
            if message and message.role == "user":
                results, message = [*results, message], None
            yield joined(Message("user"), *[item for each in results for item in ("\n", each)][1:])
            results = []
        if message:
            yield _calls_as_text(message, form)


def _calls_as_text(message: Message, form: CallForm) -> Message:
    if not message.tool_calls:
        return message
    calls = spell_calls(message.tool_calls, form)
    return joined(replace(message, tool_calls=()), message, "\n" if any(message.ordered) else "", calls)


def _one_by_one(messages: Sequence[Message]) -> Iterator[Message]:
    """For a format in which each call is a turn, and is followed by its own result."""
    due: dict[str, deque[ToolCall]] = {}  # by id, the calls of the last answer that have yet to be laid out
    said: Message | None = None  # and what came before the first of them
    for message in messages:
        if due and message.role == "tool":
            key = message.tool_call_id if message.tool_call_id in due else next(iter(due))
            yield replace(said or Message("assistant", ""), tool_calls=[due[key].popleft()])
            if not due[key]:
                del due[key]
            said = None
        elif due:  # calls that were cut off have no results
            yield replace(said or Message("assistant", ""), tool_calls=[call for each in due.values() for call in each])
            due = {}
        if message.tool_calls:
            said = message
            for call in message.tool_calls:
                due.setdefault(call.id, deque()).append(call)
        else:
            yield message
    for calls in due.values():
        raise InvalidArgumentError(
            f"messages has a call of {calls[0].name} that is not followed by its result", param="messages"
        )
