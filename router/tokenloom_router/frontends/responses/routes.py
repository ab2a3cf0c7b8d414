"""The paths of OpenAI's Responses API."""

from collections.abc import Mapping

from tokenloom.errors import NotFoundError, TokenloomError
from tokenloom.protocol.request import Request
from tokenloom_router.frontends.http.app import Route
from tokenloom_router.frontends.http.exchange import Exchange
from tokenloom_router.frontends.http.json_body import parse
from tokenloom_router.frontends.responses import bodies, requests
from tokenloom_router.frontends.responses.reply import ResponseReply, with_own_param
from tokenloom_router.frontends.responses.tools import Toolbox
from tokenloom_router.pipeline.pipeline import Pipeline


class ResponsesRoutes:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.table: Mapping[str, Route] = {
            "/v1/responses": Route("POST", self._create, body=bodies.Create),
            "/v1/responses/input_tokens": Route("POST", self._count, body=bodies.Create),
            "/v1/responses/": Route("GET", self._stored),
        }

    async def _create(self, exchange: Exchange) -> None:
        await ResponseReply(self._pipeline, exchange, *await self._read(exchange)).send()

    async def _count(self, exchange: Exchange) -> None:
        request, _, _ = await self._read(exchange)
        try:
            ids = await self._pipeline.tokenize(request, exchange.caller)
        except TokenloomError as error:
            raise with_own_param(error) from None
        await exchange.json({"object": "response.input_tokens", "input_tokens": len(ids)})

    async def _stored(self, exchange: Exchange) -> None:
        with self._pipeline.reading(exchange.caller):
            raise NotFoundError(requests.STATELESS)

    async def _read(self, exchange: Exchange) -> tuple[Request, bodies.Create, Toolbox]:
        with self._pipeline.reading(exchange.caller):
            body, _ = parse(await exchange.body(), bodies.Create, bodies.UNSUPPORTED)
            toolbox = Toolbox(body.tools)
            return requests.request(body, toolbox), body, toolbox
