"""The paths of Anthropic's Messages API."""

from collections.abc import Mapping

from tokenloom.protocol.request import Request
from tokenloom_router.frontends.anthropic import bodies, requests
from tokenloom_router.frontends.anthropic.errors import anthropic_error
from tokenloom_router.frontends.anthropic.reply import MessageReply
from tokenloom_router.frontends.http.app import Route
from tokenloom_router.frontends.http.exchange import Exchange
from tokenloom_router.frontends.http.json_body import parse
from tokenloom_router.pipeline.pipeline import Pipeline


class AnthropicRoutes:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.table: Mapping[str, Route] = {
            "/v1/messages": Route("POST", self._create, anthropic_error, body=bodies.Create),
            "/v1/messages/count_tokens": Route("POST", self._count, anthropic_error, body=bodies.Create),
        }

    async def _create(self, exchange: Exchange) -> None:
        await MessageReply(self._pipeline, exchange, *await self._read(exchange)).send()

    async def _count(self, exchange: Exchange) -> None:
        request, _ = await self._read(exchange)
        await exchange.json({"input_tokens": len(await self._pipeline.tokenize(request, exchange.caller))})

    async def _read(self, exchange: Exchange) -> tuple[Request, bool]:
        """The request, and whether it asks for a stream."""
        with self._pipeline.reading(exchange.caller):
            body, _ = parse(await exchange.body(), bodies.Create, bodies.UNSUPPORTED)
            return requests.request(body), body.stream
