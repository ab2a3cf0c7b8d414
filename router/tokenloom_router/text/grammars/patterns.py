"""The regular expressions of a schema, in the forms that a grammar can hold."""

import re
from collections.abc import Iterator

_HEX, _BASE64 = "[0-9a-fA-F]", "[A-Za-z0-9+/]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"

NATIVE_FORMATS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri"}  # left to llguidance
FORMAT_PATTERNS = {
    # llguidance's own would allow 2023-02-29, and a 60th second in any minute.
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
    "base64": f"^(?:{_BASE64}{{4}})*(?:{_BASE64}{{2}}==|{_BASE64}{{3}}=)?$",
}

_TOKEN = re.compile(
    r"""\\[pPxu]\{[^}]*\} | \\k<\w+> | \(\?P=\w+\) | \\.    # an escape, or a reference back
      | \[\^?(?:\\.|[^]\\])*\]                              # a class
      | \(\?<?[=!] | \(\?P?<\w+> | \(\?[:>]                 # the opening of a group
      | \{,[0-9]+\} | .""",
    re.VERBOSE | re.DOTALL,
)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = re.compile(r"\\[1-9k].*|\(\?P=.*")
_MAY_START_WORD = re.compile(r"\w|\\[wd]|[(\[].*")
_MAY_END_WORD = re.compile(r"[\w)}+*?]|\\[wd]|\[.*")
_ANY = r"[\s\S]"


def without_python_syntax(pattern: str) -> str:
    """Pydantic passes on the source of a compiled `re` pattern."""
    tokens = _TOKEN.findall(pattern)
    return "".join("$" if each == r"\Z" else f"{{0{each[1:]}" if each.startswith("{,") else each for each in tokens)


def approximate(pattern: str) -> list[str]:
    """Patterns without look-around, word boundaries or backreferences, which together come close to `pattern`."""
    tokens, patterns = _TOKEN.findall(pattern), []
    if tokens[:1] == ["^"] and "|" not in _outermost(tokens):
        # A look-ahead at the start, as in rules for passwords, is a second pattern that the text must match.
        while tokens[1:2] and tokens[1] in _LOOK_AROUND:
            end = _closing(tokens, 1)
            if tokens[1] == "(?=":
                patterns.append(f"^(?:{_without_assertions(tokens[2:end])})")
            del tokens[1 : end + 1]
    # A word at either end must stand alone.
    if len(tokens) > 1 and tokens[0] == r"\b" and _MAY_START_WORD.fullmatch(tokens[1]):
        tokens[0] = r"(?:^|[^\w\x80-\u{10FFFF}])"
    if len(tokens) > 1 and tokens[-1] == r"\b" and _MAY_END_WORD.fullmatch(tokens[-2]):
        tokens[-1] = r"(?:$|[^\w\x80-\u{10FFFF}])"
    return [_without_assertions(tokens), *patterns]


def for_whole_text(pattern: str) -> str | None:
    """A schema's pattern may match anywhere; this must match all of a text. None if it has an anchor inside."""
    tokens = _TOKEN.findall(pattern)
    starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
    inside = tokens[starts : len(tokens) - ends]
    if {"^", "$"} & set(inside):
        return None
    before, after = ("" if anchored else f"{_ANY}*" for anchored in (starts, ends))
    return f"{before}(?:{''.join(inside)}){after}"


def integer_range(low: int | None, high: int | None) -> str:
    """Matches the integers from `low` to `high`, however large. None is no bound."""
    parts: list[str] = []
    if high is None or high >= 0:
        parts += _naturals(max(low or 0, 0), high)
    if low is None or low < 0:
        nearest = 1 if high is None else max(-high, 1)
        parts += (f"-{each}" for each in _naturals(nearest, None if low is None else -low))
    return "|".join(parts)


def _naturals(low: int, high: int | None) -> Iterator[str]:
    """Each is some fixed digits followed by free ones: 17 to 130 gives 17, 18, 19, 2[0-9], ... 12[0-9], 130."""
    if high is None:
        high = 10 ** len(str(low)) - 1
        yield f"[1-9][0-9]{{{len(str(high))},}}"
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        yield f"{low // 10**free}[0-9]{{{free}}}" if free else str(low)
        low += 10**free


def _without_assertions(tokens: list[str]) -> str:
    kept, at = [], 0
    while at < len(tokens):
        if (token := tokens[at]) in _LOOK_AROUND:
            at = _closing(tokens, at)
        elif _BACKREFERENCE.fullmatch(token):
            kept.append(f"(?:{_ANY}*)")
        elif token not in (r"\b", r"\B"):
            kept.append({"[^]": _ANY, "(?>": "(?:"}.get(token, token))
        at += 1
    return "".join(kept)


def _outermost(tokens: list[str]) -> Iterator[str]:
    at = 0
    while at < len(tokens):
        yield tokens[at]
        at = _closing(tokens, at) + 1


def _closing(tokens: list[str], start: int) -> int:
    """Where the group that opens at `start` closes. Any other token ends where it starts."""
    depth = 0
    for at in range(start, len(tokens)):
        depth += tokens[at].startswith("(") - tokens[at].endswith(")") * (tokens[at] != r"\)")
        if depth <= 0:
            return at
    return len(tokens)
