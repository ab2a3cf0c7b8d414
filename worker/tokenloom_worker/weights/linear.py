"""The seam between the decoder and weight formats."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from torch import Tensor

from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.interface import Activation, ExpertWeight, Ops
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes

# What a matrix is for, which decides how it is quantized. A block's inputs read a norm, and its outputs add to the
# residual stream. A router stays in floats, since a small error there picks another expert.
Role = Literal["block_input", "block_output", "router", "embedding", "positions", "projection", "head"]
LAYER_ROLES = ("block_input", "block_output")


@dataclass(frozen=True)
class Place:
    """Where in its model a layer's matrix is, which decides how many bits `int4` gives it."""

    layer: int
    layers: int
    hidden_size: int
    in_mixer: bool


@dataclass(frozen=True)
class LinearSource:
    """Where a checkpoint keeps one of the decoder's matrices, and which part of it this rank takes."""

    modules: Mapping[str, int]  # each with its number of outputs; they are stacked in this order
    depth: int
    outputs: Sequence[range]  # of that stack, in the order wanted; those past its end are zeros
    inputs: range
    bias: bool = False
    gated: bool = False  # the first half of the wanted outputs gates the second
    transposed: bool = False  # stored as [inputs, outputs]
    order: Tensor | None = None  # [wanted outputs] a last shuffle of them
    unit_rows: bool = False  # each output's weights are scaled to length 1
    flipped: bool = False  # the matrix is the transpose of the wanted outputs, which lie in one module
    role: Role = field(default="projection", compare=False)
    place: Place | None = field(default=None, compare=False)

    @staticmethod
    def whole(module: str, width: int, depth: int, role: Role) -> "LinearSource":
        return LinearSource({module: width}, depth, [range(width)], range(depth), role=role)

    @property
    def is_table(self) -> bool:
        """Whether its rows are looked up."""
        return self.role in ("embedding", "positions")

    @property
    def width(self) -> int:
        return sum(map(len, self.outputs))

    @property
    def adds_bias(self) -> bool:
        """Ranks that divide the inputs sum their results, so only the first of them does."""
        return self.bias and self.inputs.start == 0

    def runs(self) -> Iterator[tuple[str, slice]]:
        """The wanted outputs that are stored, in order, as rows of their modules."""
        for wanted in self.outputs:
            first = 0
            for module, width in self.modules.items():
                if (start := max(wanted.start - first, 0)) < (stop := min(wanted.stop - first, width)):
                    yield module, slice(start, stop)
                first += width

    def apart(self) -> Iterator["LinearSource"]:
        """Each module as a matrix of its own. `order` never moves a row to another module."""
        first = 0
        for module, runs in itertools.groupby(self.runs(), key=lambda run: run[0]):
            outputs = [range(rows.start, rows.stop) for _, rows in runs]
            member = replace(self, modules={module: self.modules[module]}, outputs=outputs, gated=False)
            yield member if self.order is None else replace(member, order=self.order[first:][: member.width] - first)
            first += member.width


class LinearWeight(Protocol):
    @property
    def nbytes(self) -> int: ...

    @property
    def packed(self) -> ExpertWeight | None:
        """For a grouped matmul; None if it takes more than one product."""

    def apply(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        """As `Ops.linear`."""

    def lookup(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        """The weight's own rows, for use as an embedding."""


class WeightFormat(Protocol):
    def shapes(self, source: LinearSource) -> Shapes:
        """The tensors that a checkpoint must have."""

    def nbytes(self, source: LinearSource) -> int:
        """Of this rank's part, once loaded."""

    def codings(self, source: LinearSource) -> Sequence[Coding]:
        """So that the device can check the kernels that will serve."""

    def convert(self, source: LinearSource, checkpoint: Checkpoint, ops: Ops) -> dict[str, Tensor]:
        """Reads this rank's part, and lays it out on the device. The weight cache stores these tensors."""

    def build(self, source: LinearSource, tensors: Mapping[str, Tensor], ops: Ops) -> LinearWeight: ...
