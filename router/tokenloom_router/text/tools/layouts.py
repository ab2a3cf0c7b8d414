"""Forms of a call that are data: the fixed texts around a function's name and its arguments."""

import enum
from dataclasses import dataclass


class Notation(enum.Enum):
    JSON = enum.auto()
    PAIRS = enum.auto()  # a tag for each argument, with strings unquoted
    PYTHON = enum.auto()  # key='text', other=True
    GEMMA = enum.auto()  # JSON with bare keys, and `GEMMA_QUOTE` around strings


GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Pairs:
    before_key: str
    before_text: str  # between the key and a string
    after_value: str
    before_json: str = ""  # between the key and any other value. Without it, only the schema tells the two apart


@dataclass(frozen=True, kw_only=True)
class Layout:
    """An answer's calls are: opening, (before_name, name, after_name, arguments, end) for each, closing."""

    opening: str
    before_name: str = ""
    after_name: str = ""
    notation: Notation = Notation.JSON
    pairs: Pairs | None = None
    end: str = ""
    between: str = ""
    closing: str = ""  # without one, each call has an opening of its own
    numbered: bool = False  # a name is followed by a colon and the call's number

    @property
    def texts(self) -> list[str]:
        parts = (*vars(self).values(), *(vars(self.pairs).values() if self.pairs else ()))
        return [part for part in parts if isinstance(part, str)] + [GEMMA_QUOTE] * (self.notation is Notation.GEMMA)


def _glm(line_break: str) -> Layout:
    pairs = Pairs("<arg_key>", f"</arg_key>{line_break}<arg_value>", f"</arg_value>{line_break}")
    return Layout(
        opening="<tool_call>",
        after_name=line_break,
        notation=Notation.PAIRS,
        pairs=pairs,
        end="</tool_call>",
        between=line_break,
    )


def _deepseek(name: str) -> str:
    return f"<\uff5c{name.replace(' ', '▁')}\uff5c>"


def _dsml(block: str, space: str = "") -> Layout:
    tag = f"\uff5cDSML\uff5c{space}"
    return Layout(
        opening=f"<{tag}{block}>",
        before_name=f'\n<{tag}invoke name="',
        after_name='">\n',
        notation=Notation.PAIRS,
        pairs=Pairs(f'<{tag}parameter name="', '" string="true">', f"</{tag}parameter>\n", '" string="false">'),
        end=f"</{tag}invoke>",
        closing=f"\n</{tag}{block}>",
    )


LAYOUTS = {
    "qwen3-coder": Layout(
        opening="<tool_call>",
        before_name="\n<function=",
        after_name=">\n",
        notation=Notation.PAIRS,
        pairs=Pairs("<parameter=", ">\n", "\n</parameter>\n"),
        end="</function>\n</tool_call>",
        between="\n",
    ),
    "glm-4.5": _glm("\n"),
    "glm-4.7": _glm(""),
    "deepseek-v3": Layout(
        opening=_deepseek("tool calls begin"),
        before_name=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}",
        after_name="\n```json\n",
        end=f"\n```{_deepseek('tool call end')}",
        between="\n",
        closing=_deepseek("tool calls end"),
    ),
    "deepseek-v3.1": Layout(
        opening=_deepseek("tool calls begin"),
        before_name=_deepseek("tool call begin"),
        after_name=_deepseek("tool sep"),
        end=_deepseek("tool call end"),
        closing=_deepseek("tool calls end"),
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", " "),
    "kimi-k2": Layout(
        opening="<|tool_calls_section_begin|>",
        before_name="<|tool_call_begin|>functions.",
        after_name="<|tool_call_argument_begin|>",
        end="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        numbered=True,
    ),
    "gemma-4": Layout(opening="<|tool_call>", before_name="call:", notation=Notation.GEMMA, end="<tool_call|>"),
    "lfm2": Layout(
        opening="<|tool_call_start|>[",
        after_name="(",
        notation=Notation.PYTHON,
        end=")",
        between=", ",
        closing="]<|tool_call_end|>",
    ),
}
