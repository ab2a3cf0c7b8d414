"""Turns a body into the pipeline's requests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenloom.errors import InvalidArgumentError, quote
from tokenloom.protocol import wire
from tokenloom.protocol.request import Message, Request, Tool, ToolCall
from tokenloom_router.frontends.http.json_body import Json, data_url_bytes, json_text
from tokenloom_router.frontends.openai import bodies
from tokenloom_router.pipeline.constraints import regex_for_any_of
from tokenloom_router.pipeline.validate import MAX_GRAMMAR_CHARACTERS, MAX_MESSAGES
from tokenloom_router.text.tools.checks import MODES

_MAX_CHOICES = 2048  # over all the prompts of a body
_COMPLETION_TOKENS = 16  # OpenAI's default


def completions(body: bodies.Completion) -> list[Request]:
    """One for each prompt. With echo, `max_tokens` may be 0; a token is then drawn, and not shown."""
    prompts: Sequence[Any] = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    kinds = set(map(type, prompts))
    prompts = [prompts] if kinds == {int} else prompts
    if len(prompts) * max(body.n, 1) > _MAX_CHOICES:
        raise InvalidArgumentError(
            f"prompt has {len(prompts)} entries and n is {body.n}; at most {_MAX_CHOICES} choices are allowed in all",
            param="prompt",
        )
    if len(kinds) != 1 or [] in prompts:
        raise InvalidArgumentError(
            "prompt is empty or mixed; it must be a string, strings, token ids, or lists of token ids", param="prompt"
        )
    scored_echo = body.echo and body.logprobs is not None
    if scored_echo and body.prompt_logprobs not in (None, body.logprobs):
        raise InvalidArgumentError(
            "prompt_logprobs and logprobs differ, and with echo both score the prompt; set one", param="prompt_logprobs"
        )
    shared = _request(
        body,
        max_tokens=1 if body.echo and body.max_tokens == 0 else body.max_tokens,
        default_max_tokens=max(_COMPLETION_TOKENS, body.min_tokens or 0),
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if scored_echo else body.prompt_logprobs,
    )
    return [
        replace(shared, prompt=prompt) if isinstance(prompt, str) else replace(shared, prompt_token_ids=prompt)
        for prompt in prompts
    ]


def chat(body: bodies.Chat) -> Request:
    for field in ("echo", "add_special_tokens"):
        if getattr(body, field):
            raise InvalidArgumentError(f"{field} is set, and only /v1/completions has it", param=field)
    if body.top_logprobs and not body.logprobs:
        raise InvalidArgumentError(
            f"top_logprobs is {body.top_logprobs}, which needs logprobs to be true", param="top_logprobs"
        )
    return _request(
        body,
        **template_fields(body),
        **_choice_fields(body.tool_choice),
        max_tokens=body.max_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        reasoning_budget=body.thinking_token_budget if body.reasoning_budget is None else body.reasoning_budget,
        parallel_tool_calls=body.parallel_tool_calls,
    )


def _messages(turns: Sequence[bodies.Turn]) -> list[Message]:
    if len(turns) > MAX_MESSAGES:
        raise InvalidArgumentError(
            f"messages has {len(turns)} entries; at most {MAX_MESSAGES} are allowed", param="messages"
        )
    return [_message(turn, f"messages[{index}]") for index, turn in enumerate(turns)]


def _tools(offers: Sequence[bodies.Offer]) -> Sequence[Tool]:
    for index, offer in enumerate(offers):
        _named(offer, f"tools[{index}]")
    return wire.Lazy(offers, lambda offer: _tool(_named(offer, "tools")))


def template_fields(body: bodies.Chat | bodies.Tokenize) -> Json:
    """What shapes a chat's prompt."""
    return {
        "messages": _messages(body.messages),
        "tools": _tools(body.tools),
        "reasoning_effort": body.reasoning_effort,
        "chat_template_kwargs": json_text(body.chat_template_kwargs) if body.chat_template_kwargs else None,
        "documents": wire.Lazy(body.documents, json_text),
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
    }


def _named(offer: bodies.Offer | bodies.ToolChoice, field: str) -> bodies.Function | bodies.Custom:
    if not (named := offer.custom if offer.type == "custom" else offer.function):
        raise InvalidArgumentError(f"{field} lacks the field `{offer.type}`, which its type needs", param=field)
    return named


