"""OpenAI's paths, and those for tokenizing that vLLM's clients expect."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl

from tokenloom.errors import NotFoundError, quote
from tokenloom.protocol.request import Request
from tokenloom_router.frontends.http.app import Route
from tokenloom_router.frontends.http.exchange import Exchange
from tokenloom_router.frontends.http.json_body import Body
from tokenloom_router.frontends.openai import bodies, params, requests
from tokenloom_router.frontends.openai.reply import Reply
from tokenloom_router.pipeline.pipeline import Pipeline


class OpenAiRoutes:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._started = int(time.time())
        self.table: Mapping[str, Route] = {
            "/v1/completions": Route("POST", self._completions, body=bodies.Completion),
            "/v1/chat/completions": Route("POST", self._chat, body=bodies.Chat),
            "/v1/models": Route("GET", self._models),
            "/v1/models/": Route("GET", self._models),
            "/tokenize": Route("POST", self._tokenize, body=bodies.Tokenize),
            "/detokenize": Route("POST", self._detokenize, body=bodies.Detokenize),
            "/tokenizer_info": Route("GET", self._tokenizer_info),
        }

    async def _completions(self, exchange: Exchange) -> None:
        with self._pipeline.reading(exchange.caller):
            body, spellings = bodies.parse(await exchange.body(), bodies.Completion)
            translated = requests.completions(body)
            if "max_tokens" in spellings:  # even a -1 replaces OpenAI's default
                translated = [replace(each, default_max_tokens=None) for each in translated]
        with params.as_sent(spellings):
            await Reply(self._pipeline, exchange, body, translated).send()

    async def _chat(self, exchange: Exchange) -> None:
        with self._pipeline.reading(exchange.caller):
            body, spellings = bodies.parse(await exchange.body(), bodies.Chat)
            translated = requests.chat(body)
        with params.as_sent(spellings):
            await Reply(self._pipeline, exchange, body, [translated]).send()

    async def _models(self, exchange: Exchange) -> None:
        entries: dict[str, dict[str, Any]] = {}
        shared = {"object": "model", "created": self._started, "owned_by": "tokenloom"}
        versions = await self._pipeline.list_models(exchange.caller)
        for workers, _ in versions:
            name, context = workers[0].card.name, max(each.card.max_model_len for each in workers)
            own = {"root": name, "parent": None, "max_model_len": context, "task": workers[0].card.task}
            entries.setdefault(name, {"id": name, **shared, **own})
        for workers, adapters in versions:
            for name in adapters:
                entries.setdefault(name, {"id": name, **shared, "root": name, "parent": workers[0].card.name})
        name = exchange.path.removeprefix("/v1/models").removeprefix("/")
        if name and name not in entries:
            raise NotFoundError(f"model {quote(name)} is not served; /v1/models lists those that are", param="model")
        await exchange.json(entries[name] if name else {"object": "list", "data": list(entries.values())})

    async def _tokenize(self, exchange: Exchange) -> None:
        body, caller = await self._body(exchange, bodies.Tokenize), exchange.caller
        request = Request(model=body.model, adapter=body.adapter, prompt=body.prompt, **requests.template_fields(body))
        ids = await self._pipeline.tokenize(request, caller, body.add_special_tokens)
        model = await self._pipeline.describe(caller, body.model, body.adapter)
        await exchange.json({"tokens": ids, "count": len(ids), "max_model_len": model.card.max_model_len})

    async def _detokenize(self, exchange: Exchange) -> None:
        body = await self._body(exchange, bodies.Detokenize)
        text = await self._pipeline.detokenize(
            exchange.caller, body.model, body.adapter, body.tokens, body.skip_special_tokens
        )
        await exchange.json({"prompt": text})

    async def _tokenizer_info(self, exchange: Exchange) -> None:
        model = await self._pipeline.describe(exchange.caller, dict(parse_qsl(exchange.query)).get("model", ""), "")
        tokenizer, card = model.text.need_tokenizer("/tokenizer_info"), model.card
        await exchange.json(
            {
                "eos_token": tokenizer.decode(card.eos_token_ids[:1], False) or None,
                **card.special_tokens,
                "chat_template": model.text.template_source or None,
                "model_max_length": card.max_model_len,
            }
        )

    async def _body(self, exchange: Exchange, kind: type[Body]) -> Body:
        with self._pipeline.reading(exchange.caller):
            return bodies.parse(await exchange.body(), kind)[0]
