"""Finds the forms in which a model writes its reasoning and its calls.

A template that writes earlier calls shows their form when it renders a made-up one. Otherwise the form follows from
the markers that its source, the tokenizer's `response_template` or the vocabulary has.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenloom.protocol.request import ToolCall
from tokenloom_router.text.tokenizers.tokenizer import Tokenizer
from tokenloom_router.text.tools.forms import HARMONY_CALLS, OPEN_TAG, RECIPIENT, CallForm, Syntax
from tokenloom_router.text.tools.layouts import LAYOUTS
from tokenloom_router.text.tools.reasoning import FORMS, ReasoningForm
from tokenloom_router.text.tools.spelling import spell_calls

PROBE_CALL = ToolCall("probe0001", "probe_called", '{"key": 1}')
_SIGNS = {
    Syntax.TAGGED: rf'<tool_call>\s*\{{\s*"name":\s*"{PROBE_CALL.name}"',
    Syntax.LISTED: rf'\[TOOL_CALLS\]\s*\[\s*\{{\s*"name":\s*"{PROBE_CALL.name}"',
    Syntax.NAMED: rf"\[TOOL_CALLS\]{PROBE_CALL.name}\[",
    Syntax.BARE: rf'(\n|<\|python_tag\|>)\{{"name":\s*"{PROBE_CALL.name}",\s*"parameters":',
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_PLAIN_PATTERN = re.compile(r"(?:\\[^a-zA-Z0-9]|[^\\()\[\]{}|?*+.^$])+")


def find_reasoning_form(source: str, response_template: str, tokenizer: Tokenizer) -> ReasoningForm | None:
    fields = _fields(response_template)
    declared: dict[str, Any] = next(
        (fields[name] for name in _REASONING_FIELDS if isinstance(fields.get(name), dict)), {}
    )
    opening, closing = _anchor(declared, "open"), _anchor(declared, "close")
    for hints in (_unescaped(declared), "" if opening and closing else source):
        for form in FORMS:
            if form.opening in hints or (form.closing in hints and not form.is_harmony):
                return form.on(tokenizer)
    return ReasoningForm(opening, closing).on(tokenizer) if opening and closing else None


def shown_call_form(history: str, tokenizer: Tokenizer) -> CallForm | None:
    """`history` is a prompt with `PROBE_CALL` in it."""
    if f"{RECIPIENT}{PROBE_CALL.name}" in history:
        return HARMONY_CALLS
    for syntax, sign in _SIGNS.items():
        if re.search(sign, history):
            return CallForm.of(syntax, tokenizer)
    history = history.replace(PROBE_CALL.id, f"functions.{PROBE_CALL.name}:0")  # some print the id for the name
    spelled = {spell_calls([PROBE_CALL], form): form for form in _laid_out(tokenizer)}
    exact = (form for text, form in spelled.items() if text in history)
    close = (form for text, form in spelled.items() if "".join(text.split()) in "".join(history.split()))
    return next(exact, None) or next(close, None)


def hinted_call_form(source: str, response_template: str, tokenizer: Tokenizer, lists_tools: bool) -> CallForm | None:
    """A template that neither lists tools nor has the model's tokens for calls was only copied from another model."""
    forms = [*_laid_out(tokenizer), CallForm.granite(tokenizer)]
    declared = _unescaped(_fields(response_template).get("tool_calls", ""))
    for form in forms:
        if _is_in(form, declared):
            return form
    for form in forms:
        if (lists_tools or form.trigger) and _is_in(form, source):
            return form
    if lists_tools and OPEN_TAG not in source:
        return next((form for form in forms if form.trigger and form.opening != OPEN_TAG), None)
    return None


def _laid_out(tokenizer: Tokenizer) -> Iterator[CallForm]:
    return (CallForm.laid_out(layout, tokenizer) for layout in LAYOUTS.values())


def _is_in(form: CallForm, hints: str) -> bool:
    texts = [form.opening]
    if layout := form.layout:
        texts += (layout.before_name, layout.after_name, layout.pairs.before_key if layout.pairs else "")
    return all(word in hints for word in re.findall(r"<[^<>\s]+>|<?[^<\s]+", " ".join(texts)))


def _fields(response_template: str) -> dict[str, Any]:
    fields = json.loads(response_template or "{}").get("fields")
    return fields if isinstance(fields, dict) else {}


def _unescaped(field: object) -> str:
    """All its texts and patterns, in which a marker can be looked for."""
    return json.dumps(field, ensure_ascii=False).replace("\\", "")


def _anchor(field: dict[str, Any], side: str) -> str:
    """The text that opens or closes a field. A pattern counts if it is one text, but for white space around it."""
    given = field.get(side)
    if text := given[0] if isinstance(given, list) and given else given:
        return str(text).strip()
    pattern = re.sub(r"^(\\[sn][*+?]?)+|(\\[sn][*+?]?)+$", "", str(field.get(f"{side}_pattern", "")))
    return re.sub(r"\\(.)", r"\1", pattern) if _PLAIN_PATTERN.fullmatch(pattern) else ""
