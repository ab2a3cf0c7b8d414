"""Transfers that wait, which any torch device can do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.ops.device import DeviceLostError


@dataclass(frozen=True)
class BlockingQueue:
    place: torch.device
    depth: int = 1

    def upload(self, values: NDArray[np.int32], into: Tensor) -> None:
        if into.is_cpu:
            into.numpy()[:] = values  # quicker than torch's copy
        else:
            into.copy_(torch.from_numpy(values).to(self.place))

    def download(self, tensor: Tensor) -> Callable[[], NDArray[np.int32]]:
        values = tensor.numpy().copy() if tensor.is_cpu else tensor.to("cpu").numpy()
        return lambda: values

    def host_rows(self, count: int, width: int) -> Sequence[Tensor]:
        return torch.empty((count, width), dtype=torch.int64).unbind()

    def aside(self, work: Callable[[], None]) -> Callable[[], None]:
        work()
        return lambda: None

    def wait(self) -> None:
        try:
            torch.zeros(1, device=self.place).cpu()
        except RuntimeError as error:
            raise DeviceLostError(f"{self.place} has failed: {error}") from error
