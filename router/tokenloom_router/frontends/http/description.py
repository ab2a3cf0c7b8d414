"""`/openapi.json` and `/version`."""

from collections.abc import Mapping
from functools import cached_property
from importlib.metadata import version

import msgspec

from tokenloom_router.frontends.http.app import Route
from tokenloom_router.frontends.http.exchange import Exchange
from tokenloom_router.frontends.http.json_body import Json

_RESPONSES = {
    "200": {"description": "JSON, or server-sent events if the request asks for a stream"},
    "default": {"description": "An error, in the form of the route's API"},
}


class DescriptionRoutes:
    def __init__(self, api: Mapping[str, Route]) -> None:
        self.table: Mapping[str, Route] = {
            "/openapi.json": Route("GET", self._openapi),
            "/version": Route("GET", self._version),
        }
        self._api = {**api, **self.table}

    async def _version(self, exchange: Exchange) -> None:
        await exchange.json({"version": version("tokenloom")})

    async def _openapi(self, exchange: Exchange) -> None:
        await exchange.json(self._document)

    @cached_property
    def _document(self) -> Json:
        """Its schemas come from the types that the routes parse their bodies with."""
        bodies = {path: route.body for path, route in self._api.items() if route.body}
        references, schemas = msgspec.json.schema_components(
            bodies.values(), ref_template="#/components/schemas/{name}"
        )
        by_path, paths = dict(zip(bodies, references, strict=True)), {}
        for path, route in self._api.items():
            operation: Json = {"responses": _RESPONSES}
            if path in by_path:
                operation["requestBody"] = {
                    "required": True,
                    "content": {"application/json": {"schema": by_path[path]}},
                }
            if path.endswith("/"):
                path += "{id}"
                operation["parameters"] = [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
            paths[path] = {route.method.lower(): operation}
        return {
            "openapi": "3.1.0",
            "info": {"title": "tokenloom", "version": version("tokenloom")},
            "paths": paths,
            "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
            "security": [{}, {"key": []}],
        }
