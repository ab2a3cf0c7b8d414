"""Weight files under the names that a family uses: one model of several, and one expert of a stack."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.weights.checkpoint import TensorInfo
from tokenloom_worker.weights.containers.weight_file import WeightFile


@dataclass(frozen=True)
class Piece:
    """One module's weight or bias within a tensor that has another name."""

    module: str
    expert: int | None  # its index along the first dimension, if that tensor is a stack
    rows: range
    kind: Literal["weight", "bias"] = "weight"
    transposed: bool = False  # the tensor has its rows along the last dimension

    @property
    def name(self) -> str:
        return f"{self.module}.{self.kind}"

    @property
    def row_slice(self) -> slice:
        return slice(self.rows.start, self.rows.stop, self.rows.step)

    def shape_within(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (len(self.rows),) if self.kind == "bias" else (len(self.rows), shape[-2 if self.transposed else -1])

    def cut(self, stored: Any) -> Tensor:
        if self.transposed:
            whole: Tensor = stored[self.expert]
            return whole.t()[self.row_slice].contiguous()
        part: Tensor = stored[self.row_slice] if self.expert is None else stored[self.expert, self.row_slice]
        return part


def as_named(files: Sequence[WeightFile], names: TensorNames) -> Sequence[WeightFile]:
    files = subset(files, names.within)
    if not names.layer.aliases and not names.unused:
        return files
    return [_View(file, dict(_unaliased(file, names))) for file in files]


def subset(files: Sequence[WeightFile], prefixes: Mapping[str, str] | None) -> Sequence[WeightFile]:
    """The tensors that start with one of `prefixes`, the first of which gives way to its value. None keeps all."""
    return files if prefixes is None else [_View(file, dict(_renamed(file, prefixes))) for file in files]


def find_pieces(name: str, shape: Sequence[int], names: TensorNames) -> list[Piece]:
    """What a tensor of one of the family's aliases holds. Empty for any other, or for a shape that cannot be cut."""
    found = re.fullmatch(rf"(.*{re.escape(names.layer.path).replace(re.escape('{}'), '[0-9]+')}\.)(.+)", name)
    if found and names.layer.interleaved_stacks:
        return _interleaved_pieces(found[1], found[2], shape, names.layer.aliases)
    if not found or not (modules := names.layer.aliases.get(found[2])):
        return []
    stacked = "{}" in modules[0]
    if len(shape) != 2 + stacked or shape[-2] % len(modules):
        return []
    rows = shape[-2] // len(modules)
    return [
        Piece(found[1] + module.format(expert), expert, range(part * rows, (part + 1) * rows))
        for expert in (range(shape[0]) if stacked else [None])
        for part, module in enumerate(modules)
    ]


def _interleaved_pieces(
    layer: str, alias: str, shape: Sequence[int], aliases: Mapping[str, Sequence[str]]
) -> list[Piece]:
    kind: Literal["weight", "bias"] = "bias" if alias.endswith("_bias") else "weight"
    modules = aliases.get(alias.removesuffix("_bias"))
    if not modules or len(shape) != (2 if kind == "bias" else 3) or shape[-1] % len(modules):
        return []
    return [
        Piece(layer + module.format(expert), expert, range(part, shape[-1], len(modules)), kind, transposed=True)
        for expert in range(shape[0])
        for part, module in enumerate(modules)
    ]


@dataclass(frozen=True)
class _Entry:
    stored: str
    info: TensorInfo
    piece: Piece | None = None


def _renamed(file: WeightFile, prefixes: Mapping[str, str]) -> Iterator[tuple[str, _Entry]]:
    for name, info in file.infos().items():
        if (prefix := next(filter(name.startswith, prefixes), None)) is not None:
            yield prefixes[prefix] + name.removeprefix(prefix), _Entry(name, info)


def _unaliased(file: WeightFile, names: TensorNames) -> Iterator[tuple[str, _Entry]]:
    for name, info in file.infos().items():
        if name.removeprefix(names.prefix).rpartition(".")[0] in names.unused:
            continue
        if not (pieces := find_pieces(name, info.shape, names)):
            yield name, _Entry(name, info)
        for piece in pieces:
            yield piece.name, _Entry(name, replace(info, shape=piece.shape_within(info.shape)), piece)


class _View:
    def __init__(self, file: WeightFile, entries: Mapping[str, _Entry]) -> None:
        self.path = file.path
        self._file, self._entries = file, entries

    def infos(self) -> dict[str, TensorInfo]:
        return {name: entry.info for name, entry in self._entries.items()}

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Any]:
        entry = self._entries[name]
        with self._file.open(entry.stored) as stored:
            yield entry.piece.cut(stored) if entry.piece else stored
