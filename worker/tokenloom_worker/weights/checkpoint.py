"""Where a model's tensors come from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str  # torch's name, for the types that can be loaded

    @property
    def is_float(self) -> bool:
        return self.dtype in ("bfloat16", "float16", "float32")


Shapes = Mapping[str, tuple[int, ...] | TensorInfo]  # a bare shape is that of 16- or 32-bit floats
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

    def info(self, name: str) -> TensorInfo | None: ...

    def expect(self, shapes: Shapes) -> None:
        """Reports every missing or misshapen tensor at once, before any is read."""

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        """Reads no more than these regions. A result may be a view of the file; copy what is to be kept."""


def read_floats(checkpoint: Checkpoint, module: str, transposed: bool, rows: slice, columns: slice) -> Tensor:
    """A region of an unquantized weight, as [outputs, inputs] in float32."""
    [stored] = checkpoint.read(f"{module}.weight", [(columns, rows) if transposed else (rows, columns)])
    return (stored.t() if transposed else stored).to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def stores_matrix(checkpoint: Checkpoint, module: str) -> bool:
    return any(f"{module}.{kind}" in checkpoint for kind in ("weight", "qweight", "weight_packed"))


def tied_name(checkpoint: Checkpoint, module: str, tied: Sequence[str]) -> str:
    """The module that holds this one's matrix. Of modules that share one, a saver may keep any."""
    return next((name for name in (module, *tied) if module in tied and stores_matrix(checkpoint, name)), module)
