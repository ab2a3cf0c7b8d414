"""One HTTP request and its response, as a route sees them."""

import math
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenloom.errors import InvalidArgumentError, ResourceExhaustedError, TokenloomError
from tokenloom.protocol.request import Caller
from tokenloom.protocol.transport import MAX_REQUEST_BYTES, status_details
from tokenloom_router.frontends.http.connection import Connection
from tokenloom_router.frontends.http.json_body import Json
from tokenloom_router.pipeline.validate import MAX_LABEL_CHARACTERS

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]
ErrorShape = Callable[[TokenloomError, int], Json]  # the body for an error and its HTTP status

_MAX_UPLOADS = 16 * MAX_REQUEST_BYTES
_SMALL_BODY = 64 << 10  # always taken, as a connection may buffer that much anyway
_JSON = (b"content-type", b"application/json")
# The last keeps nginx from holding events back.
_EVENTS = ((b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))
_SERVER_ERROR = (500, "server_error")
_STATUSES = {
    "INVALID_ARGUMENT": (400, "invalid_request_error"),
    "UNAUTHENTICATED": (401, "authentication_error"),
    "NOT_FOUND": (404, "not_found_error"),
    "RESOURCE_EXHAUSTED": (429, "rate_limit_error"),
    "UNAVAILABLE": (503, "server_error"),
    "DEADLINE_EXCEEDED": (504, "server_error"),
}


class HttpError(InvalidArgumentError):
    """A refusal for which HTTP has a status of its own."""

    def __init__(self, http_status: int, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.http_status = http_status
        self.headers = headers


def http_status(error: TokenloomError) -> int:
    return error.http_status if isinstance(error, HttpError) else _STATUSES.get(error.status, _SERVER_ERROR)[0]


def openai_error(error: TokenloomError, status: int) -> Json:
    kind = _STATUSES.get(error.status, _SERVER_ERROR)[1]
    return {"error": {"message": status_details(error), "type": kind, "param": error.param, "code": error.code}}


def encode_events(values: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(value) for value in values])


def encode_named_events(values: Iterable[Json]) -> bytes:
    return b"".join(
        [b"event: %b\ndata: %b\n\n" % (each["type"].encode(), msgspec.json.encode(each)) for each in values]
    )


@dataclass
class Uploads:
    """What all unfinished bodies hold. They come before the queue, which bounds the rest."""

    size: int = 0


class Exchange:
    def __init__(self, scope: Mapping[str, Any], receive: Receive, send: Send, uploads: Uploads) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: str = scope["query_string"].decode("latin-1")
        self.secure: bool = scope["scheme"] == "https"
        self.port: int = scope["server"][1]
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self.connection: Connection = scope["state"]["connection"]
        self.keep_alive = True
        self.cors_headers: Headers = ()
        self._receive = receive
        self._send = send
        self._uploads = uploads
        self._streaming = False
        request_id = self.headers.get("x-request-id", "")[:MAX_LABEL_CHARACTERS] or random.randbytes(16).hex()
        self.caller = Caller.from_headers(self.headers | {"x-request-id": request_id})

    async def body(self) -> bytes:
        too_long = HttpError(413, f"the body is longer than {MAX_REQUEST_BYTES} bytes")
        if int(self.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            raise too_long
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            raise HttpError(415, "the body is compressed; send it as it is")
        body, more = bytearray(), True
        try:
            while more:
                message = await self._receive()
                piece, more = message.get("body", b""), message.get("more_body", False)
                body += piece
                self._uploads.size += len(piece)
                if len(body) > MAX_REQUEST_BYTES:
                    raise too_long
                if len(body) > _SMALL_BODY and self._uploads.size > _MAX_UPLOADS:
                    raise ResourceExhaustedError("too many large bodies are arriving at once; retry in 1 s", 1.0)
        finally:
            self._uploads.size -= len(body)
        self.connection.flow.resume_reading()  # a long body pauses it, and only reading shows that a client has left
        return bytes(body)

    async def respond(self, code: int, body: bytes, headers: Headers) -> None:
        await self._start(code, [*headers, (b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body})

    async def json(self, value: object, code: int = 200, headers: Headers = ()) -> None:
        await self.respond(code, msgspec.json.encode(value), [_JSON, *headers])

    async def events(self, values: Sequence[object], last: bool = False) -> None:
        """Server-sent events. The first call sends the status, so an earlier error has its own."""
        body = encode_events(values)
        await self._stream(body + b"data: [DONE]\n\n" if last else body, last)

    async def named_events(self, values: Iterable[Json], last: bool = False) -> None:
        """Like `events`, but each is named by its `type`, and nothing marks the end."""
        await self._stream(encode_named_events(values), last)

    async def fail(self, error: TokenloomError, shape: ErrorShape) -> None:
        code, headers = http_status(error), []
        if isinstance(error, HttpError):
            headers = list(error.headers)
        elif isinstance(error, ResourceExhaustedError) and error.retry_after:
            headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
            headers.append((b"retry-after-ms", b"%d" % round(error.retry_after * 1000)))
        elif isinstance(error, ResourceExhaustedError):
            headers.append((b"x-should-retry", b"false"))
        elif code == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        body = shape(error, code)
        await (self.events([body], last=True) if self._streaming else self.json(body, code, headers))

    async def _stream(self, body: bytes, last: bool) -> None:
        if not self._streaming:
            self._streaming = True
            await self._start(200, _EVENTS)
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _start(self, code: int, headers: Headers) -> None:
        headers = [*headers, *self.cors_headers, (b"x-request-id", self.caller.request_id.encode("latin-1"))]
        if not self.keep_alive:
            headers.append((b"connection", b"close"))
        await self._send({"type": "http.response.start", "status": code, "headers": headers})
