"""Asks the grammars of a step's draws which tokens they allow, while the forward pass runs.

A step does not wait for a slow mask. That draw is postponed, and is made again once its mask is ready.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent import futures

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.scheduling.plan import Guide, MaskPostponedError, SamplingMetadata

_PATIENCE = 0.01  # seconds that a step waits for one mask
_THREADS = 4  # one at a time, but for those that are still on a mask that an earlier step gave up on


class Masks:
    def __init__(self, vocabulary: int) -> None:
        self._width = 4 * -(-vocabulary // 32)  # bytes
        self._threads = futures.ThreadPoolExecutor(_THREADS, "masks")

    def start(self, draws: Sequence[SamplingMetadata]) -> "MaskJob":
        return MaskJob(draws, self._width, self._threads)


class MaskJob:
    def __init__(self, draws: Sequence[SamplingMetadata], width: int, threads: futures.Executor) -> None:
        self.postponed: list[int] = []  # the draws that got no mask, once the job has ended
        self._draws, self._width = draws, width
        self._masks: dict[int, bytes | None] = {}  # by draw
        self._lock = threading.Lock()
        self._working_on: Guide | None = None
        self._began, self._ended = 0.0, False
        self._future = threads.submit(self._work)

    def result(self) -> NDArray[np.int32]:
        """As `SamplingBatch.masks`. It waits for as long as masks keep coming."""
        asked = time.monotonic()
        while not self._future.done() and (left := max(asked, self._began) + _PATIENCE - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                self._future.exception(left)
        if self._future.done():
            self._future.result()
        self.end()
        free, rows = b"\xff" * self._width, bytearray()
        for mask in map(self._masks.get, range(len(self._draws))):
            rows += mask[: self._width].ljust(self._width, b"\0") if mask else free
        return np.frombuffer(rows, np.int32).reshape(len(self._draws), -1)

    def end(self) -> None:
        """The guides are the scheduler's again, but for one whose mask is being made."""
        with self._lock:
            if self._ended:
                return
            self._ended = True
            if self._working_on:
                self._working_on.lend(self._future)
        for index, draw in enumerate(self._draws):
            if draw.guide and index not in self._masks:
                draw.guide.postpone()
                self.postponed.append(index)

    def _work(self) -> None:
        for index, draw in enumerate(self._draws):
            if not draw.guide:
                continue
            with self._lock:
                if self._ended:
                    return
                self._working_on, self._began = draw.guide, time.monotonic()
            made = {}
            with contextlib.suppress(MaskPostponedError):
                made[index] = draw.guide.mask(draw.ahead, draw.may_stop)
            with self._lock:
                self._working_on = None
                if not self._ended:
                    self._masks |= made
