"""Puts a model's reasoning before the grammar of its answer, and holds it to its budget.

The budget is a bounded repetition in the grammar, so a worker needs no state for it, and it survives a failover.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from tokenloom_router.text.grammars.constraint import Constraint
from tokenloom_router.text.grammars.terms import ANYTHING, any_token_but, escaped, fixed, literal, without
from tokenloom_router.text.tools.forms import CallForm, Syntax
from tokenloom_router.text.tools.markers import Marker, first_marker
from tokenloom_router.text.tools.reasoning import CHANNEL, END, MESSAGE, Phase, ReasoningRules

_BREAKS = r"/\n{1,2}/"


def after_reasoning(constraint: Constraint, reasoning: ReasoningRules | None) -> Constraint:
    """For an answer that the constraint describes from its first character."""
    if not reasoning or reasoning.phase is Phase.AFTER:
        return constraint
    form = reasoning.form
    if form.is_harmony:
        start = f"start: thought? {fixed(f'{CHANNEL}final{MESSAGE}', form.markers)} @answer"
    elif reasoning.phase is Phase.INSIDE:
        start = f"start: thought {_BREAKS}? @answer"
    else:
        start = f"start: ({_BREAKS}? thought {_BREAKS}?)? @answer"
    return replace(constraint, outer="\n".join((start, *_thought(reasoning))))


def budget_grammar(reasoning: ReasoningRules, space: Sequence[int]) -> Constraint | None:
    """For an answer that has no other constraint. None if there is nothing to enforce."""
    if reasoning.budget is None or reasoning.phase is Phase.AFTER:
        return None
    harmony = reasoning.form.is_harmony
    rules = harmony_rules(reasoning, "", calls=False) if harmony else with_free_text(reasoning, None, space)
    return Constraint("reasoning_budget", "\n".join(rules))


def with_free_text(reasoning: ReasoningRules | None, calls: CallForm | None, space: Sequence[int]) -> list[str]:
    """Rules for any reasoning, any text, and perhaps an opening and `calls`. `space` has tokens of white space."""
    reasoning = reasoning if reasoning and reasoning.phase is not Phase.AFTER else None
    opener = reasoning and first_marker(reasoning.form.opening, reasoning.form.markers)
    trigger = calls and calls.trigger
    if (reasoning and not opener) or (calls and (calls.other_opening or not (trigger and calls.needs_opening))):
        return _with_free_characters(reasoning, calls)
    banned = [trigger.token] if trigger else []
    if reasoning and reasoning.budget is not None:  # or it could reason on in its answer
        banned += [marker.token for marker in reasoning.form.markers]
    rest = ""
    if calls and trigger:
        rest = f"({fixed(calls.opening[calls.opening.index(trigger.text) :], calls.markers)} calls)?"
    rules = [f"text: {any_token_but(banned)}*"]
    if not (reasoning and opener):
        return [f"start: text {rest}", *rules]
    if reasoning.phase is Phase.INSIDE:
        return [f"start: thought text {rest}", *rules, *_thought(reasoning)]
    lead = f"<[{','.join(map(str, space))}]>*" if space else ""
    first = any_token_but([*banned, *space, opener.token])
    return [f"start: {lead} (thought text | {first} text)? {rest}", *rules, *_thought(reasoning)]


def harmony_rules(reasoning: ReasoningRules, answer: str | None, calls: bool) -> list[str]:
    """`answer` is the rule for the final message's body: empty for any text, None if there may be no such message."""
    markers = reasoning.form.markers
    body, rules = _until(END, markers, None, "remark")
    if answer == "":
        answer = any_token_but(marker.token for marker in markers) + "*" if markers else f"/{ANYTHING}/"
    if reasoning.phase is Phase.AFTER:  # the prompt ends inside a final message
        return [f"start: {'calls' if answer is None else answer}"]
    endings = [] if answer is None else [f"{fixed(f'{CHANNEL}final{MESSAGE}', markers)} {answer}"]
    if calls:
        closing = fixed(reasoning.form.closing.removeprefix(END), markers)
        remark = f"({fixed(f'{CHANNEL}commentary{MESSAGE}', markers)} {body} {closing})?"
        endings.append("calls" if answer in (None, "answer") else f"{remark} calls")
    return [f"start: thought? ({' | '.join(endings)})", *rules, *_thought(reasoning)]


def _with_free_characters(reasoning: ReasoningRules | None, calls: CallForm | None) -> list[str]:
    """For markers that are no tokens, and for calls that need none."""
    text = f"/{ANYTHING}/"
    if reasoning and (reasoning.phase is Phase.BEFORE or reasoning.budget is not None):
        text += f" {without(reasoning.form.opening)}"
    opening = fixed(calls.opening, calls.markers) if calls else ""
    if not calls:
        rules = ["reply: TEXT", f"TEXT: {text}"]
    elif calls.syntax is Syntax.PYTHON:
        rules = [f'reply: " "? calls | TEXT ({opening} " "? calls)?', rf"TEXT: / ?\n{ANYTHING}/ & {text}"]
    elif calls.syntax is Syntax.BARE:
        lead = f"(TEXT? {opening})? " if calls.trigger else ""
        rules = [f"reply: {lead}calls | TEXT", f"TEXT: {text} & ~LIKE_A_CALL {without(calls.opening)}"]
    elif calls.trigger:
        from_trigger = fixed(calls.opening[calls.opening.index(calls.trigger.text) :], calls.markers)
        rules = [f"reply: TEXT ({from_trigger} calls)?", f"TEXT: {text} {without(calls.trigger.text)}"]
        if calls.other_opening:
            rules[0] += " | opened calls"
            rules.append(f"opened[lazy]: TEXT {literal(calls.other_opening)}")
    else:
        rules = ["reply: TEXT | opened calls", f"opened[lazy]: TEXT {opening}", f"TEXT: {text}"]
    if not reasoning:
        return ["start: reply", *rules]
    if reasoning.phase is Phase.INSIDE:
        return ["start: thought reply", *rules, *_thought(reasoning)]
    if first_marker(reasoning.form.opening, reasoning.form.markers):
        return [f"start: ({_BREAKS}? thought)? reply", *rules, *_thought(reasoning)]
    # One lexeme, which the lexer follows beside that of the text.
    return ["start: thought? reply", *rules, *_thought(reasoning, rf"/\s*{escaped(reasoning.form.opening)}/")]


def _thought(reasoning: ReasoningRules, opening: str = "") -> list[str]:
    form = reasoning.form
    opening = "" if reasoning.phase is Phase.INSIDE else opening or fixed(form.opening, form.markers)
    body, rules = _until(form.closing, form.markers, reasoning.budget, "musing")
    return [f"thought: {opening} {body}", *rules]


def _until(closing: str, markers: Sequence[Marker], most: int | None, name: str) -> tuple[str, list[str]]:
    """Anything and then `closing`, and the rules that this needs. Unless that is a token, `most` counts characters."""
    count = "*" if most is None else f"{{0,{most}}}"
    if (marker := first_marker(closing, markers)) and closing.startswith(marker.text):
        anything = any_token_but([marker.token]) + count if most != 0 else ""
        return f"{anything} {fixed(closing, markers)}", []
    return name, [rf"{name}[lazy]: /(.|\n){count}/ {literal(closing)}"]
