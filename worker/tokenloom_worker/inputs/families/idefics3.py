"""The images of Idefics3 and SmolVLM: a grid of tiles and an overview, each shrunk to a few tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

from tokenloom.protocol.images import ImageRule, scale_to_edge
from tokenloom_worker.inputs.contracts import Normalization, Tower
from tokenloom_worker.inputs.vision import live_values, read_resampling, transformers_config
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import ModelSpec

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096


class Idefics3Images:
    def __init__(self, config: Config, settings: Config, spec: ModelSpec) -> None:
        self._config, vision = config, config.within("vision_config")
        tile = settings.within("max_image_size").count("longest_edge", vision.count("image_size", 224))
        self._patches, factor = tile // vision.count("patch_size", 32), config.count("scale_factor", 2)
        if not self._patches or self._patches % factor:
            raise config.error("scale_factor", f"a divisor of the {self._patches} patches along a tile")
        splits, resizes = settings.flag("do_image_splitting", True), settings.flag("do_resize", True)
        if splits and not resizes:
            raise settings.error("do_resize", "true while images are split, or their tiles would have no bound")
        self._edge = settings.within("size").count("longest_edge", 4 * tile) if resizes else 0
        if self._edge > _LONGEST_EDGE:
            raise settings.within("size").error("longest_edge", f"at most {_LONGEST_EDGE}")
        self._resampling = read_resampling(settings, "lanczos")
        self.normalization = Normalization.read(settings, [0.5] * 3, [0.5] * 3)
        self.rule = ImageRule(
            token="<image>",
            token_id=config.token("image_token_id", 128257),
            tile_tokens=(self._patches // factor) ** 2,
            tile_size=tile,
            longest_edge=self._edge if splits else 0,
            before_tile=_AROUND + "<row_{row}_col_{column}>",
            after_row="\n",
            after_grid="\n",
            before_whole=f"{_AROUND}<global-img>",
            after_whole=_AROUND,
        )
        self.scratch_pixels = 3 * (self._edge + tile) ** 2  # a scaling's source, its first pass and its result

    def cut(self, image: Image) -> list[Image]:
        (rows, columns), side = self.rule.grid(*image.size), self.rule.tile_size
        if self._edge:
            image = image.resize(scale_to_edge(*image.size, self._edge), self._resampling)
        if rows:
            image = image.resize((columns * side, rows * side), self._resampling)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*tiles, image.resize((side, side), self._resampling)]

    def build_tower(self) -> Tower:
        from transformers.models.idefics3 import modeling_idefics3 as theirs  # SmolVLM's classes compute the same

        config = transformers_config(self._config)
        module = _Tower(
            theirs.Idefics3VisionTransformer._from_config(config.vision_config), theirs.Idefics3Connector(config)
        )
        prefixes = {f"{start}{part}": part for start in ("model.", "") for part in ("vision_model.", "connector.")}
        return Tower(module, prefixes, live_values(config.vision_config, self._patches**2))


class _Tower(nn.Module):
    def __init__(self, vision_model: nn.Module, connector: nn.Module) -> None:
        super().__init__()
        self.vision_model, self.connector = vision_model, connector

    def forward(self, tile: Tensor) -> Tensor:
        features: Tensor = self.connector(self.vision_model(tile).last_hidden_state)
        return features
