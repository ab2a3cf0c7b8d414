"""Matrices that a model multiplies by from the other side. They are held in floats, whatever their file holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.interface import Ops
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes
from tokenloom_worker.weights.formats.coded import CodedFormat
from tokenloom_worker.weights.formats.dense import matrix_tensors
from tokenloom_worker.weights.formats.restore import restore_rows
from tokenloom_worker.weights.linear import LinearSource, LinearWeight


@dataclass(frozen=True)
class FlippingFormat:
    """Leaves all but `flipped` sources to `inner`. Codes cannot be transposed, since their scales belong to outputs."""

    inner: CodedFormat

    def shapes(self, source: LinearSource) -> Shapes:
        return self.inner.shapes(source)

    def nbytes(self, source: LinearSource) -> int:
        return self.inner.dense.nbytes(_as_held(source)) if source.flipped else self.inner.nbytes(source)

    def codings(self, source: LinearSource) -> Sequence[Coding]:
        return () if source.flipped else self.inner.codings(source)

    def convert(self, source: LinearSource, checkpoint: Checkpoint, ops: Ops) -> dict[str, Tensor]:
        if not source.flipped:
            return self.inner.convert(source, checkpoint, ops)
        stored = replace(source, flipped=False)
        rows = torch.cat([restore_rows(self.inner, stored, run) for run in source.outputs])
        return matrix_tensors(ops.pack(rows.T.to(self.inner.dense.dtype).contiguous()))

    def build(self, source: LinearSource, tensors: Mapping[str, Tensor], ops: Ops) -> LinearWeight:
        if source.flipped:
            return self.inner.dense.build(_as_held(source), tensors, ops)
        return self.inner.build(source, tensors, ops)


def _as_held(source: LinearSource) -> LinearSource:
    [module] = source.modules
    return LinearSource.whole(module, source.depth, source.width, source.role)
