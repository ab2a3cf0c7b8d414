"""Asks the grammars of a step's draws which tokens they allow, while the forward pass runs."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from tokenloom_worker.scheduling.plan import Draw


class Masks:
    def __init__(self, vocabulary: int) -> None:
        self._width = 4 * -(-vocabulary // 32)  # bytes
        self._thread = ThreadPoolExecutor(1, "masks")

    def start(self, draws: Sequence[Draw]) -> Future[NDArray[np.int32]]:
        return self._thread.submit(self.compute, draws)

    def compute(self, draws: Sequence[Draw]) -> NDArray[np.int32]:
        """As `SamplingBatch.masks`."""
        free, rows = b"\xff" * self._width, bytearray()
        for draw in draws:
            mask = draw.guide and draw.guide.mask(draw.ahead, draw.may_stop)
            rows += mask[: self._width].ljust(self._width, b"\0") if mask else free
        return np.frombuffer(rows, np.int32).reshape(len(draws), -1)