def _tool(given: bodies.Function | bodies.Custom) -> Tool:
    if isinstance(given, bodies.Function):
        return Tool(given.name, given.description or "", json_text(given.parameters), bool(given.strict))
    tool, rules = Tool(given.name, given.description or "", "", raw=True), given.format and given.format.grammar
    if not rules:
        return tool
    return replace(tool, regex=rules.definition) if rules.syntax == "regex" else replace(tool, grammar=rules.definition)


def _choice_fields(choice: str | bodies.ToolChoice | None) -> Json:
    if not isinstance(choice, bodies.ToolChoice):
        return {"tool_choice": choice}
    if allowed := choice.allowed_tools:
        names = [_named(offer, "tool_choice.allowed_tools.tools").name for offer in allowed.tools]
        return {"tool_choice": allowed.mode, "allowed_tools": names}
    if (name := _named(choice, "tool_choice").name) in ("", *MODES):
        raise InvalidArgumentError(
            f"tool_choice is the function {name!r}, and no tool of that name can be chosen", param="tool_choice"
        )
    return {"tool_choice": name}


def _request(body: bodies.Generating, **own: Any) -> Request:
    if body.best_of not in (None, 1, body.n):
        raise InvalidArgumentError(
            f"best_of is {body.best_of}, and this server does not rank choices; leave it out", param="best_of"
        )
    return Request(
        **body.settings(),
        **_constraint(body),
        **own,
        n=body.n,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        stop=([body.stop] if body.stop else []) if isinstance(body.stop, str) else body.stop,
    )


def _constraint(body: bodies.Generating) -> dict[str, Any]:
    form, outputs = body.response_format, body.structured_outputs
    formatted = form.schema if form else None
    if form and form.json_schema and form.json_schema.schema is not None:
        formatted = form.json_schema.schema
    if form and formatted is None and form.type == "json_schema":
        raise InvalidArgumentError("response_format.json_schema has no schema", param="response_format.json_schema")
    if form and formatted is None and form.type == "json_object":
        formatted = {"type": "object"}
    spellings = {
        "json_schema": (formatted, body.json_schema, body.guided_json, outputs.json),
        "regex": (body.regex, body.guided_regex, outputs.regex, _any_of(body.guided_choice), _any_of(outputs.choice)),
        "grammar": (body.grammar, body.guided_grammar, outputs.grammar),
    }
    given = [(field, json_text(value)) for field, values in spellings.items() for value in values if value is not None]
    if len(given) > 1:
        raise InvalidArgumentError(f"the body has {len(given)} constraints on the output; at most one is allowed")
    return dict(given)


def _any_of(texts: Sequence[str] | None) -> str | None:
    if texts is None:
        return None
    if not 0 < len(texts) <= MAX_GRAMMAR_CHARACTERS or sum(map(len, texts)) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidArgumentError(f"a list of choices must not be empty, nor pass {MAX_GRAMMAR_CHARACTERS} characters")
    return regex_for_any_of(texts)


def _message(turn: bodies.Turn, field: str) -> Message:
    content, given = ("", turn.content) if isinstance(turn.content, list) else (turn.content or "", [])
    parts: list[str | bytes] = []
    for index, part in enumerate(given):
        if (text := {"text": part.text, "refusal": part.refusal}.get(part.type)) is not None:
            parts.append(text)
        elif part.type == "image_url" and part.image_url is not None:
            url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
            parts.append(data_url_bytes(url, f"{field}.content[{index}].image_url"))
        else:
            raise InvalidArgumentError(
                f"{field}.content[{index}] has the type {quote(part.type)}; "
                "a part must be of the type text or image_url, and have the field of that name",
                param=f"{field}.content[{index}]",
            )
    calls = wire.Lazy(turn.tool_calls or (), lambda call: _call(call, f"{field}.tool_calls"))
    reasoning = turn.reasoning_content or turn.reasoning or ""
    return Message(turn.role, content, (), calls, turn.tool_call_id or "", turn.name or "", parts, reasoning)


def _call(call: bodies.Call, field: str) -> ToolCall:
    if call.function:
        return ToolCall(call.id or "", call.function.name, json_text(call.function.arguments))
    if call.custom:
        return ToolCall(call.id or "", call.custom.name, call.custom.input, raw=True)
    raise InvalidArgumentError(f"{field} holds a call that lacks the field `function`", param=field)
