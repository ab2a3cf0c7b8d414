"""The ways in which models write a call."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom_router.text.tokenizers.tokenizer import Tokenizer
from tokenloom_router.text.tools.layouts import Layout
from tokenloom_router.text.tools.markers import Marker, find_markers, first_marker

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
CALLS, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
PYTHON_TAG = "<|python_tag|>"
PYTHON_OPEN, PYTHON_CLOSE = "```python\ntool_call(", ")\n```"
GRANITE_TAG = "<|tool_call|>"
RECIPIENT = "to=functions."


class Syntax(enum.Enum):
    TAGGED = enum.auto()  # <tool_call>{"name": "f", "arguments": {...}}</tool_call>
    BARE = enum.auto()  # {"name": "f", "parameters": {...}}, as the whole answer
    LISTED = enum.auto()  # [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]
    NAMED = enum.auto()  # [TOOL_CALLS]f[ARGS]{...}
    PYTHON = enum.auto()  # f, and on the next lines a fenced tool_call(key=value)
    HARMONY = enum.auto()  # a message whose header has to=functions.f, and whose body is {...}
    LAID_OUT = enum.auto()  # as a `Layout` says


_MARKERS = {
    Syntax.TAGGED: (OPEN_TAG, CLOSE_TAG),
    Syntax.BARE: (PYTHON_TAG,),
    Syntax.LISTED: (CALLS,),
    Syntax.NAMED: (CALLS, CALL_ID, ARGUMENTS),
}


@dataclass(frozen=True)
class CallForm:
    syntax: Syntax
    opening: str  # what leads from text to a call
    markers: Sequence[Marker] = ()
    layout: Layout | None = None
    other_opening: str = ""  # a text that the model writes in the opening's place, though its template never does

    @property
    def needs_opening(self) -> bool:
        """Otherwise an answer may begin with a call."""
        return self.syntax not in (Syntax.BARE, Syntax.PYTHON)

    @property
    def trigger(self) -> Marker | None:
        """The token in the opening, if it has one. Spelled in other tokens, the opening is then only text."""
        return first_marker(self.opening, self.markers)

    @staticmethod
    def of(syntax: Syntax, tokenizer: Tokenizer) -> "CallForm":
        texts = _MARKERS[syntax]
        return CallForm(syntax, texts[0], find_markers(texts, tokenizer))

    @staticmethod
    def granite(tokenizer: Tokenizer) -> "CallForm":
        """Granite 3's template asks for a token, and its smaller models write a tag instead."""
        return CallForm(Syntax.LISTED, GRANITE_TAG, find_markers([GRANITE_TAG], tokenizer), other_opening=OPEN_TAG)

    @staticmethod
    def laid_out(layout: Layout, tokenizer: Tokenizer) -> "CallForm":
        return CallForm(Syntax.LAID_OUT, layout.opening, find_markers(layout.texts, tokenizer), layout)


# It is no token. The reader of Harmony's headers puts it before a call's name.
HARMONY_CALLS = CallForm(Syntax.HARMONY, RECIPIENT, (Marker(RECIPIENT, -1),))
