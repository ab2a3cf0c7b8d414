"""Lets only a few streams write at once, in turn.

A message costs a router far more than a token does. So when it cannot send each token alone, streams wait here, and
their tokens gather into fewer messages. Otherwise they would wait in gRPC's one queue of completions, ahead of new
calls and health probes.
"""

import asyncio
from collections import deque
from collections.abc import Callable

_TURNS = 8
_LONGEST_TURN = 0.005  # seconds; a write that takes longer waits for its client, and others need not wait for that

Turn = Callable[[], None]


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Turn] = deque()
        self._writing: set[Turn] = set()
        self._overdue: set[Turn] = set()  # those that were writing at the last sweep
        self._sweeping = False

    def ask(self, turn: Turn) -> None:
        """Calls `turn`, at once if few others are writing."""
        if len(self._writing) < _TURNS:
            self._writing.add(turn)
            turn()
            return
        self._waiting.append(turn)
        if not self._sweeping:
            self._sweep()

    def done(self, turn: Turn) -> None:
        self._writing.discard(turn)
        self._overdue.discard(turn)
        self._hand_out()

    def _hand_out(self) -> None:
        while self._waiting and len(self._writing) < _TURNS:
            self._writing.add(turn := self._waiting.popleft())
            turn()

    def _sweep(self) -> None:
        self._writing -= self._overdue
        self._hand_out()
        self._sweeping = bool(self._waiting)
        self._overdue = set(self._writing) if self._sweeping else set()
        if self._sweeping:
            self._loop.call_later(_LONGEST_TURN / 2, self._sweep)
