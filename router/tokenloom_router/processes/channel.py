"""Calls between two processes of one router, over a socket pair that only they hold. They arrive in order."""

import asyncio
import inspect
import itertools
import logging
import pickle
import struct
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, cast

from tokenloom.errors import InternalError, RouterShutDownError, TokenloomError

log = logging.getLogger(__name__)

Handler = Callable[..., Any]  # it may return an awaitable

_LENGTH = struct.Struct("<I")
_ANSWER, _ERROR, _HEARTBEAT = "answer", "error", "heartbeat"  # in place of a topic
_HEARTBEATS = 20  # that may be missed in a row


class Channel(asyncio.Protocol):
    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        """`handlers` take the other side's calls, by topic."""
        self._loop = asyncio.get_running_loop()
        self._handlers = handlers
        self._closed = asyncio.Event()
        self._unread = bytearray()
        self._numbers = itertools.count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._missed = 0

    def tell(self, topic: str, *arguments: object) -> None:
        self._send(topic, 0, arguments)

    async def ask(self, topic: str, *arguments: object) -> Any:
        """Raises the handler's error, if it has one."""
        if self._closed.is_set():
            raise _shut_down()
        number = next(self._numbers)
        answer = self._asked[number] = self._loop.create_future()
        self._send(topic, number, arguments)
        try:
            return await answer
        finally:
            del self._asked[number], answer  # an error's traceback would tie it into a cycle

    async def watch(self, patience: float) -> bool:
        """Returns True once the other side has closed, and False once it has been silent for `patience` seconds.

        It counts heartbeats and not seconds, so that a pause of the whole machine is not blamed on the other side.
        """
        while self._missed < _HEARTBEATS:
            self._missed += 1
            self.tell(_HEARTBEAT)
            try:
                return await asyncio.wait_for(self._closed.wait(), patience / _HEARTBEATS)
            except TimeoutError:
                continue
        return False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed.set()
        for number in self._asked:
            self._take(_ERROR, number, _shut_down())

    def data_received(self, data: bytes) -> None:
        self._missed = 0
        self._unread += data
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if end > len(self._unread):
                return
            message = pickle.loads(self._unread[_LENGTH.size : end])
            del self._unread[:end]
            self._take(*message)

    def _take(self, topic: str, number: int, value: Any) -> None:
        if topic in (_ANSWER, _ERROR):
            if (answer := self._asked.get(number)) and not answer.done():
                (answer.set_result if topic == _ANSWER else answer.set_exception)(value)
        elif topic != _HEARTBEAT:
            try:
                result = self._handlers[topic](*value)
            except Exception as error:
                return self._fail(number, error)
            if inspect.isawaitable(result):
                self._answering.add(task := self._loop.create_task(self._answer_later(number, result)))
                task.add_done_callback(self._answering.discard)
            elif number:
                self._send(_ANSWER, number, result)
        return None

    async def _answer_later(self, number: int, result: Awaitable[object]) -> None:
        try:
            self._send(_ANSWER, number, await result)
        except Exception as error:
            self._fail(number, error)

    def _fail(self, number: int, error: Exception) -> None:
        if not isinstance(error, TokenloomError):
            log.error("a call from another process failed", exc_info=error)
            error = InternalError("the router failed; its log has the details")
        self._send(_ERROR, number, error)

    def _send(self, topic: str, number: int, value: object) -> None:
        if not self._transport.is_closing():
            message = pickle.dumps((topic, number, value))
            self._transport.write(_LENGTH.pack(len(message)) + message)


def _shut_down() -> RouterShutDownError:
    return RouterShutDownError("this router is shutting down")
