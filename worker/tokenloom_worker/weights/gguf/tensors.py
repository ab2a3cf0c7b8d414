"""A GGUF model's tensors as a `Checkpoint`. `models/gguf_names.py` says which rows make up each of a family's."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.weights.checkpoint import Region, TensorInfo
from tokenloom_worker.weights.containers.gguf_file import GgufTensor, RandomAccess
from tokenloom_worker.weights.formats.dense import scratch
from tokenloom_worker.weights.formats.gguf import keeps_blocks
from tokenloom_worker.weights.stored import StoredCheckpoint

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Run:
    """Consecutive values of a tensor, as a matrix."""

    tensor: GgufTensor
    start: int
    rows: int
    depth: int
    transposed: bool = False  # the values are [depth, rows]

    def blocks(self, rows: np.ndarray) -> np.ndarray:
        first, stop = int(rows.min()), int(rows.max()) + 1
        stored = self.tensor.read(self.start + first * self.depth, self.start + stop * self.depth)
        selected: np.ndarray = stored.reshape(stop - first, -1)[rows - first]
        return selected

    def values(self, rows: np.ndarray) -> Tensor:
        if self.transposed:
            return Run(self.tensor, self.start, self.depth, self.rows).values(np.arange(self.depth)).T[rows]
        if self.tensor.type in FLOATS:
            return torch.from_numpy(self.blocks(rows)).view(FLOATS[self.tensor.type])
        try:
            return torch.from_numpy(self.tensor.dequantize(self.blocks(rows)))
        except NotImplementedError:
            raise StartupError(
                f"{self.tensor.file.name} stores {self.tensor.name} in {self.tensor.type}, which is no type for weights"
            ) from None


@dataclass(frozen=True)
class View:
    """One of a family's tensors: some rows of a stack of runs."""

    shape: tuple[int, ...]  # as the family has it
    runs: Sequence[Run]
    rows: range | np.ndarray
    is_matrix: bool = False  # of a linear layer or a table, which may stay quantized
    transposed: bool = False  # in floats, the family has it as [inputs, outputs]
    input_order: tuple[int, ...] = ()  # its inputs lie in so many equal parts, and this is where each is stored
    restore: Callable[[Tensor], Tensor] | None = None  # undoes what the converter did to its values

    @cached_property
    def types(self) -> list[str]:
        return sorted({run.tensor.type for run, _, _ in self._places(slice(None))})

    @cached_property
    def block_type(self) -> str | None:
        """The type that it is multiplied in, or None if it is read as floats."""
        whole = self.is_matrix and len(self.types) == 1 and not any(run.transposed for run in self.runs)
        part = self.runs[0].depth // len(self.input_order) if self.input_order else None
        return self.types[0] if whole and keeps_blocks(self.types[0], part) else None

    @property
    def is_widened(self) -> bool:
        return not self.block_type and not set(self.types) <= FLOATS.keys()

    def info(self, wide: torch.dtype) -> TensorInfo:
        """`wide` is for the values of a quantized matrix."""
        if self.block_type:
            run = next(self._places(slice(None)))[0]
            return TensorInfo((len(self.rows), run.tensor.bytes_of(run.depth)), "uint8")
        dtype = FLOATS.get(self.types[0], wide) if len(self.types) == 1 else wide
        return TensorInfo(self.shape, str(dtype if self.is_matrix else torch.float32).removeprefix("torch."))

    def read(self, region: Region, wide: torch.dtype) -> Tensor:
        info, (rows, columns) = self.info(wide), (*region, slice(None), slice(None))[:2]
        if not self.is_matrix:
            values = self._gather(slice(None), self.runs[0].depth, torch.float32).view(self.shape)
            return (self.restore(values) if self.restore else values)[region]
        if self.block_type:
            return self._gather(rows, info.shape[1], torch.uint8)[:, columns]
        rows, columns = (columns, rows) if self.transposed else (rows, columns)
        values = self._gather(rows, self.runs[0].depth, getattr(torch, info.dtype))[:, columns]
        return values.T if self.transposed else values

    def _gather(self, rows: slice, width: int, dtype: torch.dtype) -> Tensor:
        """A few rows at a time, so that temporary copies stay small."""
        shape = (len(self.rows[rows]), width)
        result = scratch(shape, dtype) if math.prod(shape) > _VALUES_AT_ONCE else torch.empty(shape, dtype=dtype)
        for run, places, own in self._places(rows):
            for first in range(0, len(own), step := max(_VALUES_AT_ONCE // run.depth, 1)):
                some = own[first : first + step]
                piece = torch.from_numpy(run.blocks(some)) if self.block_type else self._in_order(run.values(some))
                result[torch.from_numpy(places[first : first + step])] = piece.to(dtype)
        return result

    def _in_order(self, values: Tensor) -> Tensor:
        order = list(self.input_order)
        return values.reshape(len(values), len(order), -1)[:, order].flatten(1) if order else values

    def _places(self, rows: slice) -> Iterator[tuple[Run, np.ndarray, np.ndarray]]:
        """Each run that has some of these rows, with their places among them and in the run."""
        own = self.rows[rows]
        wanted = np.arange(own.start, own.stop, own.step) if isinstance(own, range) else own
        for run, first in zip(
            self.runs, itertools.accumulate((run.rows for run in self.runs), initial=0), strict=False
        ):
            if len(places := np.flatnonzero((first <= wanted) & (wanted < first + run.rows))):
                yield run, places, wanted[places] - first


class GgufCheckpoint(StoredCheckpoint):
    """Making one downloads the files."""

    def __init__(self, name: str, files: Sequence[RandomAccess], views: Mapping[str, View], dtype: torch.dtype) -> None:
        for file in files:
            file.download()
        super().__init__(name, [_Views(files[0].path, views, dtype)], "")
        self.paths, self._dtype = [file.path for file in files], dtype

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype


@dataclass(frozen=True)
class _Views:
    path: Path
    views: Mapping[str, View]
    dtype: torch.dtype

    def infos(self) -> dict[str, TensorInfo]:
        return {name: view.info(self.dtype) for name, view in self.views.items()}

    def open(self, name: str) -> contextlib.AbstractContextManager["_Sliced"]:
        return contextlib.nullcontext(_Sliced(self.views[name], self.dtype))


@dataclass(frozen=True)
class _Sliced:
    view: View
    dtype: torch.dtype

    def __getitem__(self, region: object) -> Tensor:
        return self.view.read(region if isinstance(region, tuple) else (), self.dtype)
