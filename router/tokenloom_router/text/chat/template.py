"""Renders a checkpoint's Jinja chat template, in a sandbox, with the names that transformers gives it."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol.request import Message, ToolCall
from tokenloom_router.text.chat.options import NO_OPTIONS, TemplateOptions
from tokenloom_router.text.chat.thinking import ThinkingControls
from tokenloom_router.text.chat.turns import SYSTEM_ROLES
from tokenloom_router.text.tools.spelling import arguments_of

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template")


class _GenerationTag(Extension):
    """`{% generation %}` marks what a model is trained on, and means nothing when serving."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Dict:
    """What templates use of `dict`, without the class itself and its unbound methods."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *given: Any, **named: Any) -> dict[Any, Any]:
        return dict(*given, **named)


class _Namespace(Namespace):
    """The sandbox keeps a template from reading private attributes, but not from planting them here."""

    def __init__(self, /, *given: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _turn(message: Message, content: object) -> dict[str, object]:
    """Templates ask whether a key is there, so what is empty is left out."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
        for call in message.tool_calls
    ]
    extras = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    extras |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
    return {"role": message.role, "content": content, **{key: value for key, value in extras.items() if value}}


def _typed(parts: Sequence[str | bytes]) -> list[dict[str, str]]:
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]


@dataclass(frozen=True)
class _Takes:
    """The forms of content that a template shows in full, for one role."""

    string: bool
    one_part: bool
    parts: bool


_USER = Message("user", "?")
_CALL = Message("assistant", tool_calls=[ToolCall("probe0001", "probe", "{}")])
# The messages before and after one of each role, in the shortest conversation that has it.
_AROUND: dict[str, tuple[Sequence[Message], Sequence[Message]]] = {
    "user": ((), ()),
    "system": ((), (_USER,)),
    "developer": ((), (_USER,)),
    "assistant": ((_USER,), (_USER,)),
    "tool": ((_USER, _CALL), ()),
}


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["namespace"] = _Namespace
_ENVIRONMENT.globals["dict"] = _Dict()
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], image_token: str = "") -> None:
        self._image_token = image_token
        self.source = source
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._special_tokens = special_tokens
        self._takes: dict[str, _Takes] = {}

    @cached_property
    def _template(self) -> jinja2.Template:
        """Compiled on first use, so that a broken template fails chat requests and no others."""
        return _ENVIRONMENT.from_string(self.source)

    @cached_property
    def writes_images(self) -> bool:
        """Whether it writes the image token itself, for a part of the type image."""
        return bool(self._image_token) and self._image_token in self._probe("user", _typed([b"", "?"]))

    @property
    def vocabulary(self) -> str:
        """A text with all its markers: its source, and a turn of each role for those that it puts together."""
        return " ".join((self.source, *(self._probe(role, self._content(Message(role, "?"))) for role in _AROUND)))

    @cached_property
    def takes_system(self) -> bool:
        return "probe_system" in self.attempt([Message("system", "probe_system"), _USER])

    @cached_property
    def takes_late_system(self) -> bool:
        """Whether a system message after the first is shown, and in its own place."""
        talk = [Message("system", "probe_first"), _USER, Message("assistant", "probe_answer")]
        prompts = (self.attempt([*talk, Message(role, "probe_late"), _USER]) for role in SYSTEM_ROLES)
        return all(
            0 <= each.find("probe_first") < each.find("probe_answer") < each.find("probe_late") for each in prompts
        )

    @cached_property
    def takes_user_after_result(self) -> bool:
        return bool(self.attempt([_USER, _CALL, Message("tool", "?", tool_call_id="probe0001", name="probe"), _USER]))

    @cached_property
    def takes_documents(self) -> bool:
        return "probe_text" in self.attempt(
            [_USER], options=TemplateOptions(documents=[{"title": "?", "text": "probe_text"}])
        )

    @cached_property
    def _thinking(self) -> ThinkingControls:
        def rendered(variables: Mapping[str, Any]) -> str:
            with contextlib.suppress(InvalidArgumentError):
                return self._render([_turn(_USER, self._content(_USER))], variables)
            return ""

        return ThinkingControls(self.source, rendered)

    def attempt(
        self, messages: Sequence[Message], tools: Sequence[object] = (), options: TemplateOptions = NO_OPTIONS
    ) -> str:
        """Empty if the template refuses them."""
        with contextlib.suppress(InvalidArgumentError):
            return self.render(messages, tools, options)
        return ""

    def render(
        self, messages: Sequence[Message], tools: Sequence[object] = (), options: TemplateOptions = NO_OPTIONS
    ) -> str:
        for name in options.variables:
            if name in _OWN_VARIABLES or name in _ENVIRONMENT.globals or name in self._special_tokens:
                raise InvalidArgumentError(
                    f"chat_template_kwargs has {quote(name)}, which only the server sets", param="chat_template_kwargs"
                )
        if not self._knows_developer:  # OpenAI's newer name for the role, which a template may silently drop
            messages = [replace(each, role="system") if each.role == "developer" else each for each in messages]
        variables = (
            self._thinking.variables(options.variables, options.effort) if options.variables or options.effort else {}
        )
        variables |= {"tools": list(tools) or None, "documents": list(options.documents) or None}
        variables["add_generation_prompt"] = options.opens_answer
        return self._render([_turn(message, self._content(message)) for message in messages], variables)

    def _content(self, message: Message) -> object:
        """In the form in which it came, unless the template would lose some of that."""
        takes, text = self._forms(message.role), message.as_text(self._image_token)
        if message.all_images and self.writes_images and takes.one_part:
            return _typed(message.ordered)
        if message.parts and takes.parts and not message.all_images:
            return _typed(message.parts)
        return _typed([text]) if takes.one_part and not takes.string else text

    def _forms(self, role: str) -> _Takes:
        if role not in _AROUND:
            return self._forms("user")
        if role not in self._takes:
            parts = [{"type": "text", "text": text, "probe_key": ""} for text in ("probe_first", "probe_second")]
            one, two = self._probe(role, parts[:1]), self._probe(role, parts)
            takes = _Takes(
                string="probe_first" in self._probe(role, "probe_first"),
                one_part="probe_first" in one and "probe_key" not in one,  # which shows if it prints the list
                parts="probe_first" in two and "probe_second" in two and "probe_key" not in two,
            )
            self._takes[role] = takes if takes.string or takes.one_part or role == "user" else self._forms("user")
        return self._takes[role]

    def _probe(self, role: str, content: object) -> str:
        """A conversation with this content in a message of this role. Empty if the template refuses it."""
        before, after = ([_turn(each, self._content(each)) for each in side] for side in _AROUND[role])
        message = Message(role, tool_call_id="probe0001", name="probe") if role == "tool" else Message(role)
        with contextlib.suppress(InvalidArgumentError):
            return self._render([*before, _turn(message, content), *after], {})
        return ""

    def _render(self, turns: Sequence[Mapping[str, object]], variables: Mapping[str, Any]) -> str:
        usual = {**self._special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**usual, **variables, "messages": turns})
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidArgumentError(
                f"the model's chat template refused messages: {quote(str(error), 200)}", param="messages"
            ) from None
