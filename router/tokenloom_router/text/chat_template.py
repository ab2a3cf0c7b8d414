"""Renders a checkpoint's Jinja chat template, in a sandbox, with the names that transformers gives it."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from tokenloom.request import Message
from tokenloom_router.text.tools.spelling import arguments_of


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


def _parts(message: Message) -> list[dict[str, str]]:
    return [*[{"type": "image"}] * len(message.images), {"type": "text", "text": message.content}]


def _turn(message: Message, as_parts: bool) -> dict[str, object]:
    """Templates ask whether a key is there, so what is empty is left out."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
        for call in message.tool_calls
    ]
    extras = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    content = _parts(message) if as_parts else message.content
    return {"role": message.role, "content": content, **{key: value for key, value in extras.items() if value}}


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
        self._source = source
        self._special_tokens = special_tokens

    @cached_property
    def _template(self) -> jinja2.Template:
        """Compiled on first use, so that a broken template fails chat requests and no others."""
        return _ENVIRONMENT.from_string(self._source)

    @cached_property
    def takes_parts(self) -> bool:
        """Whether it writes the image token itself. Such a template may drop a content that is a plain string."""
        with contextlib.suppress(InvalidArgumentError):
            probe = {"role": "user", "content": _parts(Message("user", "?", [b""]))}
            return bool(self._image_token) and self._image_token in self._render([probe])
        return False

    def render(self, messages: Sequence[Message], tools: Sequence[object] = ()) -> str:
        if "developer" not in self._source:  # OpenAI's newer name for the role, which a template may silently drop
            messages = [replace(each, role="system") if each.role == "developer" else each for each in messages]
        return self._render([_turn(message, self.takes_parts) for message in messages], list(tools) or None)

    def _render(self, turns: Sequence[Mapping[str, object]], tools: list[object] | None = None) -> str:
        try:
            return self._template.render(
                **self._special_tokens, messages=turns, add_generation_prompt=True, tools=tools, documents=None
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidArgumentError(
                f"the model's chat template refused messages: {quote(str(error), 200)}", param="messages"
            ) from None
