"""Loaded weights by their declared names, and the ops that apply them to rows that may each have an adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from tokenloom_worker.ops.adapters import Site
from tokenloom_worker.ops.interface import Activation, Norm, Ops
from tokenloom_worker.weights.linear import LinearWeight


@dataclass(frozen=True)
class Weights:
    """Of one layer, or of all that lies outside the layers."""

    matrices: Mapping[str, LinearWeight]
    norms: Mapping[str, Norm]
    sites: Mapping[str, Site] = field(default_factory=dict)  # none on a worker without adapters
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # of each `TensorSource`

    @property
    def nbytes(self) -> int:
        """Of the matrices. A tied one counts once."""
        return sum({id(matrix): matrix.nbytes for matrix in self.matrices.values()}.values())


@dataclass(frozen=True)
class Rows:
    """A row without an adapter gets the bits that it gets without `slots`."""

    ops: Ops
    weights: Weights
    slots: Tensor | None  # [rows] each one's adapter

    def adapt(self, name: str, y: Tensor, x: Tensor | None = None) -> Tensor:
        return y if self.slots is None else self.ops.adapt(y, x, self.slots, self.weights.sites[name])

    def norm(self, name: str, x: Tensor) -> Tensor:
        """Returns x if the model has no such norm."""
        norm = self.weights.norms.get(name)
        return self.adapt(name, self.ops.norm(x, norm)) if norm else x

    def linear(
        self, name: str, x: Tensor, activation: Activation = "none", gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        matrix = self.weights.matrices[name]
        if self.slots is None:
            return matrix.apply(x, activation, residual)
        y = self.adapt(name, matrix.apply(x), x)
        y = y if activation == "none" else self.ops.activate(y, activation, gated)
        return y if residual is None else self.ops.add(y, residual)
