"""Point-to-point messages between ranks. A sender does not wait for its receiver, and nothing is pickled."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

_HEADER = 8  # arrays in a message, at most


class Channel:
    def __init__(self, group: dist.ProcessGroup, backlog: int) -> None:
        """A sender waits once `backlog` later tensors for the same rank are on their way."""
        self._group = group
        self._backlog = backlog
        self._sent: defaultdict[int, deque[tuple[dist.Work | None, Tensor]]] = defaultdict(deque)

    def send(self, tensor: Tensor, rank: int) -> None:
        """The tensor must not change afterwards."""
        sent = self._sent[rank]
        sent.append((dist.isend(tensor, rank, self._group), tensor))
        if len(sent) > self._backlog and (work := sent.popleft()[0]):
            work.wait()

    def receive(self, into: Tensor, rank: int) -> Callable[[], Tensor]:
        """Returns a function that waits for it."""
        work = dist.irecv(into, rank, self._group)

        def received() -> Tensor:
            if work:
                work.wait()
            return into

        return received

    def send_arrays(self, arrays: Sequence[NDArray[Any]], ranks: Iterable[int]) -> None:
        sizes = torch.tensor([array.nbytes for array in arrays] + [0] * (_HEADER - len(arrays)))
        joined = torch.frombuffer(bytearray().join(array.tobytes() for array in arrays), dtype=torch.uint8)
        for rank in ranks:
            self.send(sizes, rank)
            self.send(joined, rank)

    def receive_arrays(self, dtypes: Sequence[type], rank: int) -> list[NDArray[Any]]:
        """They arrive flat."""
        sizes = self.receive(torch.empty(_HEADER, dtype=torch.int64), rank)().tolist()[: len(dtypes)]
        parts = self.receive(torch.empty(sum(sizes), dtype=torch.uint8), rank)().split(sizes)
        return [np.frombuffer(part.numpy(), dtype).copy() for part, dtype in zip(parts, dtypes, strict=True)]
