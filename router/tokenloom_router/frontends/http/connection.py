"""One HTTP connection: uvicorn's, with bounds on what a client can hold, and a request that ends when it does."""

import asyncio
import re

from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

_MAX_HEAD_BYTES = 64 << 10
# Java's client offers HTTP/2 on every request, and the parser would then skip the body.
_UPGRADE = re.compile(rb"\r\nupgrade:[^\r\n]*", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    def __init__(self, config: Config, state: ServerState, patience: float) -> None:
        """A client has `patience` seconds to send a request, and to make room for a write."""
        super().__init__(config, state, {"connection": self})
        self.lost = False
        self.handler: asyncio.Task[object] | None = None  # cancelled if the connection is lost
        self._patience = patience
        self._in_body = False
        self._head_bytes = 0  # since the last head or piece of a body, so that trailers count too
        self._request_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost = True
        self.app_state.clear()
        for waiting in (self.handler, self._request_timer, self._write_timer):
            if waiting:
                waiting.cancel()

    def data_received(self, data: bytes) -> None:
        self._await_request()
        self._head_bytes += len(data)
        if not self._in_body:
            head, blank, rest = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"", head) + blank + rest
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are longer than {_MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._in_body, self._head_bytes = True, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body = False
        if self._request_timer:
            self._request_timer.cancel()
            self._request_timer = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self._write_timer or self.loop.call_later(self._patience, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()
            self._write_timer = None

    def has_room(self) -> bool:
        return not (self.flow.write_paused or self.transport.is_closing())

    def write_chunk(self, body: bytes) -> None:
        """More of a streamed response that has begun, if there is room. Unlike ASGI's `send`, it needs no task."""
        if body:  # an empty chunk would end the response
            self.transport.write(b"%x\r\n%b\r\n" % (len(body), body))

    def _await_request(self) -> None:
        self._request_timer = self._request_timer or self.loop.call_later(self._patience, self._request_overdue)

    def _request_overdue(self) -> None:
        self._request_timer = None
        if self._in_body or not self.handler:
            self.transport.abort()
