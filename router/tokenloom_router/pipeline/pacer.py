"""Lets only so many streams write in one pass of the event loop, in turn.

A message costs a router far more than a token does. So when it cannot send each token alone, streams wait here, and
their tokens gather into fewer messages. Between two passes the loop takes new calls, probes and the workers' tokens.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_TURNS = 32  # about two milliseconds of writing

Turn = Callable[[], None]


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Turn] = deque()
        self._taken = 0  # turns in this pass

    def ask(self, turn: Turn) -> None:
        """Calls `turn`, at once if this pass has room."""
        if self._taken == _TURNS:
            self._waiting.append(turn)
            return
        if not self._taken:
            self._loop.call_soon(self._next_pass)
        self._taken += 1
        turn()

    def _next_pass(self) -> None:
        self._taken = min(len(self._waiting), _TURNS)
        if self._taken:
            self._loop.call_soon(self._next_pass)
        for _ in range(self._taken):
            self._waiting.popleft()()
