"""The images of Gemma 4: one tile of the image's shape, scaled up or down to a budget of tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from tokenloom.errors import StartupError
from tokenloom.protocol.images import ImageRule
from tokenloom_worker.inputs.contracts import TOKEN_LIMIT, Normalization, Tower
from tokenloom_worker.inputs.vision import (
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

_BUDGETS = (70, 140, 280, 560, 1120)  # that the model was trained with


class Gemma4Images:
    def __init__(self, config: Config, settings: Config, spec: ModelSpec) -> None:
        self._config, vision = config, config.within("vision_config")
        patch, pooled = vision.count("patch_size", 16), vision.count("pooling_kernel_size", 3)
        require_agreement(settings, "patch_size", patch)
        require_agreement(settings, "pooling_kernel_size", pooled)
        require_resizing(settings)
        if TOKEN_LIMIT in settings:
            tokens = max((each for each in _BUDGETS if each <= settings.count(TOKEN_LIMIT)), default=0)
            if not tokens:
                raise StartupError(
                    f"{TOKEN_LIMIT} is {settings.values[TOKEN_LIMIT]}; Gemma 4 needs {_BUDGETS[0]} or more"
                )
        elif (tokens := settings.count("max_soft_tokens", 280)) not in _BUDGETS:
            raise settings.error("max_soft_tokens", f"one of {', '.join(map(str, _BUDGETS))}")
        self.rule = ImageRule(
            token="<|image|>",
            token_id=config.token("image_token_id", 258880),
            tile_tokens=tokens,
            tile_size=patch * pooled,
            before_whole="<|image>",
            after_whole="<image|>",
            scaling="fill",
            max_pixels=tokens * (patch * pooled) ** 2,
        )
        self._resampling = read_resampling(settings, "bicubic")
        self.normalization = Normalization.read(settings, [0] * 3, [1] * 3, by_default=False)
        self.scratch_pixels = 2 * self.rule.max_pixels  # a larger first pass fits in what decoding the image took

    def cut(self, image: Image) -> list[Image]:
        return [image.resize(self.rule.size_of(self.rule.token_grid(*image.size)), self._resampling)]

    def build_tower(self) -> Tower:
        from transformers import AutoModel
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        config, tokens = transformers_config(self._config), self.rule.tile_tokens
        vision = config.vision_config
        embedder = Gemma4MultimodalEmbedder(vision, config.text_config)
        module = _Tower(AutoModel.from_config(vision), embedder, vision.patch_size)
        prefixes = {start + part: part for start in ("model.", "") for part in ("vision_tower.", "embed_vision.")}
        patches = tokens * vision.pooling_kernel_size**2
        # Its pooling is a matrix of patches by tokens, and its attention may have a mask.
        return Tower(module, prefixes, live_values(vision, patches) + patches * (4 * tokens + 2 * patches))


class _Tower(nn.Module):
    def __init__(self, vision_tower: nn.Module, embed_vision: nn.Module, patch: int) -> None:
        super().__init__()
        self.vision_tower, self.embed_vision, self._patch = vision_tower, embed_vision, patch

    def forward(self, tile: Tensor) -> Tensor:
        """Without the padding that transformers' processor adds for batches, which no other patch sees."""
        patch = self._patch
        rows, columns = (side // patch for side in tile.shape[2:])
        patches = tile.view(3, rows, patch, columns, patch).permute(1, 3, 2, 4, 0).reshape(1, rows * columns, -1)
        index = torch.arange(rows * columns, device=tile.device)
        places = torch.stack([index % columns, index // columns], 1)[None]
        features: Tensor = self.embed_vision(self.vision_tower(patches, places).last_hidden_state)
        return features[None]
