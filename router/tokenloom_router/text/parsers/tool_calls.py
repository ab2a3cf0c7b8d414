"""Finds calls in an answer as it arrives. What turns out not to be a call is given back as text."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenloom.protocol.request import ToolCall
from tokenloom_router.text.parsers.arguments import read_gemma, read_keywords, read_pairs
from tokenloom_router.text.parsers.cursor import Cursor, Reading
from tokenloom_router.text.tools.checks import MAX_NAME_CHARACTERS, NAME_CHARACTER
from tokenloom_router.text.tools.forms import ARGUMENTS, CALL_ID, CLOSE_TAG, PYTHON_CLOSE, PYTHON_OPEN, CallForm, Syntax
from tokenloom_router.text.tools.layouts import Layout, Notation
from tokenloom_router.text.tools.markers import Marker
from tokenloom_router.text.tools.raw import text_in
from tokenloom_router.text.tools.spelling import python_arguments

_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


@dataclass(frozen=True)
class CallRules:
    form: CallForm
    names: Collection[str]  # with no marker before it, only one of these makes a call
    single: bool = False  # the first call ends the answer
    after_text: bool = True  # whether a call may follow text
    salt: str = ""  # for the calls' ids
    forced: bool = False  # the answer is calls and nothing else
    parameters: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # by tool, to type unquoted values
    raw: Collection[str] = ()  # the tools that take one text


class CallParser(Cursor):
    def __init__(self, rules: CallRules, choice: int) -> None:
        super().__init__()
        self._rules = rules
        self._choice = choice
        self._kept = 0  # the first unit that is neither given out nor dropped
        self._behind_opening = False
        self._raw: list[str] | None = None  # the arguments so far, in a call of a raw tool
        self._in_call = False  # whether what is being read is known to be a call
        self._opened = self._closed = 0  # calls
        self._text: list[str] = []
        self._pieces: list[tuple[ToolCall, list[str]]] = []
        self._reading = self._read()

    @property
    def called(self) -> bool:
        """Whether there are calls, and all are whole."""
        return self._closed == self._opened > 0

    @property
    def is_inside_call(self) -> bool:
        return self._behind_opening or self._opened > self._closed

    @property
    def satisfied(self) -> bool:
        return self._rules.single and self._closed > 0

    def push(self, piece: str | Marker) -> None:
        self.add(piece)
        next(self._reading, None)

    def finish(self, cut: bool = False) -> None:
        """`cut` says that a limit ended the answer. What there is of a call or a marker is then no text."""
        self.ended, self.cut = True, cut
        next(self._reading, None)
        self._give_raw()

    def take_news(self) -> tuple[str, list[ToolCall]]:
        """The text, and a piece of each call, that are new."""
        text, pieces = "".join(self._text), self._pieces
        self._text, self._pieces = [], []
        return text, [replace(call, arguments="".join(arguments)) for call, arguments in pieces]

    def _read(self) -> Reading[None]:
        form, looking, trigger = self._rules.form, True, self._rules.form.trigger
        if not form.needs_opening:
            yield from self._calls()
            if self._is_cut_call():
                return
            looking = self._rules.after_text or self._closed > 0 or not self._held().strip()
        while not self.satisfied and (unit := (yield from self.peek())):
            if looking and unit[0] == form.opening[0]:
                opened = yield from self.take(form.opening, trigger)
                if form.other_opening and not opened:
                    opened = yield from self.take(form.other_opening)
                # A few characters, such as "<t", may as well be the start of something else.
                seen = range(self.at, len(self.units))
                self._in_call = opened or len(seen) > len(form.opening) // 2 or any(at in self.marked for at in seen)
                if opened:
                    self._behind_opening = True
                    yield from self._calls()
                    self._behind_opening = False
                if self._is_cut_call():
                    return
                if opened:
                    continue
            self.at += 1
            if not unit.isspace():  # white space waits, since that around a call is dropped
                self._give_text()
                looking = self._rules.after_text
        if not self.satisfied and (not self._opened or self._held().strip()):
            self._give_text()

    def _is_cut_call(self) -> bool:
        return self.cut and self.ran_out and (self._in_call or self._rules.forced or self._opened > 0)

    def _calls(self) -> Reading[None]:
        """Reads all that may follow an opening."""
        syntax = self._rules.form.syntax
        if self._rules.form.layout:
            yield from self._laid_out(self._rules.form.layout)
        elif syntax is Syntax.PYTHON:
            yield from self._python()
        elif syntax is Syntax.TAGGED:
            if (yield from self._object()):
                yield from self._drop(CLOSE_TAG)
        elif syntax is Syntax.BARE:
            while (yield from self._object()):
                yield from self._drop(";")
        elif (yield from self.next("[")):
            called = False
            while (yield from self._object()):
                called = True
                yield from self._drop(",")
            if called:
                yield from self._drop("]")
        else:
            yield from self._named()

    def _laid_out(self, layout: Layout) -> Reading[None]:
        while not self.satisfied and (not layout.before_name or (yield from self.next(layout.before_name))):
            name = yield from self._word()
            name = re.sub(r":\d+$", "", name) if layout.numbered else name
            if self.ran_out or not self._is_name(name) or not (yield from self.next(layout.after_name)):
                return
            self._open(name)
            give = self._give_arguments
            if layout.pairs:
                whole = yield from read_pairs(self, give, layout.pairs, self._rules.parameters.get(name, {}))
            elif layout.notation is Notation.JSON:
                whole = (yield from self._value(give=True)) is not None
            else:
                whole = yield from (read_gemma if layout.notation is Notation.GEMMA else read_keywords)(self, give)
            self._kept = self.at
            if not whole:
                return
            self._close()
            yield from self._drop(layout.end)
            if not layout.closing or (yield from self._drop(layout.closing)):
                return
            yield from self._drop(layout.between)
            yield from self.skip_space()

    def _object(self) -> Reading[bool]:
        """Arguments that follow the name go out as they come."""
        if self.satisfied or not (yield from self.next("{")):
            return False
        name, arguments, sent, more = None, "{}", False, True
        # Beside a schema, other JSON is the answer. The grammar keeps the key `parameters` for calls.
        exact = self._rules.form.syntax is Syntax.BARE and not self._rules.after_text
        while more:
            yield from self.skip_space()
            key = _string((yield from self._value())) if (yield from self.peek()) == '"' else None
            known = key in (("name", "parameters") if exact else _KEYS)
            if key is None or not (sent or known) or not (yield from self.next(":")):
                break
            yield from self.skip_space()
            if name and not sent and key in _ARGUMENT_KEYS and (yield from self.peek()) == "{":
                sent = True
                if not (yield from self._stream(name)):
                    return False
            elif (value := (yield from self._value())) is None:
                break
            elif key == "name" and not sent:
                if not self._is_name(name := _string(value)):
                    return False
                self._in_call |= not exact
            elif key in _ARGUMENT_KEYS:
                arguments = "{}" if value == "null" else _string(value) or value  # some models quote them
            more = yield from self.next(",")
            if sent:
                self._kept = self.at
        else:
            if (yield from self.next("}")) and name and (sent or not exact):
                if not sent:
                    self._whole(name, arguments)
                self._kept, sent = self.at, True
        if sent:
            self.at = self._kept  # what follows a call that is not closed is text
        return sent

    def _named(self) -> Reading[None]:
        name = yield from self._word()
        if (yield from self.next(CALL_ID)):
            yield from self._word()
        yield from self.next(ARGUMENTS)
        yield from self.skip_space()
        if self._is_name(name) and (yield from self.peek()) == "{":
            yield from self._stream(name)

    def _python(self) -> Reading[None]:
        while (yield from self.take(" ")):  # a line break here would start a plain answer
            pass
        name = yield from self._word()
        if not self._is_name(name):
            return
        self._in_call |= (yield from self.peek()) == "\n"
        if not (yield from self.next(PYTHON_OPEN)):
            return
        start = end = self.at
        while not (yield from self.take(PYTHON_CLOSE)) and (yield from self.peek()):
            end = self.at = self.at + 1
        inside = "".join(self.units[start:end])
        if end == self.at:  # the answer ended without the fence
            inside, bracket, rest = inside.rpartition(")")
            if not bracket or rest.strip("`\n "):
                return
        if (arguments := python_arguments(inside)) is not None:
            self._whole(name, arguments)

    def _is_name(self, name: str | None) -> bool:
        """Behind a marker even a made-up name is a call, so that the client can tell the model."""
        if not self._rules.form.needs_opening:
            return name in self._rules.names
        return bool(name and len(name) <= MAX_NAME_CHARACTERS and all(map(NAME_CHARACTER.match, name)))

    def _open(self, name: str) -> None:
        self._give_raw()
        # Nine letters and digits suit every template. The same seed gives the same ids.
        digest = hashlib.sha256(f"{self._rules.salt} {self._choice} {self._opened}".encode()).hexdigest()
        self._pieces.append((ToolCall(digest[:9], name, "", self._opened, name in self._rules.raw), []))
        self._raw = [] if name in self._rules.raw else None
        self._opened += 1
        self._kept = self.at

    def _close(self) -> None:
        self._give_raw()
        self._closed += 1

    def _whole(self, name: str, arguments: str) -> None:
        self._open(name)
        self._give_arguments(arguments)
        self._close()

    def _stream(self, name: str) -> Reading[bool]:
        self._open(name)
        whole = (yield from self._value(give=True)) is not None
        self._kept = self.at
        if whole:
            self._close()
        else:
            yield from self._drop(CLOSE_TAG)
        return whole

    def _value(self, give: bool = False) -> Reading[str | None]:
        """The text of one JSON value, which is not checked. None if it is cut off."""
        yield from self.skip_space()
        start, depth, quoted, escaped = self.at, 0, False, False
        while len(unit := (yield from self.peek())) == 1 and (quoted or unit != "<"):
            if not quoted and not depth and unit in ",:}]":
                return "".join(self.units[start : self.at]).strip() or None
            self.at += 1
            if give:
                self._give_arguments(unit)
            if quoted:
                quoted, escaped = escaped or unit != '"', not escaped and unit == "\\"
            else:
                quoted, depth = unit == '"', depth + (unit in "{[") - (unit in "}]")
            if not quoted and not depth and unit in '"}]':
                return "".join(self.units[start : self.at])
        return None

    def _word(self) -> Reading[str]:
        start = self.at
        while self.at - start <= MAX_NAME_CHARACTERS and NAME_CHARACTER.fullmatch((yield from self.peek())):
            self.at += 1
        return "".join(self.units[start : self.at])

    def _drop(self, literal: str) -> Reading[bool]:
        """Passes `literal`, or as much of it as comes before the end of the answer."""
        if not (yield from self.next(literal)):
            rest = "".join(self.units[self.at :]).split() if self.ran_out else None
            if rest is None or not "".join(literal.split()).startswith("".join(rest)):
                return False
            self.at = len(self.units)
        self._kept = self.at
        return True

    def _held(self) -> str:
        return self.text(self._kept)

    def _give_text(self) -> None:
        self._text.append(self._held())
        self._kept = self.at

    def _give_raw(self) -> None:
        if self._raw is not None:
            arguments, self._raw = "".join(self._raw), None
            self._give_arguments(text_in(arguments))

    def _give_arguments(self, text: str) -> None:
        if self._raw is not None:
            self._raw.append(text)
            return
        if not self._pieces:
            self._pieces.append((ToolCall("", "", "", self._opened - 1), []))
        self._pieces[-1][1].append(text)


def _string(value: str | None) -> str | None:
    try:
        return str(json.loads(value)).encode().decode() if value and value[0] == '"' else None
    except ValueError:
        return None
