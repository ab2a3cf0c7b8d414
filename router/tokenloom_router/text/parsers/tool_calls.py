"""Finds calls in an answer as it arrives.

The reading is a generator that goes a character at a time and pauses when it runs out, so the result cannot depend on
how the text was split. What turns out not to be a call is given back as text.
"""

import hashlib
import json
from collections.abc import Collection, Generator
from dataclasses import dataclass, replace
from typing import TypeVar

from tokenloom.protocol.request import ToolCall
from tokenloom_router.text.tools.checks import MAX_NAME_CHARACTERS, NAME_CHARACTER
from tokenloom_router.text.tools.forms import ARGUMENTS, CALL_ID, CLOSE_TAG, PYTHON_CLOSE, PYTHON_OPEN, CallForm, Syntax
from tokenloom_router.text.tools.spelling import python_arguments

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = (" ", "\t", "\r", "\n")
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


class CallParser:
    def __init__(self, rules: CallRules, choice: int) -> None:
        self.markers = {token: marker for marker, token in rules.form.special.items()}
        self._rules = rules
        self._choice = choice
        self._units: list[str] = []  # each a character, or a whole marker that came as a special token
        self._at = 0  # the next unit to read
        self._kept = 0  # the first that is neither given out nor dropped
        self._ended = self._cut = False
        self._ran_out = False  # whether the reading has met the end of the answer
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
    def in_arguments(self) -> bool:
        return self._opened > self._closed

    @property
    def satisfied(self) -> bool:
        return self._rules.single and self._closed > 0

    def push(self, text: str) -> None:
        self._units += text
        next(self._reading, None)

    def push_marker(self, token: int) -> None:
        self._units.append(self.markers[token])
        next(self._reading, None)

    def finish(self, cut: bool = False) -> None:
        """`cut` says that a limit ended the answer. What there is of a call or a marker is then no text."""
        self._ended, self._cut = True, cut
        next(self._reading, None)

    def take(self) -> tuple[str, list[ToolCall]]:
        """The text, and a piece of each call, that are new."""
        text, pieces = "".join(self._text), self._pieces
        self._text, self._pieces = [], []
        return text, [replace(call, arguments="".join(arguments)) for call, arguments in pieces]

    def _read(self) -> Reading[None]:
        form, looking = self._rules.form, True
        if not form.needs_opening:
            yield from self._calls()
            if self._is_cut_call():
                return
            looking = self._rules.after_text or self._closed > 0 or not self._held().strip()
        while not self.satisfied and (unit := (yield from self._peek())):
            if looking and unit[0] == form.opening[0]:
                opened = yield from self._take(form.opening)
                # A few characters, such as "<t", may as well be the start of something else.
                self._in_call = opened or len(self._units) - self._at > len(form.opening) // 2
                if opened:
                    yield from self._calls()
                if self._is_cut_call():
                    return
                if opened:
                    continue
            self._at += 1
            if not unit.isspace():  # white space waits, since that around a call is dropped
                self._give_text()
                looking = self._rules.after_text
        if not self.satisfied and (not self._opened or self._held().strip()):
            self._give_text()

    def _is_cut_call(self) -> bool:
        return self._cut and self._ran_out and (self._in_call or self._rules.forced or self._opened > 0)

    def _calls(self) -> Reading[None]:
        """Reads all that may follow an opening."""
        syntax = self._rules.form.syntax
        if syntax is Syntax.PYTHON:
            yield from self._python()
        elif syntax is Syntax.TAGGED:
            if (yield from self._object()):
                yield from self._drop(CLOSE_TAG)
        elif syntax is Syntax.BARE:
            while (yield from self._object()):
                yield from self._drop(";")
        elif (yield from self._next("[")):
            called = False
            while (yield from self._object()):
                called = True
                yield from self._drop(",")
            if called:
                yield from self._drop("]")
        else:
            yield from self._named()

    def _object(self) -> Reading[bool]:
        """Arguments that follow the name go out as they come."""
        if self.satisfied or not (yield from self._next("{")):
            return False
        name, arguments, sent, more = None, "{}", False, True
        # Beside a schema, other JSON is the answer. The grammar keeps the key `parameters` for calls.
        exact = self._rules.form.syntax is Syntax.BARE and not self._rules.after_text
        while more:
            yield from self._skip_space()
            key = _string((yield from self._value())) if (yield from self._peek()) == '"' else None
            known = key in (("name", "parameters") if exact else _KEYS)
            if key is None or not (sent or known) or not (yield from self._next(":")):
                break
            yield from self._skip_space()
            if name and not sent and key in _ARGUMENT_KEYS and (yield from self._peek()) == "{":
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
            more = yield from self._next(",")
            if sent:
                self._kept = self._at
        else:
            if (yield from self._next("}")) and name and (sent or not exact):
                if not sent:
                    self._whole(name, arguments)
                self._kept, sent = self._at, True
        if sent:
            self._at = self._kept  # what follows a call that is not closed is text
        return sent

    def _named(self) -> Reading[None]:
        name = yield from self._word()
        if (yield from self._next(CALL_ID)):
            yield from self._word()
        yield from self._next(ARGUMENTS)
        yield from self._skip_space()
        if self._is_name(name) and (yield from self._peek()) == "{":
            yield from self._stream(name)

    def _python(self) -> Reading[None]:
        while (yield from self._take(" ")):  # a line break here would start a plain answer
            pass
        name = yield from self._word()
        if not self._is_name(name):
            return
        self._in_call |= (yield from self._peek()) == "\n"
        if not (yield from self._next(PYTHON_OPEN)):
            return
        start = end = self._at
        while not (yield from self._take(PYTHON_CLOSE)) and (yield from self._peek()):
            end = self._at = self._at + 1
        inside = "".join(self._units[start:end])
        if end == self._at:  # the answer ended without the fence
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
        # Nine letters and digits suit every template. The same seed gives the same ids.
        digest = hashlib.sha256(f"{self._rules.salt} {self._choice} {self._opened}".encode()).hexdigest()
        self._pieces.append((ToolCall(digest[:9], name, "", self._opened), []))
        self._opened += 1
        self._kept = self._at

    def _whole(self, name: str, arguments: str) -> None:
        self._open(name)
        self._give_arguments(arguments)
        self._closed += 1

    def _stream(self, name: str) -> Reading[bool]:
        self._open(name)
        whole = (yield from self._value(give=True)) is not None
        self._closed += whole
        self._kept = self._at
        if not whole:
            yield from self._drop(CLOSE_TAG)
        return whole

    def _value(self, give: bool = False) -> Reading[str | None]:
        """The text of one JSON value, which is not checked. None if it is cut off."""
        yield from self._skip_space()
        start, depth, quoted, escaped = self._at, 0, False, False
        while len(unit := (yield from self._peek())) == 1 and (quoted or unit != "<"):
            if not quoted and not depth and unit in ",:}]":
                return "".join(self._units[start : self._at]).strip() or None
            self._at += 1
            if give:
                self._give_arguments(unit)
            if quoted:
                quoted, escaped = escaped or unit != '"', not escaped and unit == "\\"
            else:
                quoted, depth = unit == '"', depth + (unit in "{[") - (unit in "}]")
            if not quoted and not depth and unit in '"}]':
                return "".join(self._units[start : self._at])
        return None

    def _word(self) -> Reading[str]:
        start = self._at
        while self._at - start <= MAX_NAME_CHARACTERS and NAME_CHARACTER.fullmatch((yield from self._peek())):
            self._at += 1
        return "".join(self._units[start : self._at])

    def _drop(self, literal: str) -> Reading[None]:
        """Passes `literal`, or as much of it as comes before the end of the answer."""
        if (yield from self._next(literal)):
            self._kept = self._at
        elif self._ran_out and literal.startswith("".join(self._units[self._at :])):
            self._kept = self._at = len(self._units)

    def _next(self, literal: str) -> Reading[bool]:
        yield from self._skip_space()
        return (yield from self._take(literal))

    def _take(self, literal: str) -> Reading[bool]:
        """Passes `literal` if that comes next, as one special token or spelled out."""
        start = self._at
        for expected in [literal] if (yield from self._peek()) == literal else literal:
            if (yield from self._peek()) != expected:
                self._at = start
                return False
            self._at += 1
        return True

    def _skip_space(self) -> Reading[None]:
        while (yield from self._peek()) in _SPACE:
            self._at += 1

    def _peek(self) -> Reading[str]:
        """Empty at the end of the answer."""
        while self._at == len(self._units):
            if self._ended:
                self._ran_out = True
                return ""
            yield
        return self._units[self._at]

    def _held(self) -> str:
        return "".join(unit for unit in self._units[self._kept : self._at] if len(unit) == 1)

    def _give_text(self) -> None:
        self._text.append(self._held())
        self._kept = self._at

    def _give_arguments(self, text: str) -> None:
        if not self._pieces:
            self._pieces.append((ToolCall("", "", "", self._opened - 1), []))
        self._pieces[-1][1].append(text)


def _string(value: str | None) -> str | None:
    try:
        return str(json.loads(value)).encode().decode() if value and value[0] == '"' else None
    except ValueError:
        return None
