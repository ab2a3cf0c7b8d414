"""Turns a Lark or GBNF grammar into a regular expression, so that it can constrain the text inside a JSON string.

A recursive rule is unrolled for as long as it stays small. Every text that matches thus follows the grammar.
"""

import json
import re
from collections.abc import Mapping

from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenloom.errors import quote
from tokenloom_router.text.grammars.terms import escaped

_MAX_CHARACTERS = 1 << 14  # of one rule
_MAX_WORK = 1 << 20  # tokens that are read and characters that are written, over all rounds
_MAX_ROUNDS = 32
_TOKEN = re.compile(
    r"""(?://|\#)[^\n]* | "(?:\\.|[^"\\\n])*"(?:\.\."(?:\\.|[^"\\\n])*"|i)? | /(?:\\.|[^/\\\n])+/[imsux]*
      | ->\ *\w+ | %?[\w.]+(?:-\w+)* | \{[0-9, ]+\} | ~\ *[0-9]+(?:\.\.[0-9]+)? | \n(?!\s*\|) | \S""",
    re.VERBOSE,
)
_INT = "[0-9]+"
_DECIMAL = rf"(?:{_INT}\.[0-9]*|\.{_INT})"
_FLOAT = rf"(?:{_INT}[eE][+-]?{_INT}|{_DECIMAL}(?:[eE][+-]?{_INT})?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": _INT,
    "SIGNED_INT": f"[+-]?{_INT}",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|{_INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\\n])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
_IGNORED = "IGNORED TEXT"  # no rule can have this name


def as_regex(grammar: str) -> str:
    """Raises ValueError, with the reason."""
    try:
        rules = _rules(gbnf_to_lark(grammar) if re.search(r"^root\s*::=", grammar, re.MULTILINE) else grammar)
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(quote(str(error), 200)) from None
    known, work = {name: pattern for name, pattern in _COMMON.items() if name not in rules}, 0
    for _ in range(_MAX_ROUNDS):
        before = dict(known)
        for name, tokens in rules.items():
            pattern = _Expansion(rules, known, ignoring=not name.isupper()).of(tokens)
            work += len(tokens) + len(pattern or "")
            if work > _MAX_WORK:
                break
            if pattern is not None:
                known[name] = pattern
        if known == before:
            break
    if "start" not in known:
        raise ValueError("it has no rule start, or that is too large or never ends")
    return known["start"]


def _rules(lark: str) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = {}
    line: list[str] = []
    for token in (*_TOKEN.findall(lark), "\n"):
        if token != "\n":
            line += [] if token.startswith(("//", "#", "->")) else [token]
            continue
        line = line[1:] if line[:1] in (["?"], ["!"]) else line
        if line[:1] == ["%ignore"]:
            rules[_IGNORED] = [*rules[_IGNORED], "|", *line[1:]] if _IGNORED in rules else line[1:]
        elif line[1:2] == [":"]:
            rules[line[0].partition(".")[0]] = line[2:]
        elif line and line[0] not in ("%import", "%llguidance"):
            raise ValueError(f"the line {' '.join(line)} is no rule")
        line = []
    return dict(reversed(rules.items()))  # a rule mostly uses later ones


class _Expansion:
    """Of one rule, with what is `known` of the others so far. Alternatives that need more are left out."""

    def __init__(self, rules: Mapping[str, object], known: Mapping[str, str], ignoring: bool) -> None:
        self._rules, self._known = rules, known
        self._ignored = f"(?:{known[_IGNORED]})*" if ignoring and _IGNORED in known else ""

    def of(self, tokens: list[str]) -> str | None:
        groups: list[list[list[str | None]]] = [[[]]]  # for each open bracket: its alternatives, and their items
        size = 0
        for token in tokens:
            items = groups[-1][-1]
            if token == "|":
                groups[-1].append([])
            elif token in ("(", "["):
                groups.append([[]])
            elif token in (")", "]") and len(groups) > 1:
                group = _union(groups.pop())
                groups[-1][-1].append(group if token == ")" else _repeated(group, "?"))
            elif token[0] in "?*+{~" and items:
                count = f"{{{token[1:].replace('..', ',')}}}" if token[0] == "~" else token
                items[-1] = _repeated(items[-1], count.replace(" ", "").replace("{,", "{0,"))
            else:
                items.append(self._item(token))
                if (size := size + len(items[-1] or "")) > _MAX_CHARACTERS:
                    return None
        if len(groups) > 1:
            raise ValueError("a bracket is not closed")
        return _union(groups[0])

    def _item(self, token: str) -> str | None:
        if token in self._known:
            return f"{self._ignored if token.isupper() else ''}(?:{self._known[token]})"
        if token in self._rules:
            return None
        if regex := re.fullmatch("/(.+)/([imsux]*)", token):
            return f"{self._ignored}(?{regex[2]}:{regex[1]})"
        if span := re.fullmatch(r'("(?:\\\w+|.)")\.\.(".+")', token):
            return f"{self._ignored}[{escaped(json.loads(span[1]))}-{escaped(json.loads(span[2]))}]"
        if string := re.fullmatch('(".*")(i?)', token):
            text = escaped(json.loads(string[1], strict=False))
            return self._ignored + (f"(?i:{text})" if string[2] else text)
        raise ValueError(f"{quote(token)} is not a rule, a string or a regular expression")


def _union(alternatives: list[list[str | None]]) -> str | None:
    whole = ["".join(filter(None, items)) for items in alternatives if None not in items]
    return None if not whole else whole[0] if len(whole) == 1 else f"(?:{'|'.join(whole)})"


def _repeated(pattern: str | None, count: str) -> str | None:
    if pattern is None:
        return "" if count in ("?", "*") or count.startswith("{0") else None
    return f"(?:{pattern}){count}"
