"""Weight files under the names that a family uses: one model of several, and one expert of a stack."""

import contextlib
import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from tokenloom_worker.models.spec import TensorNames
from tokenloom_worker.ops.codes import indexable
from tokenloom_worker.weights.checkpoint import TensorInfo
from tokenloom_worker.weights.containers.weight_file import WeightFile

# How the names of a quantized stack's tensors go on from its own, and the kind that each is to one expert's module.
_COMPANIONS = {
    "_blocks": "weight_packed",  # these two are gpt-oss's
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_activation_scale": "input_scale",
    "_weight_scale": "weight_scale",
    "_input_scale": "input_scale",
    "_scale": "weight_scale",
}
_LONE_EXPERT = re.compile(r"(.*\.\d+\.)(?:mlp|block_sparse_moe)\.experts\.(\d+)\.(gate|up|down)_proj(\..+)")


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
    infos = [file.infos() for file in files]
    everywhere = ChainMap(*map(dict, infos))  # a stack and its scales may be in different files
    return [_View(file, dict(_unaliased(own, everywhere, names))) for file, own in zip(files, infos, strict=True)]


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
    transposed = len(shape) == 3 and shape[2] != names.layer.stack_inputs.get(found[2], shape[2])
    if len(shape) != 2 + stacked or (outputs := shape[-1 if transposed else -2]) % len(modules):
        return []
    rows = outputs // len(modules)
    return [
        Piece(found[1] + module.format(expert), expert, range(part * rows, (part + 1) * rows), transposed=transposed)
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
class _Companion:
    """One module's part of the codes or the scales of a quantized stack."""

    of: Piece
    kind: str
    block: int = 1  # outputs that share a row of it; the module gets a row for each output
    transposed: bool = False

    @property
    def name(self) -> str:
        return f"{self.of.module}.{self.kind}"

    def shape_within(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (len(self.of.rows), *(shape[1:2] if self.transposed else shape[2:])) if shape[1:] else ()

    def cut(self, stored: Any) -> Tensor:
        own: Tensor = stored[self.of.expert]
        own = own.t() if self.transposed else own
        if self.block == 1:
            return own[self.of.row_slice] if own.ndim else own
        blocks = torch.tensor(self.of.rows) // self.block
        return indexable(own)[blocks].view(own.dtype)


def _find_companions(
    name: str, shape: tuple[int, ...], stored: Mapping[str, TensorInfo], names: TensorNames
) -> list[_Companion]:
    for ending, kind in _COMPANIONS.items():
        if not name.endswith(ending) or not shape:
            continue
        stack = stored.get(name.removesuffix(ending))
        sides = stack.shape if stack else (shape[0], *shape[1:2] * 2)  # packed codes have their outputs first
        pieces = find_pieces(name.removesuffix(ending), sides, names)
        if not pieces or pieces[-1].expert != shape[0] - 1:
            continue
        transposed = bool(stack) and pieces[0].transposed and len(shape) == 3
        rows = shape[2] if transposed else shape[1] if shape[1:] else None
        if block := _block_of(max(piece.rows.stop for piece in pieces), rows, shape):
            return [_Companion(piece, kind, block, transposed) for piece in pieces]
    return []


def _block_of(outputs: int, rows: int | None, shape: Sequence[int]) -> int | None:
    """How many outputs share a row of scales: one, a module's, or a power of two. None if none of those fits."""
    if rows is None or not outputs:
        return 1
    if rows in (1, 2) and math.prod(shape[1:]) == rows and outputs % rows == 0:
        return outputs // rows
    return next((2**power for power in range(20) if -(-outputs // 2**power) == rows), None)


@dataclass(frozen=True)
class _Entry:
    stored: str
    info: TensorInfo
    piece: Piece | _Companion | None = None


def _renamed(file: WeightFile, prefixes: Mapping[str, str]) -> Iterator[tuple[str, _Entry]]:
    for name, info in file.infos().items():
        if (prefix := next(filter(name.startswith, prefixes), None)) is not None:
            yield prefixes[prefix] + name.removeprefix(prefix), _Entry(name, info)


def _unaliased(
    infos: Mapping[str, TensorInfo], everywhere: Mapping[str, TensorInfo], names: TensorNames
) -> Iterator[tuple[str, _Entry]]:
    for name, info in infos.items():
        if name.removeprefix(names.prefix).rpartition(".")[0] in names.unused:
            continue
        pieces = find_pieces(name, info.shape, names) or _find_companions(name, info.shape, everywhere, names)
        if not pieces:
            yield _as_expert(name, names) or _respelled(name), _Entry(name, info)
        for piece in pieces:
            yield piece.name, _Entry(name, replace(info, shape=piece.shape_within(info.shape)), piece)


def _as_expert(name: str, names: TensorNames) -> str | None:
    """A quantizer that takes a stack apart gives the experts these names, whatever the family's own are."""
    found, matrices = _LONE_EXPERT.fullmatch(name), names.layer.matrices
    if not found or "expert_in" not in matrices or len(matrices["expert_in"].modules) != 2:
        return None
    layer, expert, part, kind = found.groups()
    modules = (*matrices["expert_in"].modules, *matrices["expert_out"].modules)
    return layer + modules[("gate", "up", "down").index(part)].format(expert) + kind


def _respelled(name: str) -> str:
    """The first BERT checkpoints have TensorFlow's names for a norm's parameters."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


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
