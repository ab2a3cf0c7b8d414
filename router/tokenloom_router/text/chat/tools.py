"""Puts tools, calls and results into a conversation, in the way that the model's template or format has for them.

A template is asked what it can do by rendering a made-up call. Where there is no way that the router can read back,
all three are written into the messages' text, so that none is ever dropped.
"""

import contextlib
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
from tokenloom_router.text.chat.template import ChatTemplate
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer
from tokenloom_router.text.tools.checks import parameters_of
from tokenloom_router.text.tools.forms import CLOSE_TAG, OPEN_TAG, CallForm, Syntax
from tokenloom_router.text.tools.spelling import arguments_of, tagged_call

Json = dict[str, Any]

_OFFERED, _CALLED, _RESULT, _SYSTEM = "probe_offered", "probe_called", "probe_result", "probe_system"
_PROBE = (
    Message("user", "?"),
    Message("assistant", "", tool_calls=[ToolCall("probe0001", _CALLED, '{"key": 1}')]),
    Message("tool", _RESULT, tool_call_id="probe0001", name="probe"),
)
_CUT = "probe_cut"
_CUT_CALL = Message("assistant", "", tool_calls=[ToolCall("probe0001", _CALLED, f'{{"key": "{_CUT}')])
_SIGNS = {
    Syntax.TAGGED: rf'<tool_call>\s*\{{\s*"name":\s*"{_CALLED}"',
    Syntax.LISTED: rf'\[TOOL_CALLS\]\s*\[\s*\{{\s*"name":\s*"{_CALLED}"',
    Syntax.NAMED: rf"\[TOOL_CALLS\]{_CALLED}\[",
    Syntax.BARE: rf'(\n|<\|python_tag\|>)\{{"name":\s*"{_CALLED}",\s*"parameters":',
}
_INSTRUCTION = f"""You can call these functions, each given with a JSON Schema of its arguments:
<tools>
%s
</tools>

To call one, answer in this form, and its result will follow:
{OPEN_TAG}
{{"name": <the function's name>, "arguments": <a JSON object that fits its schema>}}
{CLOSE_TAG}"""


class ToolPrompt:
    """Building and using it may block."""

    def __init__(self, layout: ChatTemplate | ChatFormat, tokenizer: Tokenizer) -> None:
        self._introduction = ""
        self._lists_tools = self._writes_calls = False  # what the template does itself
        if isinstance(layout, ChatTemplate):
            self.form = CallForm.of(self._probe(layout), tokenizer)
            return
        self._introduction, self._takes_system = layout.tool_list, bool(layout.system)
        if layout.tool_list:
            self.form = CallForm(Syntax.PYTHON, "<call>", {"<call>": int(layout.before_call.strip("{}"))})
        else:
            self.form = CallForm.of(Syntax.TAGGED, tokenizer)

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[Json]]:
        """The messages to lay out, and the tools to give the template."""
        described = [_describe(tool) for tool in tools]
        if self._writes_calls:
            messages = messages if self._takes_unanswered else [*_unanswered_as_text(messages)]
            messages = messages if self._takes_text_arguments else [*map(_with_object_arguments, messages)]
            return list(_labelled(messages, short_ids=self.form.syntax in (Syntax.LISTED, Syntax.NAMED))), described
        arranged = list(_one_by_one(messages) if self._introduction else _as_text(messages))
        if self._lists_tools or not tools:
            return arranged, described
        if self._introduction:
            listing = json.dumps([each["function"] for each in described], indent=4, ensure_ascii=False)
            return self._instructed(arranged, self._introduction + listing), []
        lines = "\n".join(json.dumps(each, ensure_ascii=False) for each in described)
        return self._instructed(arranged, _INSTRUCTION % lines), []

    def _instructed(self, messages: list[Message], text: str) -> list[Message]:
        if not self._takes_system:
            at = next((at for at, message in enumerate(messages) if message.role == "user"), 0)
            messages[at] = _joined(messages[at], f"{text}\n\n", messages[at])
        elif messages[0].role in ("system", "developer"):
            messages[0] = _joined(messages[0], messages[0], f"\n\n{text}")
        else:
            messages.insert(0, Message("system", text))
        return messages

    def _probe(self, template: ChatTemplate) -> Syntax:
        def rendered(messages: Sequence[Message], *tools: Json) -> str:
            with contextlib.suppress(InvalidArgumentError):
                return template.render(messages, tools)
            return ""

        tool = _describe(Tool(_OFFERED, "A probe.", ""))
        listing, history = rendered(_PROBE[:1], tool), rendered(_PROBE, tool)
        self._takes_system = _SYSTEM in rendered([Message("system", _SYSTEM), _PROBE[0]])
        if _OFFERED not in listing:
            return Syntax.TAGGED
        syntax = next((syntax for syntax, sign in _SIGNS.items() if re.search(sign, history)), None)
        self._writes_calls = syntax is not None and _RESULT in history
        self._takes_unanswered = _CALLED in rendered([*_PROBE[:2], _PROBE[0]], tool)
        self._takes_text_arguments = _CUT in rendered([_PROBE[0], _CUT_CALL, _PROBE[2]], tool)
        # Some ask for tagged calls, and leave it to the client to write earlier ones into the text.
        self._lists_tools = self._writes_calls or (OPEN_TAG in listing and _CALLED not in history)
        return syntax if syntax and self._writes_calls else Syntax.TAGGED


