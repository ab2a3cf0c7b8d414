"""Separates a model's reasoning from its answer, as both arrive."""

import re

from tokenloom_router.text.parsers.cursor import Cursor, Reading
from tokenloom_router.text.tools.checks import NAME_CHARACTER
from tokenloom_router.text.tools.forms import HARMONY_CALLS, RECIPIENT
from tokenloom_router.text.tools.markers import Marker, first_marker
from tokenloom_router.text.tools.reasoning import CHANNEL, END, MESSAGE, START, Phase, ReasoningRules

_CALLED = re.compile(f"{re.escape(RECIPIENT)}({NAME_CHARACTER.pattern}+)")


class ReasoningParser:
    """White space around the reasoning, and line breaks before the answer, are dropped."""

    def __init__(self, rules: ReasoningRules, has_tools: bool) -> None:
        self.tokens = 0  # of reasoning, with its markers
        self._form, self._has_tools = rules.form, has_tools
        self._cursor = Cursor()
        self._uncounted = 0  # tokens that are not yet known to be reasoning or answer
        self._reasoning: list[str] = []
        self._answer: list[str | Marker] = []
        self._has_reasoned = self._is_over = False
        self._reading = self._read_messages(rules.phase) if rules.form.is_harmony else self._read(rules.phase)

    def push(self, pieces: list[str | Marker]) -> list[str | Marker]:
        """Takes what one token adds, and returns what is now known to belong to the answer."""
        if self._is_over:
            return pieces
        self._uncounted += 1
        for piece in pieces:
            self._cursor.add(piece)
        return self._advance()

    def finish(self, rest: str) -> list[str | Marker]:
        if self._is_over:
            return [rest]
        self._cursor.add(rest)
        self._cursor.ended = True
        return self._advance()

    def take(self) -> str:
        """The reasoning that is new."""
        text, self._reasoning = "".join(self._reasoning), []
        return text

    def _advance(self) -> list[str | Marker]:
        next(self._reading, None)
        answer, self._answer = self._answer, []
        return answer

    def _read(self, phase: Phase) -> Reading[None]:
        cursor, form = self._cursor, self._form
        if phase is Phase.BEFORE:
            yield from cursor.skip_space()
            if (yield from cursor.take(form.opening, first_marker(form.opening, form.markers))):
                phase = Phase.INSIDE
            elif cursor.ran_out and cursor.marked:  # the answer ends inside the opening
                return
            else:
                cursor.at = 0
        if phase is Phase.INSIDE:
            yield from self._reason(form.closing)
            while (yield from cursor.take("\n")):
                pass
        while cursor.at < len(cursor.units):
            self._pass_on()
        self._is_over = True

    def _read_messages(self, phase: Phase) -> Reading[None]:
        """Harmony's. A call is handed on as its name and its arguments."""
        cursor = self._cursor
        header = "" if phase is Phase.AFTER else (yield from self._header())
        while header is not None:
            called = _CALLED.search(header)
            if called and self._has_tools:
                self._answer += [*HARMONY_CALLS.markers, f"{called[1]} "]
            if f"{CHANNEL}analysis" in header and not called:
                yield from self._reason(END)
            else:
                while not (yield from cursor.take(END, first_marker(END, self._form.markers))):
                    if not (yield from cursor.peek()):
                        return
                    self._pass_on()
                self._uncounted = 0
            header = yield from self._header()

    def _header(self) -> Reading[str | None]:
        cursor, start = self._cursor, self._cursor.at
        while not (yield from cursor.take(MESSAGE)):
            if not (yield from cursor.peek()):
                return None
            cursor.at += 1
            header = "".join(cursor.units[start : cursor.at]).lstrip()
            if not any(sign.startswith(header[: len(sign)]) for sign in (START, CHANNEL, "to=")):
                cursor.at = start  # the model has left the header out
                return ""
        return "".join(cursor.units[start : cursor.at])

    def _reason(self, closing: str) -> Reading[None]:
        cursor, token = self._cursor, first_marker(closing, self._form.markers)
        space, started = ["\n\n"] * self._has_reasoned, False
        self._count()
        while unit := (yield from cursor.peek()):
            closed = unit[0] == closing[0] and (yield from cursor.take(closing, token))
            self._count()
            if closed:
                return
            cursor.at += 1
            if unit.isspace():
                space += [unit] * started
            elif len(unit) == 1:
                self._reasoning += [*space, unit]
                space, started, self._has_reasoned = [], True, True

    def _count(self) -> None:
        self.tokens, self._uncounted = self.tokens + self._uncounted, 0

    def _pass_on(self) -> None:
        cursor = self._cursor
        marker = cursor.marked.get(cursor.at)
        self._answer.append(marker or cursor.units[cursor.at])
        cursor.at += len(marker.text) if marker and not marker.hidden else 1
