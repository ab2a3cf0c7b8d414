"""Ends the wait for a client that does not read, which would otherwise keep its place in the queue for ever."""

import asyncio
from typing import Self

from tokenloom.errors import ResourceExhaustedError


class ReaderClock:
    """Like `asyncio.timeout`, but it is started later, and may be started after its block has ended, to no effect."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._task = asyncio.current_task()
        self._timer: asyncio.TimerHandle | None = None
        self._expired = False

    def start(self) -> None:
        if self._task and not self._timer:
            self._timer = self._task.get_loop().call_later(self._seconds, self._expire, self._task)

    def pause(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        task, self._task = self._task, None
        if self._timer:
            self._timer.cancel()
        if self._expired and task and not task.uncancel():
            raise ResourceExhaustedError(f"the client did not read its answer for {self._seconds:g} s") from None

    def _expire(self, task: asyncio.Task[object]) -> None:
        self._expired = True
        task.cancel()
