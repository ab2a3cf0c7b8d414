"""Works out how a request's answer is constrained, and how it is read into reasoning, text and calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenloom.protocol.request import Request
from tokenloom.protocol.tokens import Sampling
from tokenloom_router.pipeline.validate import constraint_of
from tokenloom_router.text.chat.options import TemplateOptions
from tokenloom_router.text.chat.thinking import wants_reasoning
from tokenloom_router.text.grammars.answer import after_reasoning, budget_grammar
from tokenloom_router.text.grammars.constraint import Constraint
from tokenloom_router.text.grammars.tool_calls import call_grammar
from tokenloom_router.text.model_text import ModelText
from tokenloom_router.text.parsers.tool_calls import CallRules
from tokenloom_router.text.tools.checks import callable_tools, is_forced, parameters_of
from tokenloom_router.text.tools.reasoning import Phase, ReasoningRules

_PROMPT_END = 24  # tokens, which hold any marker even if that is spelled in bytes


@dataclass(frozen=True)
class AnswerRules:
    constraint: Constraint | None
    free_text: bool  # whether it may be any text, which stop strings must then end
    reasoning: ReasoningRules | None = None
    calls: CallRules | None = None


def answer_rules(request: Request, text: ModelText, prompt: Sequence[int], sampling: Sampling) -> AnswerRules:
    """With tools, this may block."""
    constraint = constraint_of(request)
    free_text = not (constraint or is_forced(request))
    reasoning = _reasoning(request, text, prompt, sampling.max_tokens)
    if request.tools and request.tool_choice != "none":
        tools = callable_tools(request).values()
        calls = CallRules(
            text.tools.form,
            {tool.name for tool in tools},
            single=not request.parallel_tool_calls,
            after_text=free_text,
            salt=f"{sampling.seed} {hash(tuple(prompt))}",
            forced=is_forced(request),
            parameters={tool.name: parameters_of(tool) for tool in tools},
            raw={tool.name for tool in tools if tool.raw},
        )
        return AnswerRules(call_grammar(request, calls.form, reasoning, text.space_tokens), free_text, reasoning, calls)
    if constraint:
        return AnswerRules(after_reasoning(constraint, reasoning), free_text, reasoning)
    return AnswerRules(budget_grammar(reasoning, text.space_tokens) if reasoning else None, free_text, reasoning)


def _reasoning(request: Request, text: ModelText, prompt: Sequence[int], max_tokens: int) -> ReasoningRules | None:
    if not request.messages or not (form := text.reasoning):
        return None
    phase = form.phase_after(text.need_tokenizer("messages").decode(prompt[-_PROMPT_END:], False))
    if request.continue_final_message and ((begun := request.messages[-1].as_text()) or form.is_harmony):
        phase = Phase.INSIDE if begun.rfind(form.opening) > begun.rfind(form.closing) else Phase.AFTER
    budget, options = request.reasoning_budget, TemplateOptions.of(replace(request, documents=()))
    if wants_reasoning(options.variables, options.effort) is False:  # not every template has a switch
        budget = 0
    return ReasoningRules(form, phase, None if budget is None or budget >= max_tokens else budget)