def _describe(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool)}
    return {"type": "function", "function": function}


def _labelled(messages: Sequence[Message], short_ids: bool) -> Iterator[Message]:
    """Templates want each result's function by name, and some want ids of exactly nine letters and digits."""

    def fitted(given: str) -> str:
        fits = not short_ids or re.fullmatch("[A-Za-z0-9]{9}", given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:9]

    names: dict[str, str] = {}
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls}
        if message.role == "tool":
            name = message.name or names.get(message.tool_call_id, "")
            yield replace(message, tool_call_id=fitted(message.tool_call_id), name=name)
        else:
            yield replace(message, tool_calls=[replace(call, id=fitted(call.id)) for call in message.tool_calls])


def _unanswered_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """A client goes on without a result after a call that was cut off, which some templates refuse."""
    for message, following in itertools.zip_longest(messages, messages[1:]):
        yield _calls_as_text(message) if message.tool_calls and following and following.role == "user" else message


def _with_object_arguments(message: Message) -> Message:
    """For a template that goes through arguments by name. Those of a call that was cut off are no object."""
    calls = [
        replace(call, arguments=json.dumps({"arguments": call.arguments}))
        if isinstance(arguments_of(call), str)
        else call
        for call in message.tool_calls
    ]
    return replace(message, tool_calls=calls)


def _as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Results are the user's. They join the question that follows them, since roles may have to take turns."""
    results: list[Message] = []
    for message in (*messages, None):
        if message and message.role == "tool":
            results.append(_joined(message, "<tool_response>\n", message, "\n</tool_response>"))
            continue
        if results:
            if message and message.role == "user":
                results, message = [*results, message], None
            yield _joined(Message("user"), *[item for each in results for item in ("\n", each)][1:])
            results = []
        if message:
            yield _calls_as_text(message) if message.tool_calls else message


def _calls_as_text(message: Message) -> Message:
    calls = "\n".join(map(tagged_call, message.tool_calls))
    return _joined(replace(message, tool_calls=()), message, "\n" if any(message.ordered) else "", calls)


def _joined(message: Message, *items: Message | str) -> Message:
    """`message` with another content: that of all the items, each going on where the one before ends."""
    parts: list[str | bytes] = []
    for item in items:
        first, *rest = [item] if isinstance(item, str) else item.ordered
        if parts and isinstance(parts[-1], str) and isinstance(first, str):
            parts[-1] += first
        else:
            parts.append(first)
        parts += rest
    if len(parts) == 1 and isinstance(parts[0], str):
        return replace(message, content=parts[0], images=(), parts=())
    return replace(message, content="", images=(), parts=parts)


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
