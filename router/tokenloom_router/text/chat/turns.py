"""Rearranges messages for a template that has no place for some of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenloom.protocol.request import Message

SYSTEM_ROLES = ("system", "developer")


def joined(message: Message, *items: Message | str) -> Message:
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


def instructed(messages: Sequence[Message], text: str, takes_system: bool) -> list[Message]:
    """With `text` behind the system text, or else before the first question."""
    messages = list(messages)
    if not takes_system:
        at = next((at for at, message in enumerate(messages) if message.role == "user"), 0)
        messages[at] = joined(messages[at], f"{text}\n\n", messages[at])
    elif messages[0].role in SYSTEM_ROLES:
        messages[0] = joined(messages[0], messages[0], f"\n\n{text}")
    else:
        messages.insert(0, Message("system", text))
    return messages


def with_one_system_message(messages: Sequence[Message]) -> Iterator[Message]:
    """Those at the start become one. A later one stays in its place, so that the prefix before it stays cached.

    It becomes the user's, and joins the user's messages beside it, since roles may have to take turns.
    """
    run: list[Message] = []
    is_first = True
    for message in (*messages, None):
        if message and (message.role in SYSTEM_ROLES or (message.role == "user" and not is_first)):
            run.append(message)
            continue
        if len(run) > is_first and any(each.role in SYSTEM_ROLES for each in run):
            items: list[Message | str] = [item for each in run for item in ("\n\n", each)]
            run = [joined(run[0] if is_first else Message("user"), *items[1:])]
        yield from run
        is_first, run = False, [message] if message and message.role == "user" else []
        if message and not run:
            yield message


def behind_results(messages: Sequence[Message]) -> list[Message]:
    """A system message that follows a tool's result joins it, for a template in which no user may speak there."""
    arranged: list[Message] = []
    for message in messages:
        if arranged and arranged[-1].role == "tool" and message.role in SYSTEM_ROLES:
            arranged[-1] = joined(arranged[-1], arranged[-1], "\n\n", message)
        else:
            arranged.append(message)
    return arranged
