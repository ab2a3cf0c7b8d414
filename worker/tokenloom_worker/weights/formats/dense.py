"""Unquantized weights, kept in the dtype that the model is served in."""

import itertools
import math
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_worker.ops.codes import Packing
from tokenloom_worker.ops.interface import Activation, ExpertWeight, Matrix, Ops
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes
from tokenloom_worker.weights.linear import LinearSource

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class DenseWeight:
    ops: Ops
    matrix: Matrix

    @property
    def nbytes(self) -> int:
        return self.matrix.data.nbytes

    @property
    def packed(self) -> ExpertWeight:
        return ExpertWeight(self.matrix)

    def apply(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self.matrix, activation, residual)

    def lookup(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.embed(ids, self.matrix, residual)


@dataclass(frozen=True)
class DenseFormat:
    packing: Packing
    dtype: torch.dtype

    def shapes(self, source: LinearSource) -> Shapes:
        shapes: dict[str, tuple[int, ...]] = {}
        for module, width in source.modules.items():
            shapes[f"{module}.weight"] = (source.depth, width) if source.transposed else (width, source.depth)
            if source.bias:
                shapes[f"{module}.bias"] = (width,)
        return shapes

    def nbytes(self, source: LinearSource) -> int:
        return self.packing.nbytes(source.width, len(source.inputs), source.gated, self.dtype)

    def codings(self, source: LinearSource) -> tuple[()]:
        return ()

    def convert(self, source: LinearSource, checkpoint: Checkpoint, ops: Ops) -> dict[str, Tensor]:
        weight = _stack(source, checkpoint, "weight", self.dtype, slice(source.inputs.start, source.inputs.stop))
        return matrix_tensors(ops.pack(weight, read_bias(source, checkpoint), source.gated))

    def build(self, source: LinearSource, tensors: Mapping[str, Tensor], ops: Ops) -> DenseWeight:
        shape = (source.width // (2 if source.gated else 1), len(source.inputs), source.gated)
        return DenseWeight(ops, Matrix(tensors["data"], tensors.get("bias"), *shape, tensors.get("scales")))


def matrix_tensors(matrix: Matrix) -> dict[str, Tensor]:
    tensors = {"data": matrix.data, "bias": matrix.bias, "scales": matrix.scales}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def read_bias(source: LinearSource, checkpoint: Checkpoint) -> Tensor | None:
    return _stack(source, checkpoint, "bias", torch.float32) if source.adds_bias else None


def _stack(source: LinearSource, checkpoint: Checkpoint, kind: str, dtype: torch.dtype, *columns: slice) -> Tensor:
    """One stored module at a time goes straight to its place, so that there is no more than one copy."""

    def read() -> Iterator[Tensor]:
        for module, runs in itertools.groupby(source.runs(), key=lambda run: run[0]):
            regions = [(*columns, rows) if source.transposed else (rows, *columns) for _, rows in runs]
            yield from (
                part.t() if source.transposed else part for part in checkpoint.read(f"{module}.{kind}", regions)
            )

    normalized = source.unit_rows and bool(columns)
    places = None if source.order is None else source.order.argsort()
    stacked, first = scratch((source.width, len(source.inputs))[: 1 + len(columns)], dtype), 0
    for part in read():
        if len(part) == source.width and part.dtype == dtype and places is None and not normalized:
            return part
        for piece in part.split(_ROWS_AT_ONCE):
            piece = functional.normalize(piece.float()) if normalized else piece
            rows = slice(first, first := first + len(piece))
            stacked[rows if places is None else places[rows]] = piece.to(dtype)
    return stacked


def scratch(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros on pages of their own. From the heap, each would stay behind as a hole that still counts as memory."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
