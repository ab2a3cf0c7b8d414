"""The images of Qwen3-VL and Qwen3.5: one tile of nearly the image's own size, with a token for each few patches."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tokenloom.protocol.images import MAX_ASPECT_RATIO, ImageRule
from tokenloom_worker.inputs.contracts import TOKEN_LIMIT, Normalization, Tower
from tokenloom_worker.inputs.vision import (
    CLIP_COLOURS,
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

# Published settings allow 16,384. A tile is encoded within one step, and its attention grows with the square of this.
_USUAL_LIMIT = 2048


class QwenImages:
    def __init__(self, config: Config, settings: Config, spec: ModelSpec) -> None:
        self._config, vision = config, config.within("vision_config")
        patch, merge = vision.count("patch_size", 16), vision.count("spatial_merge_size", 2)
        require_agreement(settings, "patch_size", patch)
        require_agreement(settings, "merge_size", merge)
        require_agreement(settings, "temporal_patch_size", vision.count("temporal_patch_size", 2))
        require_resizing(settings)
        if spec.rotary is None or spec.rotary.stretch:
            raise config.error("text_config", "free of dynamic and longrope scaling, which images' positions rule out")
        side, size = patch * merge, settings.within("size")
        if TOKEN_LIMIT in settings:
            most = settings.count(TOKEN_LIMIT) * side**2
        else:
            most = int(settings.number("max_pixels", size.number("longest_edge", 1280 * 28**2)))
            most = max(min(most, _USUAL_LIMIT * side**2), 1)
        least = max(min(int(settings.number("min_pixels", size.number("shortest_edge", 56**2))), most), 1)
        self.rule = ImageRule(
            token="<|image_pad|>",
            token_id=config.token("image_token_id", 248056 if "qwen3_5" in config.values["model_type"] else 151655),
            tile_tokens=_most_tokens(least / side**2, most / side**2),
            tile_size=side,
            slot="<|vision_start|><|image_pad|><|vision_end|>",
            scaling="nearest",
            min_pixels=least,
            max_pixels=most,
        )
        self._resampling = read_resampling(settings, "bicubic")
        self.normalization = Normalization.read(settings, *CLIP_COLOURS)
        self.scratch_pixels = 2 * self.rule.tile_tokens * side**2  # a larger first pass fits in what decoding took

    def cut(self, image: Image) -> list[Image]:
        return [image.resize(self.rule.size_of(self.rule.token_grid(*image.size)), self._resampling)]

    def build_tower(self) -> Tower:
        from transformers import AutoModel

        vision, tokens = transformers_config(self._config).vision_config, self.rule.tile_tokens
        patches, sets = tokens * vision.spatial_merge_size**2, 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        # Beside a layer's: the patches' copies, the four entries of each position's embedding, and the features.
        kept = patches * (6 * vision.temporal_patch_size * vision.patch_size**2 + 4 * vision.hidden_size)
        kept += 2 * tokens * sets * vision.out_hidden_size
        prefixes = dict.fromkeys(("model.visual.", "visual."), "visual.")
        return Tower(_Tower(AutoModel.from_config(vision), vision), prefixes, live_values(vision, patches) + kept)


def _most_tokens(least: float, most: float) -> int:
    """Rounding may pass the upper bound: a thin image keeps one row, and a small one has both sides rounded up."""
    long, short = math.sqrt(least * MAX_ASPECT_RATIO), math.sqrt(least / MAX_ASPECT_RATIO)
    return int(max(most, math.sqrt(most * MAX_ASPECT_RATIO), (long + 1) * (short + 1)))


class _Tower(nn.Module):
    def __init__(self, visual: nn.Module, vision: Any) -> None:
        super().__init__()
        self.visual = visual
        self._patch, self._merge, self._frames = (
            vision.patch_size,
            vision.spatial_merge_size,
            vision.temporal_patch_size,
        )

    def forward(self, tile: Tensor) -> Tensor:
        """The patches of one token are neighbours, and an image is a video of equal frames."""
        patch, merge = self._patch, self._merge
        rows, columns = (side // patch for side in tile.shape[2:])
        patches = tile.view(3, 1, rows // merge, merge, patch, columns // merge, merge, patch)
        patches = patches.expand(-1, self._frames, *patches.shape[2:]).permute(2, 5, 3, 6, 0, 1, 4, 7)
        grid = torch.tensor([[1, rows, columns]], device=tile.device)
        result = self.visual(patches.reshape(rows * columns, -1), grid_thw=grid)
        return torch.cat([result.pooler_output, *(result.get("deepstack_features") or ())], 1)[None]
