"""What the parts of a decoder share: for as long as it is loaded, and during one forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenloom_worker.ops.batch import ForwardBatch, Sequences
from tokenloom_worker.ops.interface import LayerCache, Ops
from tokenloom_worker.parallel.peers import Peers


@dataclass(frozen=True)
class Runtime:
    ops: Ops
    place: torch.device
    peers: Peers | None
    context: int  # the most tokens in a sequence

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.ops.call(self.peers.sum, x.shape[1], x) if self.peers else x


@dataclass(frozen=True)
class ForwardPass:
    batch: ForwardBatch
    caches: Mapping[int, LayerCache]  # by layer
    groups: Sequence[tuple[Tensor, Sequences]]  # each cache group's slot mapping and sequences
    rotations: Sequence[tuple[Tensor | None, Tensor]]  # for each of `ModelSpec.rotaries`, from `Rotation.prepare`
    # By layer, a float32 [slots, *shape] for each of `StateSpec.shapes`. `batch.states` says which slots to use.
    states: Mapping[int, tuple[Tensor, ...]] = field(default_factory=dict)
    layer_inputs: Tensor | None = None  # [tokens, layers * width] per-layer embeddings
    keeps_rows: bool = False  # whether the last layer must finish the rows that have no logits too
