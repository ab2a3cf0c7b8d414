"""The choices of one generation, in the shape of a completion or of a chat's answer."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tokenloom.protocol.request import ChoiceDelta, Delta, Request, ToolCall
from tokenloom.protocol.tokens import FinishReason
from tokenloom_router.frontends.openai import bodies, logprobs
from tokenloom_router.pipeline.generation import Prepared

Json = dict[str, Any]

_REASONS = {reason: reason and reason.name.lower() for reason in (None, *FinishReason)}
_INLINE_SCORES = 256  # tokens and alternatives that are shaped in about a millisecond


def _has_many_scores(delta: Delta) -> bool:
    counts = (len(each.logprobs) * (1 + len(each.logprobs[0].top)) for each in delta.choices if each.logprobs)
    return bool(delta.prompt_logprobs) or sum(counts) > _INLINE_SCORES


class CompletionChoices:
    def __init__(self, body: bodies.Completion, request: Request, prepared: Prepared, first_index: int) -> None:
        self._body = body
        self._request = request
        self._prepared = prepared
        self._first_index = first_index
        self._prompt: tuple[str, Json] | None = None  # its text and scores, which every choice repeats
        self._prompt_scores: msgspec.Raw | None = None  # for `prompt_logprobs`
        self._scores: dict[int, logprobs.CompletionScores] = {}  # of the choices that have begun

    def is_heavy(self, delta: Delta) -> bool:
        return (self._body.echo and self._prompt is None) or _has_many_scores(delta)

    def of(self, delta: Delta) -> list[Json]:
        if self._body.echo and self._prompt is None:
            tokenizer, prompt = self._prepared.model.text.tokenizer, self._prepared.request.prompt
            sent = self._request.prompt if self._request.truncate_prompt_tokens is None else None
            text = sent or (tokenizer.decode(prompt, False) if tokenizer else "")
            self._prompt = text, logprobs.CompletionScores(tokenizer).of_prompt(delta.prompt_logprobs, text)
        if self._body.prompt_logprobs is not None and delta.prompt_logprobs:
            self._prompt_scores = logprobs.for_prompt(delta.prompt_logprobs, self._prepared.model.text.tokenizer)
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
        if first and self._prompt_scores:
            choice["prompt_logprobs"] = self._prompt_scores
        if body.return_token_ids:
            choice |= {"token_ids": delta.token_ids, "prompt_token_ids": prompt if first else None}
        return choice


class ChatChoices:
    """In a stream, the role and the finish reason get chunks of their own, since some clients skip any text there."""

    def __init__(self, body: bodies.Chat, request: Request, prepared: Prepared, first_index: int) -> None:
        self._body = body
        self._prepared = prepared
        self._tokenizer = prepared.model.text.tokenizer

    def is_heavy(self, delta: Delta) -> bool:
        return _has_many_scores(delta)

    def of(self, delta: Delta) -> list[Json]:
        if self._body.stream:
            return [chunk for choice in delta.choices for chunk in self._chunks(choice)]
        return [self._whole(choice) for choice in delta.choices]

    def openings(self) -> list[Json]:
        """The first chunk of every choice, in order, as OpenAI's SDK needs them."""
        opening = {"delta": {"role": "assistant", "content": ""}, **self._prompt_ids()}
        return [self._empty_chunk(index) | opening for index in range(self._body.n)]

    def prompt_scores(self, delta: Delta) -> Json:
        return {"prompt_logprobs": logprobs.for_prompt(delta.prompt_logprobs, self._tokenizer)}

    def _whole(self, delta: ChoiceDelta) -> Json:
        message = {"role": "assistant", **self._message(delta)}
        ending = {"finish_reason": _REASONS[delta.finish_reason]}
        return {"index": delta.index, "message": message, **self._tokens(delta), **self._prompt_ids(), **ending}

    def _empty_chunk(self, index: int) -> Json:
        ids = {"token_ids": (), "prompt_token_ids": None} if self._body.return_token_ids else {}
        return {"index": index, "delta": {}, "logprobs": None, "finish_reason": None, **ids}

    def _chunks(self, delta: ChoiceDelta) -> Iterator[Json]:
        empty = self._empty_chunk(delta.index)
        message = self._message(delta)
        if not delta.finish_reason or any(message.values()) or self._body.logprobs or self._body.return_token_ids:
            yield empty | {"delta": message} | self._tokens(delta)
        if delta.finish_reason:
            yield empty | {"finish_reason": _REASONS[delta.finish_reason]}

    def _message(self, delta: ChoiceDelta) -> Json:
        message: Json = {"content": delta.text or None if delta.tool_calls else delta.text}
        if delta.reasoning:  # vLLM's name for it, and DeepSeek's
            message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        if delta.tool_calls:
            message["tool_calls"] = [self._call(call) for call in delta.tool_calls]
        return message

    def _tokens(self, delta: ChoiceDelta) -> Json:
        scores = {"logprobs": logprobs.for_chat(delta.logprobs, self._tokenizer) if self._body.logprobs else None}
        return {**scores, "token_ids": delta.token_ids} if self._body.return_token_ids else scores

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self._prepared.request.prompt} if self._body.return_token_ids else {}

    def _call(self, call: ToolCall) -> Json:
        kind, field = ("custom", "input") if call.raw else ("function", "arguments")
        place = {"index": call.index} if self._body.stream else {}
        if not call.id:
            return {**place, kind: {field: call.arguments}}
        return {**place, "id": call.id, "type": kind, kind: {"name": call.name, field: call.arguments}}
