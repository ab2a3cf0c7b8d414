"""Reads many gRPC streams over one HTTP/2 connection, for a small part of grpcio's CPU time.

grpcio takes about as long to read a message as a router takes to write it, so it would be measuring itself.
This client never decodes a header: a stream that ends, for any reason, is only counted.
"""

import asyncio
import struct
from collections.abc import Callable
from typing import cast

from tokenloom.v1.inference_pb2 import GenerateRequest, GenerateResponse

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE = 4
_FIRST_WINDOW, _WIDEST_WINDOW = 65_535, (1 << 31) - 1
_FRAME = struct.Struct(">IBI")  # length and type, flags, stream
_MESSAGE = struct.Struct(">BI")  # compressed, length
_CALL = {
    b":method": b"POST",
    b":scheme": b"http",
    b":path": b"/tokenloom.v1.Inference/StreamGenerate",
    b":authority": b"localhost",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}
_CALL_HEADERS = b"".join(bytes([0, len(name), *name, len(value), *value]) for name, value in _CALL.items())


class LightClient(asyncio.Protocol):
    """For requests that together fit HTTP/2's first window, and answers of under 2 GiB in all."""

    def __init__(self) -> None:
        self.ended = 0
        self._streams: dict[int, tuple[bytearray, Callable[[GenerateResponse], None]]] = {}
        self._next_stream = 1
        self._window = _FIRST_WINDOW
        self._unread = b""

    def stream(self, request: GenerateRequest, on_response: Callable[[GenerateResponse], None]) -> None:
        body = _MESSAGE.pack(0, request.ByteSize()) + request.SerializeToString()
        self._window -= len(body)
        if self._window < 0:
            raise ValueError("too many requests for one connection")
        self._streams[self._next_stream] = (bytearray(), on_response)
        self._send(_HEADERS, _END_HEADERS, self._next_stream, _CALL_HEADERS)
        self._send(_DATA, _END_STREAM, self._next_stream, body)
        self._next_stream += 2

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WIDEST_WINDOW))
        self._send(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _WIDEST_WINDOW - _FIRST_WINDOW))

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended += len(self._streams)

    def data_received(self, data: bytes) -> None:
        data, start = self._unread + data, 0
        while start + _FRAME.size <= len(data):
            head, flags, stream = _FRAME.unpack_from(data, start)
            end = start + _FRAME.size + (head >> 8)
            if end > len(data):
                break
            self._take(head & 0xFF, flags, stream, data[start + _FRAME.size : end])
            start = end
        self._unread = data[start:]

    def _take(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            unread, on_response = self._streams[stream]
            unread += payload
            while len(unread) >= _MESSAGE.size:
                end = _MESSAGE.size + _MESSAGE.unpack_from(unread)[1]
                if end > len(unread):
                    break
                on_response(GenerateResponse.FromString(bytes(unread[_MESSAGE.size : end])))
                del unread[:end]
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._send(kind, _ACK, 0, payload if kind == _PING else b"")
        elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
            self.ended += bool(self._streams.pop(stream, None))

    def _send(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        self._transport.write(_FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload)
