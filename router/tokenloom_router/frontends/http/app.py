"""The ASGI application: metrics and health for anyone, and the API for those whom gRPC would serve."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, make_wsgi_app

from tokenloom.errors import UnavailableError, quote
from tokenloom_router.frontends.grpc.calls import for_client
from tokenloom_router.frontends.http.exchange import (
    ErrorShape,
    Exchange,
    Headers,
    HttpError,
    Receive,
    Send,
    Uploads,
    openai_error,
)
from tokenloom_router.frontends.http.origins import Origins
from tokenloom_router.keys import ApiKeys
from tokenloom_router.metrics import RouterMetrics


class Route(NamedTuple):
    method: str
    handler: Callable[[Exchange], Awaitable[None]]
    error_shape: ErrorShape = openai_error
    body: type | None = None  # what it parses, for /openapi.json


class App:
    def __init__(
        self, api: Mapping[str, Route], metrics: RouterMetrics, keys: ApiKeys, origins: Origins, needs_tls: bool
    ) -> None:
        """`api` is by path. One that ends in a slash takes all that starts with it."""
        self.ready = False  # what /health says
        self.draining = False  # each response then asks its client to reconnect
        self.closed = False  # the API then takes nothing new
        self.busy = 0  # requests to the API
        self._open: Mapping[str, Route] = {
            "/metrics": Route("GET", self._metrics),
            "/health": Route("GET", self._health),
        }
        self._routes = {**api, **self._open}
        self._needs_tls = needs_tls
        self._uploads = Uploads()
        self._router_metrics = metrics
        self._keys = keys
        self._origins = origins
        self._scrapes = ThreadPoolExecutor(4)  # of their own, since one may wait for a worker

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._uploads)
        exchange.keep_alive = not self.draining
        exchange.cors_headers = self._origins.cors_headers(exchange)
        connection, task = exchange.connection, asyncio.current_task()
        if connection.lost:
            return
        connection.handler = task
        try:
            await self._answer(exchange)
        except asyncio.CancelledError:
            if not connection.lost:
                raise
        finally:
            if connection.handler is task:
                connection.handler = None

    async def _answer(self, exchange: Exchange) -> None:
        counts = exchange.path not in self._open
        self.busy += counts
        try:
            await self._handler(exchange)(exchange)
        except Exception as error:
            route = self._routes.get(exchange.path)
            await exchange.fail(for_client(error), route.error_shape if route else openai_error)
        finally:
            self.busy -= counts

    def _handler(self, exchange: Exchange) -> Callable[[Exchange], Awaitable[None]]:
        path, routes = exchange.path, self._routes
        if exchange.method == "OPTIONS" and "access-control-request-method" in exchange.headers:
            return self._origins.preflight
        if not (self._keys.required and self._keys.find(exchange.caller.api_key)):  # a page cannot borrow a key
            self._origins.check(exchange)
        if path not in self._open:
            if self._needs_tls and not exchange.secure:
                raise HttpError(403, "this server takes requests over TLS only; use https://")
            if self.closed:
                raise UnavailableError("this router is shutting down")
        key = (
            path if path in routes else next((each for each in routes if path.startswith(each) and each[-1] == "/"), "")
        )
        if not key:
            raise HttpError(404, f"there is no {quote(path)}; the paths are {', '.join(routes)}")
        method, handler, *_ = routes[key]
        if exchange.method != method and (exchange.method, method) != ("HEAD", "GET"):
            raise HttpError(405, f"{key} takes {method}, not {exchange.method}", [(b"allow", method.encode())])
        return handler

    async def _health(self, exchange: Exchange) -> None:
        if not self.ready:
            raise UnavailableError("this router is shutting down" if self.draining else "there is no ready worker")
        await exchange.json({"status": "ok"})

    async def _metrics(self, exchange: Exchange) -> None:
        registry = await self._router_metrics.seen_by(self._keys.find(exchange.caller.api_key))
        body, headers = await asyncio.get_running_loop().run_in_executor(
            self._scrapes, self._scrape, exchange, registry
        )
        await exchange.respond(200, body, headers)

    def _scrape(self, exchange: Exchange, registry: CollectorRegistry) -> tuple[bytes, Headers]:
        """The library's ASGI application would collect on the event loop."""
        headers: list[tuple[str, str]] = []
        request = {
            "REQUEST_METHOD": "GET",
            "PATH_INFO": exchange.path,
            "QUERY_STRING": exchange.query,
            "HTTP_ACCEPT": exchange.headers.get("accept"),
            "HTTP_ACCEPT_ENCODING": exchange.headers.get("accept-encoding"),
        }
        body = b"".join(make_wsgi_app(registry)(request, lambda _, given: headers.extend(given)))
        return body, [(name.encode(), value.encode()) for name, value in headers]
