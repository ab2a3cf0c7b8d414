"""An adapter's changes to a vision tower. The tower is not quantized or split, so they go into its weights as used."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenloom_worker.adapters.tuning import Edit

# The modules of a multimodal checkpoint beside its language model.
_BESIDE = re.compile(
    r"(model\.)?(visual|vision_(tower|model|embedder)|connector|(multi_modal|mm)_projector|embed_vision"
    r"|audio_tower|embed_audio)\."
)


def is_beside_the_language_model(path: str) -> bool:
    return bool(_BESIDE.match(path))


@dataclass
class TowerTuning:
    """A tower's `WeightHooks`. Both mappings are by a parameter's name."""

    merged: Mapping[str, Edit]
    active: Mapping[str, Edit] = field(default_factory=dict)  # for the tile that is being encoded

    def on_load(self, key: str, weight: Tensor) -> Tensor:
        return _edited(weight.float(), self.merged[key]) if key in self.merged else weight

    def on_use(self, key: str, weight: Tensor) -> Tensor:
        return _edited(weight, self.active[key]) if key in self.active else weight


def _edited(weight: Tensor, edit: Edit) -> Tensor:
    """In the weight's type and on its device. A convolution's inputs count as one dimension."""
    result = (weight if edit.weight is None else edit.weight).to(weight.device, torch.float32).view(len(weight), -1)
    if edit.left is not None and edit.right is not None:
        left, right = (each.to(weight.device, torch.float32) for each in (edit.left, edit.right))
        result = torch.addmm(result, left, right, alpha=edit.scale)
    if edit.magnitude is not None:
        result = result * (edit.magnitude.to(result) / result.norm(dim=1))[:, None]
    return result.view(weight.shape).to(weight.dtype)


def tensors_of(edits: Mapping[str, Edit]) -> list[Tensor]:
    parts = (part for edit in edits.values() for part in (edit.weight, edit.left, edit.right, edit.magnitude))
    return [part for part in parts if part is not None]
