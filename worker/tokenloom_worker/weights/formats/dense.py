"""Unquantized weights, kept in the dtype that the model is served in."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_worker.ops.interface import Activation, Matrix, Ops
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes
from tokenloom_worker.weights.linear import LinearSource


@dataclass(frozen=True)
class DenseWeight:
    ops: Ops
    matrix: Matrix

    @property
    def nbytes(self) -> int:
        return self.matrix.data.nbytes

    def apply(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(x, self.matrix, activation, residual)

    def lookup(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.embed(ids, self.matrix, residual)


@dataclass(frozen=True)
class DenseFormat:
    ops: Ops
    dtype: torch.dtype

    def shapes(self, source: LinearSource) -> Shapes:
        shapes: dict[str, tuple[int, ...]] = {}
        for module, width in source.modules.items():
            shapes[f"{module}.weight"] = (source.depth, width) if source.transposed else (width, source.depth)
            if source.bias:
                shapes[f"{module}.bias"] = (width,)
        return shapes

    def nbytes(self, source: LinearSource) -> int:
        return source.width * len(source.inputs) * self.dtype.itemsize

    def load(self, source: LinearSource, checkpoint: Checkpoint) -> DenseWeight:
        def stacked(suffix: str, dtype: torch.dtype, *columns: slice) -> Tensor:
            parts = []
            for module, runs in itertools.groupby(source.runs(), key=lambda run: run[0]):
                regions = [(*columns, rows) if source.transposed else (rows, *columns) for _, rows in runs]
                read = checkpoint.read(f"{module}.{suffix}", regions)
                parts += [(part.t() if source.transposed else part).to(dtype) for part in read]
            if missing := source.width - sum(map(len, parts)):
                parts.append(torch.zeros((missing, len(source.inputs))[: 1 + len(columns)], dtype=dtype))
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        weight = stacked("weight", self.dtype, slice(source.inputs.start, source.inputs.stop))
        bias = stacked("bias", torch.float32) if source.adds_bias else None
        return DenseWeight(self.ops, self.ops.pack(weight, bias, source.gated))
