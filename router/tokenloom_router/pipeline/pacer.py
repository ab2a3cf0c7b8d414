"""Lets only so many streams write in one pass of the event loop, in turn.

A message costs a router far more than a token does. So when it cannot send each token alone, streams wait here, and
their tokens gather into fewer messages. Between two passes the loop takes new calls, probes and the workers' tokens.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_AT_ONCE = 128  # while nobody waits. A write is cheapest right behind its token, whose stream is in the CPU's cache.
_FROM_THE_LINE = 8  # few, since reading a worker's next step takes several passes, and must not fall behind

Turn = Callable[[], None]


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Turn] = deque()
        self._room = _AT_ONCE  # in this pass. With less, the next pass is scheduled.

    def ask(self, turn: Turn, wakes_task: bool = False) -> None:
        """Calls `turn`, at once if this pass has room. One that wakes a task, as at an answer's end, takes far more."""
        if not self._room:
            self._waiting.append(turn)
            return
        if self._room == _AT_ONCE:
            self._loop.call_soon(self._next_pass)
        self._room = max(self._room - _AT_ONCE // _FROM_THE_LINE, 0) if wakes_task else self._room - 1
        turn()

    def _next_pass(self) -> None:
        if not self._waiting:
            self._room = _AT_ONCE
            return
        self._loop.call_soon(self._next_pass)
        for _ in range(min(len(self._waiting), _FROM_THE_LINE)):
            self._waiting.popleft()()
