"""A router's event loop: uvloop's, which takes all of gRPC's wake-ups at once.

gRPC's poller writes a byte to a socket for each operation that completes. Its reader handles every completion that is
there, but takes only one byte. The other bytes would each cost a pass of the loop, and once they fill the socket the
poller has to wait, with new calls and the workers' tokens behind it.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import uvloop

_MOST_WAKE_UPS = 4096


class _Loop(uvloop.Loop):
    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        if isinstance(fd, socket.socket) and _is_grpcs_reader(callback):
            callback = partial(_skip_wake_ups, fd, callback)
        super().add_reader(fd, callback, *args)


def _is_grpcs_reader(callback: object) -> bool:
    """If gRPC changes, the loop is only slower."""
    return isinstance(callback, partial) and getattr(callback.func, "__name__", "") == "_handle_events"


def _skip_wake_ups(wake_ups: socket.socket, reader: Callable[[], None]) -> None:
    if (waiting := len(wake_ups.recv(_MOST_WAKE_UPS, socket.MSG_PEEK))) > 1:
        wake_ups.recv(waiting - 1)
    reader()


def run(main: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        runner.run(main)
