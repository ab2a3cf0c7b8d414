"""A router's event loop: uvloop's, which takes all of gRPC's wake-ups at once.

gRPC's poller writes a byte to a socket for each operation that completes. Its reader handles every completion that is
there, but takes only one byte. The other bytes would each cost a pass of the loop, and once they fill the socket the
poller has to wait, with new calls and the workers' tokens behind it.
"""

import asyncio
import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import uvloop

_MOST_WAKE_UPS = 4096
_PERIOD, _MANY = 0.1, 300  # seconds, and the completions in one of them that make a router busy


class _Loop(uvloop.Loop):
    def add_reader(self, fd: Any, callback: Callable[..., Any], *args: Any) -> None:  # type: ignore[override]
        if isinstance(fd, socket.socket) and _is_grpcs_reader(callback):
            callback = _Completions(self, fd, callback).take
        super().add_reader(fd, callback, *args)


def _is_grpcs_reader(callback: object) -> bool:
    """If gRPC changes, the loop is only slower."""
    return isinstance(callback, partial) and getattr(callback.func, "__name__", "") == "_handle_events"


class _Completions:
    def __init__(self, loop: asyncio.AbstractEventLoop, wake_ups: socket.socket, reader: Callable[[], None]) -> None:
        self._loop, self._wake_ups, self._reader = loop, wake_ups, reader
        self._count = 0  # in this period
        self._busy = self._counting = False

    def take(self) -> None:
        if (waiting := len(self._wake_ups.recv(_MOST_WAKE_UPS, socket.MSG_PEEK))) > 1:
            self._wake_ups.recv(waiting - 1)
        self._count += waiting
        if not self._counting:
            self._counting = True
            self._loop.call_later(_PERIOD, self._end_period)
        self._reader()

    def _end_period(self) -> None:
        if self._busy != (busy := self._count >= _MANY):
            _let_poller_preempt(not busy)
        self._count, self._busy, self._counting = 0, busy, busy
        if busy:
            self._loop.call_later(_PERIOD, self._end_period)


def _let_poller_preempt(preempts: bool) -> None:
    """On the loop's core it would do so for each write. When there are few, that is how they complete soonest."""
    if sys.platform == "linux":
        for thread in threading.enumerate():
            if "_poll_wrapper" in thread.name and thread.native_id:
                with contextlib.suppress(OSError):  # a sandbox may forbid it
                    policy = os.SCHED_OTHER if preempts else os.SCHED_BATCH
                    os.sched_setscheduler(thread.native_id, policy, os.sched_param(0))


def run(main: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        runner.run(main)
