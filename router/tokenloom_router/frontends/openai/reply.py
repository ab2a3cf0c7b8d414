"""Runs the requests of one body, and sends their answers as one response or one stream."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from tokenloom.errors import InvalidArgumentError, ResourceExhaustedError
from tokenloom.protocol.request import ChoiceDelta, Delta, Request, Usage
from tokenloom_router.frontends.http.exchange import Exchange
from tokenloom_router.frontends.openai import bodies
from tokenloom_router.frontends.openai.choices import ChatChoices, CompletionChoices, Json
from tokenloom_router.frontends.openai.text_chunks import TextChunks
from tokenloom_router.pipeline.generation import Generation, Outlet
from tokenloom_router.pipeline.pipeline import Pipeline
from tokenloom_router.pipeline.validate import MAX_CHOICES

_MAX_ENTRIES = 1 << 21  # echoed or scored tokens and their alternatives; a small body could ask for gigabytes
_NO_USAGE = Usage(0, 0, 0)
_SHAPER = ThreadPoolExecutor(1)  # large answers take turns, and leave the event loop its share of the interpreter


class Reply:
    def __init__(
        self, pipeline: Pipeline, exchange: Exchange, body: bodies.Completion | bodies.Chat, requests: Sequence[Request]
    ) -> None:
        self._pipeline = pipeline
        self._exchange = exchange
        self._body = body
        self._waiting = deque(enumerate(requests))
        self._alone = len(requests) == 1
        # A list of prompts takes no more of the queue at once than one request can.
        self._lanes = min(len(requests), max(1, MAX_CHOICES // max(1, body.n)))
        self._choices: list[Json] = []
        self._once: Json = {}  # for the whole answer, or a stream's first chunk
        self._usage: dict[int, Usage] = {}
        self._all_usage = _NO_USAGE
        self._entries: dict[int, int] = {}
        self._all_entries = 0
        if isinstance(body, bodies.Chat):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._shape = partial(ChatChoices, body) if isinstance(body, bodies.Chat) else partial(CompletionChoices, body)
        self._head: Json = {"id": f"{prefix}-{random.randbytes(16).hex()}", "object": kind, "created": int(time.time())}

    async def send(self) -> None:
        if self._alone:
            await self._lane()
        else:
            try:
                async with asyncio.TaskGroup() as lanes:
                    for _ in range(self._lanes):
                        lanes.create_task(self._lane())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        whole = {**self._head, "choices": sorted(self._choices, key=lambda each: each["index"]), "usage": self._total()}
        if self._body.stream:
            await self._exchange.events([whole] if self._body.stream_options.include_usage else [], last=True)
        else:
            await self._exchange.json(whole | self._once)

    async def _lane(self) -> None:
        while self._waiting:
            number, request = self._waiting.popleft()
            try:
                await self._answer(number, request)
            except ResourceExhaustedError as error:
                # The queue may be full of this body's own prompts. The lanes that it took run the rest.
                if not error.retry_after or self._lanes == 1 or number in self._usage:
                    raise
                self._waiting.appendleft((number, request))
                break
        self._lanes -= 1

    async def _answer(self, number: int, request: Request) -> None:
        body, caller, tokenized = self._body, self._exchange.caller, request
        if isinstance(body, bodies.Completion) and request.prompt and not body.add_special_tokens:
            ids = await self._pipeline.tokenize(request, caller, add_special_tokens=False)
            tokenized = replace(request, prompt=None, prompt_token_ids=ids)
        async with self._pipeline.generate(tokenized, caller) as answer:
            count = partial(self._count_entries, number, answer)
            count()
            scored = answer.prepared.request.sampling.logprobs is not None
            delta = await (answer.next_delta() if body.stream else answer.whole(count if scored else None))
            self._label(answer)
            shape = self._shape(request, answer.prepared, number * request.n)
            if isinstance(shape, ChatChoices):
                await self._open_chat(shape, delta, answer.usage)
            plain = body.stream and not scored and not body.stream_options.continuous_usage_stats
            outlet = self._outlet(shape) if plain else None
            while True:
                if delta.usage or body.stream_options.continuous_usage_stats:
                    usage = delta.usage or answer.usage
                    scoring = body.max_tokens == 0 and isinstance(body, bodies.Completion)
                    self._count_usage(number, replace(usage, completion_tokens=0) if scoring else usage)
                if shape.is_heavy(delta):
                    await self._take(await asyncio.get_running_loop().run_in_executor(_SHAPER, shape.of, delta))
                else:
                    await self._take(shape.of(delta))
                if delta.usage:
                    return
                delta = await answer.next_delta(outlet)

    def _outlet(self, shape: ChatChoices | CompletionChoices) -> Outlet:
        def events_of(delta: ChoiceDelta) -> list[Json]:
            return self._events(shape.of(Delta([delta], (), None)))

        connection, chunks = self._exchange.connection, TextChunks(events_of)
        return Outlet(connection.has_room, lambda news: connection.write_chunk(b"".join(map(chunks.encode, news))))

    async def _open_chat(self, shape: ChatChoices, first: Delta, usage: Usage) -> None:
        if first.prompt_logprobs:
            self._once = await asyncio.get_running_loop().run_in_executor(_SHAPER, shape.prompt_scores, first)
        if self._body.stream:
            self._count_usage(0, Usage(usage.prompt_tokens, usage.cached_tokens, 0))
            await self._take(shape.openings())

    def _count_usage(self, number: int, usage: Usage) -> None:
        """A running sum, since each chunk for thousands of prompts may ask for it."""
        total, before = self._all_usage, self._usage.get(number, _NO_USAGE)
        self._usage[number] = usage
        self._all_usage = Usage(
            total.prompt_tokens + usage.prompt_tokens - before.prompt_tokens,
            total.cached_tokens + usage.cached_tokens - before.cached_tokens,
            total.completion_tokens + usage.completion_tokens - before.completion_tokens,
            total.reasoning_tokens + usage.reasoning_tokens - before.reasoning_tokens,
        )

    def _count_entries(self, number: int, answer: Generation) -> None:
        """Each choice repeats its prompt. The scores of an answer pile up only if it is not streamed."""
        body, request, entries = self._body, answer.prepared.request, 0
        if body.echo or body.return_token_ids or body.prompt_logprobs is not None:
            entries += len(request.prompt) * body.n * (1 + (request.sampling.prompt_logprobs or 0))
        if request.sampling.logprobs is not None:
            entries += answer.usage.completion_tokens * (1 + request.sampling.logprobs)
        self._all_entries += entries - self._entries.get(number, 0)
        self._entries[number] = entries
        if self._all_entries > _MAX_ENTRIES:
            raise InvalidArgumentError(
                f"the response would hold more than {_MAX_ENTRIES} echoed or scored tokens and alternatives; "
                "send fewer prompts, lower n or logprobs, or ask for a stream"
            )

    def _label(self, answer: Generation) -> None:
        """After the first token, since until then a request may move to another version of its model."""
        model = answer.prepared.model
        self._head["model"] = model.adapter.name if model.adapter else model.card.name
        self._head["system_fingerprint"] = model.card.fingerprint
        if self._alone:
            self._head["seed"] = answer.seed

    async def _take(self, choices: list[Json]) -> None:
        if self._body.stream:
            await self._exchange.events(self._events(choices))
        else:
            self._choices += choices

    def _events(self, choices: list[Json]) -> list[Json]:
        """One for each choice, since many clients read only an event's first."""
        usage = {"usage": self._total()} if self._body.stream_options.continuous_usage_stats else {}
        events = [{**self._head, "choices": [choice], **usage} for choice in choices]
        if events and self._once:
            events[0], self._once = events[0] | self._once, {}
        return events

    def _total(self) -> Json:
        usage = self._all_usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
