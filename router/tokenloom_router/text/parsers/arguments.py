"""Reads arguments that a model writes in another notation, and gives them out as JSON while they arrive."""

import json
from collections.abc import Callable, Collection
from typing import Any

from tokenloom_router.text.parsers.cursor import Cursor, Reading
from tokenloom_router.text.tools.layouts import GEMMA_QUOTE, Pairs
from tokenloom_router.text.tools.spelling import literal_value
from tokenloom_router.text.tools.value_types import type_of, types_of

Give = Callable[[str], None]


def read_pairs(cursor: Cursor, give: Give, pairs: Pairs, parameters: dict[str, Any]) -> Reading[bool]:
    """Like the other readers, it says whether the arguments are whole."""
    closing, lead = pairs.after_value.strip(), "{"
    closings = (f"\n{closing}", closing) if pairs.after_value.startswith("\n") else (closing,)
    while (yield from cursor.next(pairs.before_key)):
        key = yield from _until(cursor, pairs.before_text[0])
        if pairs.before_json and (yield from cursor.next(pairs.before_json)):
            types: Collection[str] = ()
        elif (yield from cursor.next(pairs.before_text)):
            types = {"string"} if pairs.before_json else types_of(key, parameters)
        else:
            return False
        if pairs.before_text.endswith("\n"):
            yield from cursor.take("\n")
        give(f"{lead}{_json(key)}: ")
        lead, held = ", ", list[str]()
        if types == {"string"}:
            whole = yield from _string(cursor, give, closings)
        elif whole := (yield from _text(cursor, held.append, closings)):
            give(_typed("".join(held), types))
        if not whole:
            return False
    return _close(cursor, give, lead)


def read_keywords(cursor: Cursor, give: Give) -> Reading[bool]:
    """Python's, up to the closing bracket."""
    lead = "{"
    while (yield from cursor.peek()) not in (")", ""):
        key = yield from _until(cursor, "=)")
        if not (yield from cursor.take("=")):
            return False
        start, depth, quote, escaped = cursor.at, 0, "", False
        while (unit := (yield from cursor.peek())) and (quote or depth or unit not in ",)"):
            cursor.at += 1
            if quote:
                quote, escaped = "" if unit == quote and not escaped else quote, not escaped and unit == "\\"
            else:
                quote, depth = unit if unit in "'\"" else "", depth + (unit in "([{") - (unit in ")]}")
        if not unit:
            return False
        give(f"{lead}{_json(key.strip())}: {_typed(cursor.text(start).strip(), ())}")
        lead = ", "
        yield from cursor.next(",")
        yield from cursor.skip_space()
    return _close(cursor, give, lead)


def read_gemma(cursor: Cursor, give: Give) -> Reading[bool]:
    brackets: list[str] = []
    while True:
        yield from cursor.skip_space()
        if (yield from cursor.take(GEMMA_QUOTE)):
            if not (yield from _string(cursor, give, (GEMMA_QUOTE,))):
                return False
            continue
        if len(unit := (yield from cursor.peek())) != 1 or not (brackets or unit == "{"):
            return False
        cursor.at += 1
        give(f"{unit} " if unit in ",:" else unit)
        if unit in "{[":
            brackets.append(unit)
        elif unit in "}]":
            brackets.pop()
            if not brackets:
                return True
        if unit in "{," and brackets[-1] == "{":
            key = yield from _until(cursor, ":}")
            if key := key.replace(GEMMA_QUOTE, "").strip():
                give(_json(key))


def _close(cursor: Cursor, give: Give, lead: str) -> bool:
    if cursor.cut and cursor.ran_out:
        return False
    give("{}" if lead == "{" else "}")
    return True


def _until(cursor: Cursor, characters: str) -> Reading[str]:
    start = cursor.at
    while (unit := (yield from cursor.peek())) and (unit[0] not in characters):
        cursor.at += 1
    return cursor.text(start)


def _text(cursor: Cursor, give: Give, closings: Collection[str]) -> Reading[bool]:
    """Passes the closing too."""
    while unit := (yield from cursor.peek()):
        for closing in closings:
            if unit[0] == closing[0] and (yield from cursor.take(closing)):
                return True
        if cursor.ran_out:
            break
        cursor.at += 1
        if len(unit) == 1:
            give(unit)
    return False


def _string(cursor: Cursor, give: Give, closings: Collection[str]) -> Reading[bool]:
    give('"')
    if whole := (yield from _text(cursor, lambda character: give(_json(character)[1:-1]), closings)):
        give('"')
    return whole


def _typed(text: str, types: Collection[str]) -> str:
    """Where a string may stand, the text is one unless it spells a value of another of the `types`."""
    try:
        value = literal_value(text.strip())
        if "string" not in types or type_of(value) in set(types) - {"string"}:
            return _json(value).encode().decode()
    except (ValueError, TypeError, RecursionError):
        pass
    return _json(text)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
