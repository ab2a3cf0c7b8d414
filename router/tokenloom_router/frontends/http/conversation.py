"""Gathers messages from an API that sends a turn in several items or blocks."""

from dataclasses import dataclass, field

from tokenloom.errors import InvalidArgumentError
from tokenloom.protocol.request import Message, ToolCall
from tokenloom_router.pipeline.validate import MAX_MESSAGES, MAX_PARTS


@dataclass
class Turn:
    role: str
    tool_call_id: str = ""
    parts: list[str | bytes] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> Message:
        """Texts alone become one string, so a turn is laid out the same however the client has cut it up."""
        texts = [part for part in self.parts if isinstance(part, str)]
        has_images = len(texts) < len(self.parts)
        return Message(
            self.role,
            content="" if has_images else "\n\n".join(filter(None, texts)),
            parts=self.parts if has_images else (),
            tool_calls=self.calls,
            tool_call_id=self.tool_call_id,
            reasoning="\n\n".join(filter(None, self.reasoning)),
        )


class Conversation:
    def __init__(self, field: str) -> None:
        """`field` is the body's name for it."""
        self._field = field
        self._turns: list[Turn] = []

    def check_size(self, items: int) -> None:
        """Before they are read, since that takes the event loop's time."""
        if items > MAX_PARTS:
            raise self._too_many(f"{items} items and parts; at most {MAX_PARTS}")

    def turn(self, role: str) -> Turn:
        """The last turn if it has this role, and else a new one. Many templates refuse two in a row."""
        return self._turns[-1] if self._turns and self._turns[-1].role == role else self._add(Turn(role))

    def result(self, call_id: str) -> Turn:
        return self._add(Turn("tool", call_id))

    def messages(self) -> list[Message]:
        if not self._turns:
            raise InvalidArgumentError(f"{self._field} holds no message", param=self._field)
        return [turn.message() for turn in self._turns]

    def _add(self, turn: Turn) -> Turn:
        if len(self._turns) == MAX_MESSAGES:
            raise self._too_many(f"too many turns; at most {MAX_MESSAGES}")
        self._turns.append(turn)
        return turn

    def _too_many(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._field} has {problem} are allowed", param=self._field)
