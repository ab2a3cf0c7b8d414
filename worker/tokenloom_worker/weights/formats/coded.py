"""What all quantized formats share: taking a rank's part of their codes, fusing modules, and multiplying."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_worker.ops.codes import CodedMatrix, Codes, Coding, Remap, indexable
from tokenloom_worker.ops.interface import Activation, ExpertWeight, Ops
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes
from tokenloom_worker.weights.formats.columns import Columns, arrange, extent_of
from tokenloom_worker.weights.formats.dense import DenseFormat, read_bias, scratch
from tokenloom_worker.weights.formats.storage import Inputs, Module, Opened, Storage
from tokenloom_worker.weights.linear import LinearSource, LinearWeight

_REMAP = ("order", "shift", "factor")


@dataclass(frozen=True)
class CodedWeight:
    ops: Ops
    matrix: CodedMatrix
    remap: Remap | None

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    @property
    def packed(self) -> ExpertWeight:
        return ExpertWeight(self.matrix, self.remap)

    def apply(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        x = self.ops.remap(x, self.remap) if self.remap else x
        return self.ops.coded_linear(x, self.matrix, activation, residual)

    def lookup(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.coded_embed(ids, self.matrix, residual)


@dataclass(frozen=True)
class SplitWeight:
    """A matrix whose modules differ too much to be multiplied as one."""

    ops: Ops
    members: Sequence[LinearWeight]
    source: LinearSource
    packed: None = None

    @property
    def nbytes(self) -> int:
        return sum(member.nbytes for member in self.members)

    def apply(self, x: Tensor, activation: Activation = "none", residual: Tensor | None = None) -> Tensor:
        if self.source.gated:
            y = self.ops.activate(self.ops.join([each.apply(x) for each in self.members]), activation, gated=True)
        else:
            y = self.ops.join([each.apply(x, activation) for each in self.members])
        return y if residual is None else self.ops.add(y, residual)

    def lookup(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        raise TypeError("an embedding is one module")


@dataclass(frozen=True)
class CodedFormat:
    """Modules that have no storage are dense."""

    dense: DenseFormat
    checkpoint: Checkpoint
    prefix: str
    choose: Callable[[Module], Storage | None]
    within: Mapping[str, str] | None = None

    def storages(self, source: LinearSource) -> list[tuple[Module, Storage]]:
        shared = (source, self.checkpoint, self.dense.dtype, self.prefix, self.within)
        modules = (Module(name, *shared) for name in source.modules)
        return [(module, storage) for module in modules if (storage := self.choose(module))]

    def shapes(self, source: LinearSource) -> Shapes:
        shapes = dict(self.dense.shapes(source))
        for module, storage in self.storages(source):
            del shapes[f"{module.name}.weight"]
            shapes |= {f"{module.name}.{kind}": shape for kind, shape in storage.shapes(module).items()}
        return shapes

    def nbytes(self, source: LinearSource) -> int:
        if not (found := self.storages(source)):
            return self.dense.nbytes(source)
        if self._differ(found):
            return sum(map(self.nbytes, source.apart()))
        extent = extent_of(found[0][1], found[0][0])
        return self.dense.packing.nbytes(source.width, extent.depth, source.gated, extent.coding)

    def codings(self, source: LinearSource) -> list[Coding]:
        return [extent_of(storage, module).coding for module, storage in self.storages(source)]

    def convert(self, source: LinearSource, checkpoint: Checkpoint, ops: Ops) -> dict[str, Tensor]:
        if not (found := self.storages(source)):
            return self.dense.convert(source, checkpoint, ops)
        if not self._differ(found):
            opened = {module.name: (module, storage.open(module)) for module, storage in found}
            if all(a.inputs.same_as(b.inputs) for (_, a), (_, b) in itertools.pairwise(opened.values())):
                return _fuse(found[0][1], opened, ops)
        members = enumerate(self.convert(member, checkpoint, ops) for member in source.apart())
        return {f"{index}/{kind}": tensor for index, tensors in members for kind, tensor in tensors.items()}

    def build(self, source: LinearSource, tensors: Mapping[str, Tensor], ops: Ops) -> LinearWeight:
        if "data" in tensors:
            return self.dense.build(source, tensors, ops)
        if "codes" not in tensors:
            members = [
                self.build(member, _under(tensors, f"{index}/"), ops) for index, member in enumerate(source.apart())
            ]
            return SplitWeight(ops, members, source)
        (module, storage), width = self.storages(source)[0], source.width // (2 if source.gated else 1)
        extent, own = extent_of(storage, module), {kind: each for kind, each in tensors.items() if kind not in _REMAP}
        remap = Remap(*(tensors[kind] for kind in _REMAP)) if "order" in tensors else None
        return CodedWeight(ops, CodedMatrix(extent.coding, own, width, extent.depth, source.gated), remap)

    def _differ(self, found: Sequence[tuple[Module, Storage]]) -> bool:
        forms = {(storage.coding, storage.scattered) for _, storage in found}
        return len(forms) > 1 or len(found) < len(found[0][0].source.modules)


def _fuse(storage: Storage, opened: Mapping[str, tuple[Module, Opened]], ops: Ops) -> dict[str, Tensor]:
    module, one = next(iter(opened.values()))
    source, inputs, extent = module.source, one.inputs, extent_of(storage, module)
    coding, columns = extent.coding, arrange(storage, module, inputs.groups)
    codes = scratch((source.width, extent.depth), torch.uint8)
    sides = {name: scratch((source.width, side.count(extent.depth)), side.dtype) for name, side in coding.sides.items()}
    bias = read_bias(source, module.checkpoint)
    if inputs.offset is not None:
        bias = torch.zeros(source.width) if bias is None else bias.clone()
    places, first = None if source.order is None else source.order.argsort(), 0
    for name, run in source.runs():
        module, reader = opened[name]
        for rows in module.pieces(run):
            piece = _cut(reader.read(rows), reader.first, module, columns, coding)
            stacked = slice(first, first := first + len(piece.codes))
            target = stacked if places is None else places[stacked]
            codes[target] = piece.codes
            for kind, values in piece.sides.items():
                indexable(sides[kind])[target] = indexable(values)
            if bias is not None and inputs.offset is not None:
                bias[target] -= piece.widen().sum(1) * inputs.offset
    tensors = ops.pack_codes(Codes(coding, codes, input_step=inputs.scale, **sides), bias, source.gated).tensors
    return dict(tensors) | _remap(inputs, columns, source.inputs)


def _cut(stored: Codes, first: int, module: Module, columns: Columns, coding: Coding) -> Codes:
    """This rank's columns of some rows that begin at input `first`."""
    start = module.source.inputs.start - first
    codes = stored.codes[:, start : start + len(module.source.inputs)]
    codes = codes.index_select(1, columns.order) if columns.moved else codes
    sides = _unit_rows(stored, module) if module.source.unit_rows else stored.sides
    for kind, side in coding.sides.items():
        wanted = columns.super_groups if kind.startswith("super") else columns.groups
        own = _select(sides[kind], wanted - first // (stored.coding.sides[kind].inputs or module.depth))
        sides[kind] = own.to(side.dtype).contiguous()
        if side.dtype.is_floating_point and not sides[kind].float().isfinite().all():
            raise module.refusal("weight", f"holds NaN, or values too large for scales of {side.dtype}")
    return Codes(coding, codes, **sides)


def _select(values: Tensor, columns: Tensor) -> Tensor:
    if torch.equal(columns, torch.arange(values.shape[1])):
        return values
    return indexable(values).index_select(1, columns).view(values.dtype)


def _unit_rows(stored: Codes, module: Module) -> dict[str, Tensor]:
    """The sides that give each output's weights a length of 1."""
    outermost = ("super_scales", "super_mins") if stored.coding.super_dtype else ("scales", "mins")
    if stored.coding.sides[outermost[0]].dtype.itemsize == 1:
        raise module.refusal("weight", "must be normalized, which its 8-bit scales do not allow; keep it in floats")
    lengths = stored.widen().norm(dim=1, keepdim=True).clamp(min=1e-12)
    return {kind: values / lengths if kind in outermost else values for kind, values in stored.sides.items()}


def _remap(inputs: Inputs, columns: Columns, own: range) -> dict[str, Tensor]:
    if not columns.moved and all(each is None for each in (inputs.shift, inputs.factor, inputs.offset)):
        return {}
    stored = columns.order + own.start
    shift = torch.zeros(len(stored)) if inputs.shift is None else inputs.shift[stored]
    factor = columns.live * (1.0 if inputs.factor is None else inputs.factor[stored])
    shift = shift if inputs.offset is None else shift + inputs.offset
    return dict(zip(_REMAP, (columns.order.int(), shift, factor), strict=True))


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
