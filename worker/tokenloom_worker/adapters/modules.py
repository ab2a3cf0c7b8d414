"""The modules of a base model that an adapter can name, and their shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tokenloom_worker.inputs.contracts import Tower
from tokenloom_worker.models.blueprint import Blueprint
from tokenloom_worker.models.parameters import NormSource, TensorSource
from tokenloom_worker.models.shard import shard_of
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.weights.linear import LinearSource


@dataclass(frozen=True)
class Shape:
    """A matrix has a row for each output, a table for each id, and a norm for each channel."""

    kind: Literal["matrix", "table", "norm"]
    rows: int
    depth: int
    bias: bool
    source: LinearSource | None = None  # of this module alone, and whole
    norm: NormSource | None = None

    @property
    def transposed(self) -> bool:
        return bool(self.source and self.source.transposed)


@dataclass(frozen=True)
class Modules:
    spec: ModelSpec
    names: TensorNames
    shapes: Mapping[str, Shape]
    tower: Tower | None = None  # in outline, if images are served

    @staticmethod
    def of(spec: ModelSpec, names: TensorNames, tower: Tower | None = None) -> "Modules":
        shapes: dict[str, Shape] = {}
        for part in Blueprint(spec, names, shard_of(spec, Split())).parameters().values():
            if isinstance(part, TensorSource):
                continue
            if isinstance(part, NormSource):
                shapes |= {module: Shape("norm", size, 1, part.bias, norm=part) for module, size, _ in part.runs()}
                continue
            for module, rows in part.modules.items():
                whole = replace(part, modules={module: rows}, outputs=[range(rows)], gated=False, order=None)
                shapes[module] = Shape("table" if part.is_table else "matrix", rows, part.depth, part.bias, whole)
        return Modules(spec, names, shapes, tower)

    @property
    def by_token(self) -> tuple[str, str]:
        """The two with a row for each token."""
        return self.names.embedding, self.names.head.module

    def find(self, path: str) -> str | None:
        """From a module's path in transformers, which calls every head lm_head whatever its files do."""
        within = self.names.within or {}
        if (prefix := next(filter(f"{path}.".startswith, within), None)) is not None:
            path = (within[prefix] + f"{path}.".removeprefix(prefix))[:-1]
        name = self.names.head.module if path == "lm_head" else path.removeprefix(self.names.prefix)
        return name if name in self.shapes else None
