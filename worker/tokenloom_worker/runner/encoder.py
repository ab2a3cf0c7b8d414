"""Rank 0's vision tower, and the one buffer that holds all its results."""

import math

import torch
from torch import Tensor, nn

from tokenloom.errors import StartupError, TokenloomError
from tokenloom_worker.adapters.tower import TowerTuning
from tokenloom_worker.inputs.cutter import HELD_IMAGES, Cutter
from tokenloom_worker.inputs.model_inputs import Images
from tokenloom_worker.ops.device import Device
from tokenloom_worker.scheduling.plan import Encode, Pixels


class Encoder:
    def __init__(
        self, images: Images, tower: nn.Module, tuning: TowerTuning, features: Tensor, device: Device, identity: str
    ) -> None:
        self.cutter, self.identity = Cutter(images), identity
        self.features = features  # [slots, tokens of a slot, width]
        self.weight_bytes = sum(weight.nbytes for weight in tower.parameters())
        self._images, self._tower, self._tuning, self._device = images, tower, tuning, device
        colours = images.processor.normalization
        self._scale = colours.scale
        self._mean, self._deviation = torch.tensor([colours.mean, colours.deviation], device=device.place)
        self._tried = False

    @torch.no_grad()
    def encode(self, tile: Encode) -> None:
        """One tile at a time, so that its features never depend on what else is encoded."""
        rule, device, grid = self._images.rule, self._device, tile.pixels.token_grid
        width, height = rule.size_of(grid)
        pixels = torch.frombuffer(bytearray(tile.pixels.data), dtype=torch.uint8).view(1, height, width, 3)
        pixels = (pixels.to(device.place) * self._scale - self._mean) / self._deviation
        self._tuning.active = tile.edits or {}
        features = self._tower(pixels.permute(0, 3, 1, 2).to(device.activation_dtype).contiguous())
        if features.shape != (expected := (1, rule.tokens_of(grid), self.features.shape[2])):
            raise ValueError(f"the features of a tile are {list(features.shape)}, not {list(expected)}")
        for slot, part in zip(tile.slots, features[0].split(self.features.shape[1]), strict=True):
            self.features[slot, : len(part)] = part

    def read(self, rows: Tensor, column: int, width: int) -> Tensor:
        return self.features.flatten(0, 1)[:, column : column + width].index_select(0, rows)

    def warm_up(self) -> None:
        """Finds a tower that does not fit its rule before any client does."""
        if not self._tried:
            self._try(largest=False)

    def run_dummies(self) -> None:
        """Holds the tiles of as many images as a `Cutter` does, while it cuts the largest and encodes a tile."""
        try:
            cuts = (b"".join(tile.data for tile in self.cutter.cut_blank(*size)) for size in self._images.dummies)
            largest = max(cuts, key=len)
            held = [bytearray(largest) for _ in range(HELD_IMAGES - 1)]
            self.cutter.cut_blank(*max(self._images.dummies, key=lambda size: size[0] * size[1]))
        except TokenloomError as error:
            raise StartupError(f"the dummy image input cannot be prepared: {error}") from None
        # The largest tile of a scaling rule could take a CPU minutes. There, the plan's estimate counts in any case.
        self._try(largest=not self._device.on_host)
        del held

    def _try(self, largest: bool) -> None:
        rule = self._images.rule
        grid = (1, rule.tile_tokens if largest else 1) if rule.scaling else ()
        slots = range(-(-rule.tokens_of(grid) // self.features.shape[1]))
        try:
            self.encode(Encode(b"", slots, Pixels(bytes(3 * math.prod(rule.size_of(grid))), grid)))
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError) as error:
            raise StartupError(f"the vision tower does not fit the preprocessor's settings: {error}") from None
        self._tried = True
