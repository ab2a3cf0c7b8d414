"""The seam between the decoder and weight formats."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tokenloom_worker.ops.interface import Activation
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes


@dataclass(frozen=True)
class LinearSource:
    """Where a checkpoint keeps one of the decoder's matrices."""

    modules: Mapping[str, int]  # each with its number of outputs; they are stacked in this order
    depth: int
    bias: bool = False
    gated: bool = False  # the first half of the outputs gates the second
    transposed: bool = False  # stored as [inputs, outputs]
    order: Tensor | None = None  # [outputs] the stored row of each output, if they are shuffled


class LinearWeight(Protocol):
    @property
    def nbytes(self) -> int: ...

    def apply(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        """As `Ops.linear`."""

    def lookup(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        """The weight's own rows, for use as an embedding."""


class WeightFormat(Protocol):
    def shapes(self, source: LinearSource) -> Shapes:
        """The tensors that a checkpoint must have."""

    def load(self, source: LinearSource, checkpoint: Checkpoint) -> LinearWeight: ...
