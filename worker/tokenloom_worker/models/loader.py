"""Builds a rank's shard of the decoder in two steps, so that a cache can keep what lies between them."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenloom.identity import spell
from tokenloom_worker.models.blueprint import Blueprint, by_layer
from tokenloom_worker.models.decoder import Decoder
from tokenloom_worker.models.layer import Layer
from tokenloom_worker.models.parameters import NormSource, Parameter, TensorSource
from tokenloom_worker.models.rotation import Rotation
from tokenloom_worker.models.runtime import Runtime
from tokenloom_worker.models.shard import Shard, shard_of
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.models.weights import Weights
from tokenloom_worker.ops.codes import Coding
from tokenloom_worker.ops.device import Device
from tokenloom_worker.ops.interface import Norm
from tokenloom_worker.parallel.peers import Peers
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.weights.checkpoint import Checkpoint, Shapes, TensorInfo, stores_matrix, tied_name
from tokenloom_worker.weights.linear import LinearSource, LinearWeight, WeightFormat
from tokenloom_worker.weights.threads import conversion_threads

Progress = Callable[[int, int], None]  # bytes loaded, and bytes to load


class Loader:
    def __init__(
        self,
        spec: ModelSpec,
        names: TensorNames,
        shard: Shard,
        checkpoint: Checkpoint,
        format: WeightFormat,
        spare_biases: bool = False,
        adapted: bool = False,
    ) -> None:
        self._checkpoint, self._format = checkpoint, format
        stores_head = stores_matrix(checkpoint, names.head.module)
        if names.head.tied:
            tables = (names.embedding, names.head.module)
            names = replace(names, embedding=tied_name(checkpoint, names.embedding, tables))
        has_bias = (lambda module: f"{module}.bias" in checkpoint) if spare_biases else None
        self.blueprint = Blueprint(spec, names, shard, stores_head, has_bias, adapted)
        self._parts = self.blueprint.parameters()
        if self._parts.get("head") == self._parts.get("embedding", False):
            del self._parts["head"]

    def shapes(self) -> Shapes:
        """Every tensor of the whole model."""
        shapes: dict[str, tuple[int, ...] | TensorInfo] = {}
        for part in replace(self.blueprint, shard=shard_of(self.blueprint.spec, Split())).parameters().values():
            if isinstance(part, NormSource):
                shapes |= {f"{module}.{kind}": (size,) for module, size, _ in part.runs() for kind in _kinds(part)}
            elif isinstance(part, TensorSource):
                shapes[part.name] = part.shape
            else:
                shapes |= self._format.shapes(part)
        return shapes

    def nbytes(self) -> int:
        """Of the matrices in this shard, at most."""
        return sum(map(self._nbytes, self._parts))

    def codings(self) -> tuple[Coding, ...]:
        return tuple(dict.fromkeys(coding for part in self.sources() for coding in self._format.codings(part)))

    def sources(self) -> list[LinearSource]:
        return [part for part in self._parts.values() if isinstance(part, LinearSource)]

    def recipe(self) -> str:
        """All that `convert` depends on, beside the files and the format."""
        return json.dumps({name: _described(part) for name, part in self._parts.items()}, sort_keys=True, default=spell)

    def convert(self, device: Device, progress: Progress) -> dict[str, Tensor]:
        """Reads the shard, and lays it out on the device. Each name is a part's, a slash, and the tensor's own."""
        tensors: dict[str, Tensor] = {}
        done, total = 0, self.nbytes()
        # The largest first, so that what is yet to come leaves room for each one's temporary copies.
        names = sorted(self._parts, key=self._nbytes, reverse=True)
        with conversion_threads(device.on_host) as map_in_order:
            for name, converted in zip(names, map_in_order(partial(self._convert, device), names), strict=True):
                tensors |= {f"{name}/{kind}": each for kind, each in converted.items()}
                if isinstance(self._parts[name], LinearSource):
                    progress(done := done + self._nbytes(name), total)
        return tensors

    def _convert(self, device: Device, name: str) -> Mapping[str, Tensor]:
        part = self._parts[name]
        if isinstance(part, NormSource):
            return {kind: self._convert_norm(part, kind).to(device.place) for kind in _kinds(part)}
        if isinstance(part, TensorSource):
            return {"values": self._convert_tensor(part).to(device.place)}
        if name == "head" and self._copies_embedding(part):
            return {}
        return self._format.convert(part, self._checkpoint, device.ops)

    def build(self, device: Device, tensors: Mapping[str, Tensor], context: int, peers: Peers | None) -> Decoder:
        spec, shard, place = self.blueprint.spec, self.blueprint.shard, device.place
        grouped: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            name, _, kind = key.partition("/")
            grouped[name][kind] = tensor.to(place)
        matrices: dict[str, LinearWeight] = {}
        norms: dict[str, Norm] = {}
        others: dict[str, Tensor] = {}
        for name, part in self._parts.items():
            if isinstance(part, NormSource):
                gain = grouped[name]["weight"] if part.gain else torch.ones(part.size, device=place)
                head_size = part.size if part.row_width else None
                norms[name] = Norm(gain, grouped[name].get("bias"), spec.norm.eps, spec.norm.center, head_size)
            elif isinstance(part, TensorSource):
                others[name] = grouped[name]["values"]
            elif grouped[name]:
                matrices[name] = self._format.build(part, grouped[name], device.ops)
        if shard.layers.stop == spec.layers and "head" not in matrices and "embedding" in matrices:
            matrices["head"] = matrices["embedding"]

        runtime = Runtime(device.ops, place, peers, context)
        own_matrices, own_norms, own_others = by_layer(matrices), by_layer(norms), by_layer(others)

        def weights_of(layer: int | None) -> Weights:
            return Weights(own_matrices[layer], own_norms[layer], tensors=own_others[layer])

        layers = {plan.index: Layer(plan, weights_of(plan.index), runtime) for plan in self.blueprint.layers}
        rotations = [Rotation(spec, rotary, context, place) for rotary in spec.rotaries]
        return Decoder(spec, shard, runtime, rotations, layers, weights_of(None))

    def _copies_embedding(self, head: LinearSource) -> bool:
        """A head that is declared tied but stored too often does. If it differs, it was trained apart."""
        names = self.blueprint.names
        if not names.head.tied or "embedding" not in self._parts or head.bias or head.unit_rows:
            return False
        stored = [self._checkpoint.info(f"{name}.weight") for name in (names.head.module, names.embedding)]
        if not all(each and each.is_float for each in stored):
            return False
        own = [(rows, slice(0, head.depth)) for _, rows in head.runs()]
        heads, embeddings = (
            self._checkpoint.read(f"{name}.weight", own) for name in (names.head.module, names.embedding)
        )
        return all(map(torch.equal, heads, embeddings))

    def _nbytes(self, name: str) -> int:
        part = self._parts[name]
        return self._format.nbytes(part) if isinstance(part, LinearSource) else 0

    def _convert_tensor(self, part: TensorSource) -> Tensor:
        stored = self._checkpoint.read(part.name)[0].to(torch.float32, copy=True).contiguous()
        return stored if part.rows is None else torch.cat([stored[own.start : own.stop] for own in part.rows])

    def _convert_norm(self, part: NormSource, kind: str) -> Tensor:
        stored = {module: self._checkpoint.read(f"{module}.{kind}")[0].float() for module in set(part.modules)}
        joined = torch.cat([stored[module][own.start : own.stop] for module, _, own in part.runs()])
        return (joined + part.offset if part.offset and kind == "weight" else joined) * (part.factor or 1)


def _kinds(part: NormSource) -> list[str]:
    return ["weight"] * part.gain + ["bias"] * part.bias


def _described(part: Parameter) -> dict[str, object]:
    """The keys are a stored format. What is not used is left out, so that a new key does not disown stored entries."""
    required: dict[str, object]
    optional: dict[str, object]
    if isinstance(part, NormSource):
        required = {"modules": part.modules, "size": part.size, "gain": part.gain, "bias": part.bias}
        optional = {"by_head": part.row_width is not None, "factor": part.factor, "offset": part.offset}
        optional |= {"spans": part.spans}
    elif isinstance(part, TensorSource):
        required, optional = {"name": part.name, "shape": part.shape}, {"rows": part.rows}
    else:
        required = {"modules": list(part.modules.items()), "depth": part.depth}
        required |= {"outputs": part.outputs, "inputs": part.inputs}
        optional = {"bias": part.bias, "gated": part.gated, "transposed": part.transposed, "flipped": part.flipped}
        optional |= {"unit_rows": part.unit_rows, "order": None if part.order is None else part.order.tolist()}
    return required | {key: value for key, value in optional.items() if value}
