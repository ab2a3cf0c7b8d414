"""The choices of one generation, in the shape of a completion or of a chat's answer."""

from typing import Any

from tokenloom.protocol.request import ChoiceDelta, Delta, Request, ToolCall
from tokenloom.protocol.tokens import FinishReason
from tokenloom_router.frontends.openai import bodies, logprobs
from tokenloom_router.pipeline.generation import Prepared

Json = dict[str, Any]

_REASONS = {reason: reason and reason.name.lower() for reason in (None, *FinishReason)}
_INLINE_SCORES = 256  # tokens and alternatives that are shaped in about a millisecond


def _has_many_scores(delta: Delta) -> bool:
    counts = (len(each.logprobs) * (1 + len(each.logprobs[0].top)) for each in delta.choices if each.logprobs)
    return sum(counts) > _INLINE_SCORES


class CompletionChoices:
    def __init__(self, body: bodies.Completion, request: Request, prepared: Prepared, first_index: int) -> None:
        self._body = body
        self._request = request
        self._prepared = prepared
        self._first_index = first_index
        self._prompt: tuple[str, Json] | None = None  # its text and scores, which every choice repeats
        self._scores: dict[int, logprobs.CompletionScores] = {}  # of the choices that have begun

    def is_heavy(self, delta: Delta) -> bool:
        return (self._body.echo and self._prompt is None) or _has_many_scores(delta)

    def of(self, delta: Delta) -> list[Json]:
        if self._body.echo and self._prompt is None:
            tokenizer, prompt = self._prepared.model.text.tokenizer, self._prepared.request.prompt
            text = self._request.prompt or (tokenizer.decode(prompt, False) if tokenizer else "")
            self._prompt = text, logprobs.CompletionScores(tokenizer).of_prompt(delta.prompt_logprobs, text)
        return [self._choice(choice) for choice in delta.choices]

    def _choice(self, delta: ChoiceDelta) -> Json:
        body, tokenizer, prompt = self._body, self._prepared.model.text.tokenizer, self._prepared.request.prompt
        if body.max_tokens == 0:
            delta = ChoiceDelta(delta.index, "", (), (), FinishReason.LENGTH)
        first, scored = delta.index not in self._scores, None
        echoed, before = self._prompt if first and self._prompt else ("", {})
        if first:
            self._scores[delta.index] = logprobs.CompletionScores(tokenizer, len(echoed))
        if body.logprobs is not None:
            own = self._scores[delta.index].of_answer(delta.logprobs)
            scored = {key: before.get(key, []) + values for key, values in own.items()}
        choice = {
            "index": self._first_index + delta.index,
            "text": echoed + delta.text,
            "logprobs": scored,
            "finish_reason": _REASONS[delta.finish_reason],
        }
        if body.return_token_ids:
            choice |= {"token_ids": delta.token_ids, "prompt_token_ids": prompt if first else None}
        return choice


class ChatChoices:
    def __init__(self, body: bodies.Chat, request: Request, prepared: Prepared, first_index: int) -> None:
        self._body = body
        self._prepared = prepared
        self._begun: set[int] = set()

    def is_heavy(self, delta: Delta) -> bool:
        return _has_many_scores(delta)

    def of(self, delta: Delta) -> list[Json]:
        return [self._choice(choice) for choice in delta.choices]

    def _choice(self, delta: ChoiceDelta) -> Json:
        body, tokenizer = self._body, self._prepared.model.text.tokenizer
        message: Json = {"content": delta.text or None if delta.tool_calls else delta.text}
        if first := delta.index not in self._begun:
            self._begun.add(delta.index)
            message = {"role": "assistant", **message}
        if delta.tool_calls:
            message["tool_calls"] = [self._call(call) for call in delta.tool_calls]
        choice = {
            "index": delta.index,
            "delta" if body.stream else "message": message,
            "logprobs": logprobs.for_chat(delta.logprobs, tokenizer) if body.logprobs else None,
            "finish_reason": _REASONS[delta.finish_reason],
        }
        if body.return_token_ids:
            choice |= {
                "token_ids": delta.token_ids,
                "prompt_token_ids": self._prepared.request.prompt if first else None,
            }
        return choice

    def _call(self, call: ToolCall) -> Json:
        place = {"index": call.index} if self._body.stream else {}
        if not call.id:
            return {**place, "function": {"arguments": call.arguments}}
        return {
            **place,
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
