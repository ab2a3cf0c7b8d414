"""The ways in which models write a call."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenloom_router.text.tokenizers.tokenizer import Tokenizer

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
CALLS, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
PYTHON_TAG = "<|python_tag|>"
PYTHON_OPEN, PYTHON_CLOSE = "```python\ntool_call(", ")\n```"


class Syntax(enum.Enum):
    TAGGED = enum.auto()  # <tool_call>{"name": "f", "arguments": {...}}</tool_call>
    BARE = enum.auto()  # {"name": "f", "parameters": {...}}, as the whole answer
    LISTED = enum.auto()  # [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]
    NAMED = enum.auto()  # [TOOL_CALLS]f[ARGS]{...}
    PYTHON = enum.auto()  # f, and on the next lines a fenced tool_call(key=value)


_MARKERS = {
    Syntax.TAGGED: (OPEN_TAG, CLOSE_TAG),
    Syntax.BARE: (PYTHON_TAG,),
    Syntax.LISTED: (CALLS,),
    Syntax.NAMED: (CALLS, CALL_ID, ARGUMENTS),
}


@dataclass(frozen=True)
class CallForm:
    syntax: Syntax
    opening: str  # the marker that leads from text to a call
    special: Mapping[str, int] = field(default_factory=dict)  # the markers that are special tokens, which add no text

    @property
    def needs_opening(self) -> bool:
        """Otherwise an answer may begin with a call."""
        return self.syntax not in (Syntax.BARE, Syntax.PYTHON)

    @staticmethod
    def of(syntax: Syntax, tokenizer: Tokenizer) -> "CallForm":
        last = {marker: tokenizer.encode(marker, False)[-1:] for marker in _MARKERS[syntax]}
        special = {
            marker: ids[0]
            for marker, ids in last.items()
            if ids and not tokenizer.token_bytes(ids[0]) and tokenizer.decode(ids, False).strip() == marker
        }
        return CallForm(syntax, _MARKERS[syntax][0], special)
