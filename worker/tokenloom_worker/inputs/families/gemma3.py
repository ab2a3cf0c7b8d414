"""The images of Gemma 3: one square tile through SigLIP, whose patches are averaged to fewer tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

from tokenloom.protocol.images import ImageRule
from tokenloom_worker.inputs.contracts import Normalization, Tower
from tokenloom_worker.inputs.vision import (
    LLAVA_PREFIXES,
    live_values,
    read_resampling,
    require_agreement,
    require_resizing,
    transformers_config,
)
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import ModelSpec

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma3Images:
    def __init__(self, config: Config, settings: Config, spec: ModelSpec) -> None:
        self._config, side = config, config.within("vision_config").count("image_size", 224)
        require_resizing(settings)
        for key in ("height", "width"):
            require_agreement(settings.within("size"), key, side)
        if settings.flag("do_pan_and_scan", False):
            raise settings.error("do_pan_and_scan", "false or null, as published; a client can send crops as images")
        self.rule = ImageRule(
            token="<image_soft_token>",
            token_id=config.aliased(image_token_index="image_token_id").token("image_token_index", 262144),
            tile_tokens=config.count("mm_tokens_per_image", 256),
            tile_size=side,
            slot="<start_of_image>",
            before_whole="\n\n<start_of_image>",
            after_whole="<end_of_image>\n\n",
        )
        self._resampling = read_resampling(settings, "bilinear")
        self.normalization = Normalization.read(settings, [0.5] * 3, [0.5] * 3)
        self.scratch_pixels = 10 * side**2  # beyond this, a tall image's first pass fits in what decoding took

    def cut(self, image: Image) -> list[Image]:
        return [image.resize(self.rule.size_of(()), self._resampling)]

    def build_tower(self) -> Tower:
        from transformers import AutoModel
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        config = transformers_config(self._config)
        vision = config.vision_config
        module = _Tower(AutoModel.from_config(vision), Gemma3MultiModalProjector(config))
        return Tower(module, LLAVA_PREFIXES, live_values(vision, (vision.image_size // vision.patch_size) ** 2))


class _Tower(nn.Module):
    def __init__(self, vision_tower: nn.Module, projector: nn.Module) -> None:
        super().__init__()
        self.vision_tower, self.projector = vision_tower, projector

    def forward(self, tile: Tensor) -> Tensor:
        features: Tensor = self.projector(self.vision_tower(tile).last_hidden_state)
        return features
