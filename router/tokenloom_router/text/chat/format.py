"""Lays messages out in a built-in chat format, as token ids and the texts between them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message
from tokenloom.protocol.text_rules import ChatFormat
from tokenloom_router.text.tools.spelling import python_call

_FIELD = re.compile(r"\{(text|stripped|round|\||\d+)\}")


def lay_out(
    form: ChatFormat, messages: Sequence[Message], image_token: str, opens_answer: bool = True
) -> list[str | int]:
    """Each text is to be encoded on its own."""
    messages = [replace(each, content=each.as_text(image_token), images=(), parts=()) for each in messages]
    laid: list[str | int | None] = []
    items = (item for part in _parts(form, messages, opens_answer) for item in _fill(*part))
    for is_text, group in itertools.groupby(items, lambda item: isinstance(item, str)):
        run = list(group)
        laid += ["".join(map(str, run))] if is_text else run
    return [item for item in laid if item is not None and item != ""]


def _parts(form: ChatFormat, messages: Sequence[Message], opens_answer: bool) -> Iterator[tuple[str, str, int]]:
    """Each with its message's text and the number of its exchange."""

    def refuse(index: int, reason: str) -> InvalidArgumentError:
        role = messages[index].role
        return InvalidArgumentError(
            f"messages[{index}].role is {role!r}, but the chat format {form.name} {reason}",
            param=f"messages[{index}].role",
        )

    yield form.opening, "", 0
    first = int(messages[0].role in ("system", "developer"))
    system = messages[0].content if first else form.default_system
    if system and not form.system:
        raise refuse(0, "has no system text")
    if system or form.default_system is not None:
        yield form.system, system or "", 0

    asking = {"user": (len(messages) - first == 1 and form.lone_user) or form.user, "tool": form.tool}
    for turn, message in enumerate(messages[first:]):
        if message.role == "tool" and not form.tool:
            raise refuse(first + turn, "has no tool results")
        if message.role == "assistant" and not form.assistant:
            raise refuse(first + turn, "takes one question and no history")
        if (message.role == "assistant") != (turn % 2 == 1):
            raise refuse(first + turn, "needs user and assistant to take turns, the user first")
        if message.content or not message.tool_calls:
            yield asking.get(message.role, form.assistant), message.content, form.first_round + turn // 2
        for number, call in enumerate(message.tool_calls):
            yield (form.before_call if message.content or number else "") + "{text}\n{|}", call.name, 0
            yield "{text}", python_call(call), 0
    if not opens_answer:
        return
    if messages[-1].role not in asking:
        raise refuse(len(messages) - 1, "needs the last message to be the user's")
    yield form.closing, "", 0


def _fill(part: str, text: str, exchange: int) -> Iterator[str | int | None]:
    """None divides two texts."""
    values = {"text": text, "stripped": text.strip(), "round": str(exchange), "|": None}
    for index, piece in enumerate(_FIELD.split(part)):
        yield piece if index % 2 == 0 else int(piece) if piece.isdecimal() else values[piece]
