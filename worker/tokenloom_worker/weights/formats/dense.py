"""Unquantized weights, kept in the dtype that the model is served in."""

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

    def load(self, source: LinearSource, checkpoint: Checkpoint) -> DenseWeight:
        def stacked(suffix: str, dtype: torch.dtype) -> Tensor:
            parts = [checkpoint.read(f"{module}.{suffix}").to(dtype) for module in source.modules]
            parts = [part.t() for part in parts] if source.transposed else parts
            whole = parts[0] if len(parts) == 1 else torch.cat(parts)
            return whole if source.order is None else whole[source.order]

        bias = stacked("bias", torch.float32) if source.bias else None
        return DenseWeight(self.ops, self.ops.pack(stacked("weight", self.dtype), bias, source.gated))
