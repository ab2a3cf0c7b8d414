"""Cuts an adapter into each rank's shard, in the order in which that rank holds the base."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.adapters.effects import Effect
from tokenloom_worker.adapters.modules import Modules
from tokenloom_worker.adapters.tower import tensors_of
from tokenloom_worker.adapters.tuning import Tuning
from tokenloom_worker.models.blueprint import Blueprint
from tokenloom_worker.models.layers.attention import Attention
from tokenloom_worker.models.parameters import AdapterSite, NormSource
from tokenloom_worker.models.shard import Shard
from tokenloom_worker.ops.adapter_line import LINE_BYTES
from tokenloom_worker.ops.adapters import FIELDS, LINE, Change, Packer
from tokenloom_worker.scheduling.adapter_queue import Packed
from tokenloom_worker.scheduling.plan import AdapterTraits
from tokenloom_worker.weights.linear import LinearSource

Rows = range | Tensor  # of a module
_Entry = tuple[Sequence[Change | None], Tensor | None, Tensor | None]  # the arguments of `Packer.entry`


class Packing:
    def __init__(self, modules: Modules, shards: Sequence[Shard], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._ranks = [_Rank.of(modules, shard) for shard in shards]

    def pack(self, tuning: Tuning, effects: Mapping[str, Effect], traits: AdapterTraits) -> Packed:
        ranks = [rank.pack(tuning, effects, self.dtype) for rank in self._ranks]
        tower = sum(tensor.nbytes for tensor in tensors_of(tuning.tower))
        nbytes = tower + sum(array.nbytes for arrays in ranks for array in arrays)
        # The tower's tensors stay on the host while it is loaded, and taking lines for them puts a bound on that.
        lines = max(len(words) for words, _ in ranks) // LINE + tower // LINE_BYTES
        return Packed(traits, lines, nbytes, ranks, tuning.tower)


@dataclass(frozen=True)
class _Rank:
    modules: Modules
    shard: Shard
    blueprint: Blueprint
    places: Mapping[str, AdapterSite]
    members: Mapping[str, Sequence[tuple[str, Rows]]]  # of each place with a matrix or a table

    @staticmethod
    def of(modules: Modules, shard: Shard) -> "_Rank":
        blueprint = Blueprint(modules.spec, modules.names, shard)
        places = blueprint.sites()
        sources = {name: place.source for name, place in places.items() if isinstance(place.source, LinearSource)}
        return _Rank(modules, shard, blueprint, places, {name: _members(source) for name, source in sources.items()})

    def pack(self, tuning: Tuning, effects: Mapping[str, Effect], dtype: torch.dtype) -> tuple[Any, Any]:
        packer, entries = Packer(dtype), np.zeros((len(self.places), FIELDS), np.int32)
        for index, (name, place) in enumerate(self.places.items()):
            if place.source is None:
                entry = self._own_rows(name, tuning, effects)
            elif effects.keys().isdisjoint(place.source.modules):
                continue
            elif isinstance(place.source, NormSource):
                entry = _norm(place, place.source, effects)
            elif place.source.flipped:
                entry = self._flipped(name, effects)
            elif place.first is None:
                entry = self._matrix(name, place.source, effects)
            else:
                entry = self._table(name, effects)
            entries[index] = packer.entry(*entry)
        return packer.words().numpy(), entries

    def _matrix(self, name: str, source: LinearSource, effects: Mapping[str, Effect]) -> _Entry:
        members = [(effects.get(module, Effect()), rows) for module, rows in self.members[name]]
        columns = slice(source.inputs.start, source.inputs.stop)
        parts: list[Change | None] = []
        for effect, rows in members:
            if effect.weight is not None and len(rows):
                parts.append(Change(_take(effect.weight, rows)[:, columns]))
            elif effect.left is not None and effect.right is not None and len(rows):
                parts.append(Change(_take(effect.left, rows), effect.right[:, columns]))
            else:
                parts.append(None)
        if source.role == "head":
            effect, known = members[0][0], self.modules.spec.vocab_size
            added = self.shard.vocabulary[len(members[0][1]) :]
            rows = range(added.start - known, added.stop - known)
            parts.append(Change(_take(effect.added, rows)) if effect.added is not None and added else None)
            members = [(effect, self.shard.vocabulary)]
        scale = _joined([(effect.scale, rows) for effect, rows in members], 1)
        # Ranks that divide the inputs sum their results, so only the first of them shifts.
        shift = _joined([(effect.shift, rows) for effect, rows in members], 0) if columns.start == 0 else None
        return parts, scale, shift

    def _flipped(self, name: str, effects: Mapping[str, Effect]) -> _Entry:
        """These make keys, to which a bias adds nothing that a softmax would notice."""
        [(module, _)] = self.members[name]
        if effects[module].scale is not None:
            raise StartupError(
                f"DoRA on {module} cannot be served beside its base, since latent attention never forms its outputs; "
                "give this adapter as --merge-adapter"
            )
        return self._table(name, effects)

    def _table(self, name: str, effects: Mapping[str, Effect]) -> _Entry:
        [(module, rows)] = self.members[name]
        effect = effects[module]
        if effect.weight is not None and len(rows):
            return [Change(_take(effect.weight, rows).T)], None, None
        if effect.left is not None and effect.right is not None and len(rows):
            return [Change(effect.right.T, _take(effect.left, rows).T)], effect.scale, None
        return [], None, None

    def _own_rows(self, name: str, tuning: Tuning, effects: Mapping[str, Effect]) -> _Entry:
        if name.endswith("prefix"):
            layer = int(name.partition(".")[0])
            return [] if tuning.prefix is None else [None, Change(self._prefix(tuning.prefix, layer).T)], None, None
        rows = tuning.prompt if name == "prompt" else effects.get(self.modules.names.embedding, Effect()).added
        return [] if rows is None else [Change(rows.T)], None, None

    def _prefix(self, prefix: Tensor, layer: int) -> Tensor:  # [virtual tokens, keys and values]
        attention = self.blueprint.layers[layer - self.shard.layers.start].mixer
        assert isinstance(attention, Attention)
        return attention.arrange_prefix(prefix[:, layer])


def _members(source: LinearSource) -> list[tuple[str, Rows]]:
    members: list[tuple[str, Rows]] = []
    for member in source.apart():
        [module] = member.modules
        if member.order is None and len(member.outputs) == 1:
            members.append((module, member.outputs[0]))
        else:
            rows = torch.cat([torch.arange(each.start, each.stop) for each in member.outputs])
            members.append((module, rows if member.order is None else rows[member.order]))
    return members or [(next(iter(source.modules)), range(0))]  # a shard of added tokens alone


def _norm(place: AdapterSite, source: NormSource, effects: Mapping[str, Effect]) -> _Entry:
    """Past its modules, a norm of heads copies the values."""
    members = [(effects.get(module, Effect()), own) for module, _, own in source.runs()]
    members.append((Effect(), range(place.widths[0] - sum(len(own) for _, own in members))))
    shift = _joined([(effect.shift, rows) for effect, rows in members], 0)
    scale = _joined([(effect.scale, rows) for effect, rows in members], 1)
    return [], scale, None if shift is None else shift * (source.factor or 1)


def _take(tensor: Tensor, rows: Rows, filler: float = 0) -> Tensor:
    if isinstance(rows, Tensor):
        return tensor[rows]
    own = tensor[rows.start : rows.stop]
    return (
        own if len(own) == len(rows) else torch.cat([own, own.new_full((len(rows) - len(own), *own.shape[1:]), filler)])
    )


def _joined(vectors: Sequence[tuple[Tensor | None, Rows]], filler: float) -> Tensor | None:
    if all(vector is None for vector, _ in vectors):
        return None
    return torch.cat(
        [
            torch.full((len(rows),), float(filler)) if vector is None else _take(vector.float(), rows, filler)
            for vector, rows in vectors
        ]
    )
