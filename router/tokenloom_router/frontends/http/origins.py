"""Which web pages may call the HTTP port, and the CORS headers that tell a browser so.

A browser runs any page that its user opens, and lets that page send requests to addresses that only the user can reach,
such as loopback. So being able to connect shows nothing about a request that comes from a page.
"""

import re
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from tokenloom.errors import quote
from tokenloom_router.frontends.http.exchange import Exchange, Headers, HttpError

_EXPOSED = b"x-request-id, retry-after, retry-after-ms, x-should-retry"
_PREFLIGHT_SECONDS = b"600"
# Addresses, names without a dot, and names that public DNS does not have, such as host.docker.internal.
_PRIVATE_HOST = re.compile(r"[\d.]+|[^.]*|.*:.*|.*\.(localhost|local|localdomain|internal)")


class Origins:
    def __init__(self, allowed: Collection[str], loopback: bool) -> None:
        self._allowed = allowed
        self._loopback = loopback
        self._own_hosts = {socket.gethostname().lower(), *(urlsplit(origin).hostname for origin in allowed)}

    def cors_headers(self, exchange: Exchange) -> Headers:
        """For every response, so that a page can read errors too."""
        origin = exchange.headers.get("origin")
        if origin is None or not self._allows(origin):
            return ()
        return (
            (b"access-control-allow-origin", origin.encode("latin-1")),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        )

    def check(self, exchange: Exchange) -> None:
        """Refuses a request from a page that is not allowed. Desktop apps have origins of other schemes, and pass."""
        origin = exchange.headers.get("origin", "")
        if origin.lower().startswith(("http:", "https:", "null")) and not self._allows(origin):
            raise HttpError(403, f"the origin {quote(origin)} may not call this server; add it to --allowed-origins")
        if self._is_rebound(exchange):
            own = quote(f"http://{exchange.headers['host']}")
            raise HttpError(
                403,
                f"call this server as localhost, or add {own} to --allowed-origins",
            )

    async def preflight(self, exchange: Exchange) -> None:
        if not self._allows(exchange.headers.get("origin", "")):
            raise HttpError(403, "this origin may not call this server; add it to --allowed-origins")
        asked = exchange.headers.get("access-control-request-headers", "")
        headers = [
            (b"access-control-allow-methods", b"GET, POST"),
            (b"access-control-allow-headers", asked.encode("latin-1")),
            (b"access-control-allow-private-network", b"true"),
            (b"access-control-max-age", _PREFLIGHT_SECONDS),
        ]
        await exchange.respond(200, b"", headers)

    def _allows(self, origin: str) -> bool:
        return "*" in self._allowed or origin.lower() in self._allowed

    def _is_rebound(self, exchange: Exchange) -> bool:
        """DNS rebinding: a page points its own name at loopback, and the browser then sends its GETs with no origin.

        Such a request names this very port. One through a reverse proxy names the proxy's.
        """
        if not self._loopback or exchange.secure or "*" in self._allowed:
            return False
        host, port = exchange.headers.get("host", "").lower(), "80"
        if match := re.fullmatch(r"(.*):(\d+)", host):
            host, port = match.groups()
        return port == str(exchange.port) and host not in self._own_hosts and not _PRIVATE_HOST.fullmatch(host)
