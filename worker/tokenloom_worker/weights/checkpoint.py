"""Where a model's tensors come from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Outline:
    shape: tuple[int, ...]
    dtype: str  # torch's name, for the types that can be loaded

    @property
    def is_float(self) -> bool:
        return self.dtype in ("bfloat16", "float16", "float32")


Shapes = Mapping[str, tuple[int, ...] | Outline]  # a bare shape is that of 16- or 32-bit floats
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

    def __iter__(self) -> Iterator[str]: ...

    def outline(self, name: str) -> Outline | None: ...

    def expect(self, shapes: Shapes) -> None:
        """Reports every missing or misshapen tensor at once, before any is read."""

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        """Reads no more than these regions. A result may be a view of the file; copy what is to be kept."""
