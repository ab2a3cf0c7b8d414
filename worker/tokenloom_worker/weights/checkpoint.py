"""Where a model's tensors come from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]
Region = tuple[slice, ...]  # one for each leading dimension


class Checkpoint(Protocol):
    """Tensors are named without the model's own prefix, which checkpoints may or may not have."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def paths(self) -> Sequence[Path]:
        """Of its files, if it has any."""

    @property
    def checksums(self) -> Mapping[str, int]:
        """Of each region read so far. They do not depend on how the tensors are spread over files."""

    def __contains__(self, name: str) -> bool: ...

    def expect(self, shapes: Shapes) -> None:
        """Reports every missing or misshapen tensor at once, before any is read."""

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        """Reads no more than these regions. A result may be a view of the file; copy what is to be kept."""
