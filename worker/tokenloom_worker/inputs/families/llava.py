"""The images of LLaVA: one square tile, through CLIP or SigLIP, with a token for each patch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from tokenloom.protocol.images import MAX_ASPECT_RATIO, ImageRule
from tokenloom_worker.inputs.contracts import Normalization, Tower
from tokenloom_worker.inputs.vision import (
    CLIP_COLOURS,
    LLAVA_PREFIXES,
    live_values,
    read_resampling,
    require_resizing,
    transformers_config,
)
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import ModelSpec

if TYPE_CHECKING:
    from PIL.Image import Image

_CLIP, _SIGLIP = "clip_vision_model", "siglip_vision_model"
_LARGEST_SQUARE = 4096  # padding a long image to its own length could take a hundred times its memory


class LlavaImages:
    def __init__(self, config: Config, settings: Config, spec: ModelSpec) -> None:
        self._config, vision = config, config.within("vision_config")
        if (kind := vision.values.get("model_type", _CLIP)) not in (_CLIP, _SIGLIP):
            raise vision.error("model_type", f"{_CLIP} or {_SIGLIP}")
        clip = kind == _CLIP
        size, patch = (224, 32 if clip else 16) if vision.values else (336, 14)
        side = vision.count("image_size", size)
        self._positions = (side // vision.count("patch_size", patch)) ** 2 + clip  # CLIP's first is its class token
        if (strategy := config.values.get("vision_feature_select_strategy", "default")) not in ("default", "full"):
            raise config.error("vision_feature_select_strategy", "default or full")
        self._skipped = int(strategy == "default")
        token_id = config.aliased(image_token_index="image_token_id").token("image_token_index", 32000)
        self.rule = ImageRule(
            token="<image>", token_id=token_id, tile_tokens=self._positions - self._skipped, tile_size=side
        )

        maker = str(settings.values.get("image_processor_type", "CLIP" if clip else "Siglip"))
        siglip = maker.startswith("Siglip")
        self.normalization = Normalization.read(settings, *(([0.5] * 3,) * 2 if siglip else CLIP_COLOURS))
        self._resampling = read_resampling(settings, "bicubic")
        self._pads = maker.startswith("Llava") and settings.flag("do_pad", False)
        self._edge, self._keeps_shape = _read_size(settings, "size", side, siglip)
        crops = settings.flag("do_center_crop", not siglip)
        require_resizing(settings)
        if crops and _read_size(settings, "crop_size", side, True)[0] != side:
            raise settings.error("crop_size", f"{side}, which is what the vision tower takes")
        if self._edge < side or not (crops or (self._edge == side and (self._pads or not self._keeps_shape))):
            raise settings.error("size", f"one that ends as a square of {side}, which is what the vision tower takes")
        self.scratch_pixels = 2 * (_LARGEST_SQUARE**2 if self._pads else MAX_ASPECT_RATIO * self._edge**2)

    def cut(self, image: Image) -> list[Image]:
        edge, side = self._edge, self.rule.tile_size
        image = self._padded(image) if self._pads else image
        short = min(image.size)
        width, height = (int(edge * each / short) if self._keeps_shape else edge for each in image.size)
        left, top = (width - side) // 2, (height - side) // 2
        return [image.resize((width, height), self._resampling).crop((left, top, left + side, top + side))]

    def build_tower(self) -> Tower:
        from transformers import AutoModel
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        config = transformers_config(self._config)
        vision, chosen = config.vision_config, config.vision_feature_layer
        layers, states = [chosen] if isinstance(chosen, int) else chosen, vision.num_hidden_layers + 1
        if not all(-states <= layer < states for layer in layers):
            raise self._config.error("vision_feature_layer", f"from {-states} to {states - 1}")
        module = _Tower(AutoModel.from_config(vision), LlavaMultiModalProjector(config), layers, self._skipped)
        kept = self._positions * ((states + len(layers)) * vision.hidden_size + 3 * config.text_config.hidden_size)
        return Tower(module, LLAVA_PREFIXES, live_values(vision, self._positions) + kept)

    def _padded(self, image: Image) -> Image:
        """To a square, in the mean colour."""
        from PIL import Image as images

        if (excess := max(image.size) / _LARGEST_SQUARE) > 1:
            image = image.resize(
                (max(1, int(image.width / excess)), max(1, int(image.height / excess))), self._resampling
            )
        side, colour = max(image.size), tuple(int(255 * part) for part in self.normalization.mean)
        square = images.new("RGB", (side, side), colour)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square


def _read_size(settings: Config, key: str, default: int, square: bool) -> tuple[int, bool]:
    """An edge, and whether it is only the shortest. `square` says what a bare number means."""
    if not isinstance(settings.values.get(key), dict):
        return settings.count(key, default), not square
    size = settings.within(key)
    if size.values.keys() == {"shortest_edge"}:
        return size.count("shortest_edge"), True
    if size.count("height") != size.count("width"):
        raise settings.error(key, "a square")
    return size.count("height"), False


class _Tower(nn.Module):
    def __init__(self, vision_tower: nn.Module, projector: nn.Module, layers: Sequence[int], skipped: int) -> None:
        super().__init__()
        self.vision_tower, self.projector, self._layers, self._skipped = vision_tower, projector, layers, skipped

    def forward(self, tile: Tensor) -> Tensor:
        states = self.vision_tower(tile, output_hidden_states=True).hidden_states
        features: Tensor = self.projector(torch.cat([states[layer][:, self._skipped :] for layer in self._layers], -1))
        return features
