"""How a part of a model declares its weights: where the checkpoint keeps each, and which region a rank takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tokenloom_worker.models.spec import LayerNames, NormSpec, Projection
from tokenloom_worker.weights.linear import LinearSource, Role


@dataclass(frozen=True)
class NormSource:
    modules: Sequence[str]  # their weights, end to end
    size: int  # of each
    gain: bool
    bias: bool
    offset: float = 0.0  # added to the stored gain
    factor: float | None = None  # multiplies the result
    row_width: int | None = None  # if set, each module normalizes one head of a row this wide, and the rest is copied
    spans: Sequence[tuple[int, range]] | None = None  # each module's own size and this rank's part, in place of `size`

    def runs(self) -> list[tuple[str, int, range]]:
        """Each module, its size, and this rank's part of it."""
        spans = self.spans or [(self.size, range(self.size))] * len(self.modules)
        return [(module, *span) for module, span in zip(self.modules, spans, strict=True)]

    @staticmethod
    def of(module: str, size: int, spec: NormSpec) -> "NormSource":
        return NormSource([module], size, spec.gain, spec.bias, spec.offset)


@dataclass(frozen=True)
class TensorSource:
    """Neither a matrix nor a norm, such as a convolution's weights. Held in float32, and never quantized or adapted."""

    name: str  # the tensor's own, not a module's
    shape: tuple[int, ...]  # as stored
    rows: Sequence[range] | None = None  # this rank's, along the first dimension and in the order wanted; None is all


Parameter = LinearSource | NormSource | TensorSource
# The names key the weight cache, so they are a stored format.
Parameters = dict[str, Parameter]


@dataclass(frozen=True)
class AdapterSite:
    """A result that an adapter may change. Every matrix and norm has one, and a few have no parameter."""

    widths: tuple[int, ...]  # these two as in `Site`
    first: int | None = None
    source: LinearSource | NormSource | None = None


@dataclass(frozen=True)
class SmoothingPair:
    """Outputs of one matrix that reach another's inputs linearly, so calibration may move a factor between them."""

    writer: str
    outputs: slice  # of the writer, in the order in which it is loaded
    reader: str
    channels: Tensor  # [the reader's inputs] which of those outputs each comes from


@dataclass(frozen=True)
class LayerPaths:
    """The modules of one layer in its checkpoint."""

    names: LayerNames
    index: int

    def module(self, name: str) -> str:
        return f"{self.names.path.format(self.index)}.{name}"

    def vector(self, name: str) -> str:
        return self.module(self.names.vectors[name])

    def matrix(
        self, stored: Projection, role: Role, widths: Sequence[int], depth: int, outputs: list[range], inputs: range
    ) -> LinearSource:
        """`widths` are those of its parts, which may be one module or one each. The last two are the rank's region."""
        widths = [sum(widths)] if len(stored.modules) == 1 else widths
        modules = dict(zip(map(self.module, stored.modules), widths, strict=True))
        return LinearSource(modules, depth, outputs, inputs, stored.bias, transposed=stored.transposed, role=role)


def scaled(items: range, size: int) -> range:
    return range(items.start * size, items.stop * size)


def moved(items: range, offset: int) -> range:
    return range(items.start + offset, items.stop + offset)
