"""Rank 0's vision tower, and the one buffer that holds all its results."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tokenloom.errors import StartupError, TokenloomError
from tokenloom_worker.inputs.cutter import HELD_IMAGES, Cutter
from tokenloom_worker.inputs.model_inputs import Images
from tokenloom_worker.ops.device import Device


class Encoder:
    def __init__(self, images: Images, tower: nn.Module, features: Tensor, device: Device, identity: str) -> None:
        self.cutter, self.identity = Cutter(images), identity
        self.features = features  # [slots, tile tokens, hidden]
        self.weight_bytes = sum(weight.nbytes for weight in tower.parameters())
        self._images, self._tower, self._device = images, tower, device
        colours = images.processor.normalization
        self._scale = colours.scale
        self._mean, self._deviation = torch.tensor([colours.mean, colours.deviation], device=device.place)
        self._tried = False

    @torch.no_grad()
    def encode(self, pixels: bytes, slot: int) -> None:
        """One tile at a time, so that its features never depend on what else is encoded."""
        side, device = self._images.rule.tile_size, self._device
        tile = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(1, side, side, 3).to(device.place)
        tile = (tile * self._scale - self._mean) / self._deviation
        features = self._tower(tile.permute(0, 3, 1, 2).to(device.activation_dtype).contiguous())
        if features.shape != (expected := (1, *self.features.shape[1:])):
            raise ValueError(f"the features of a tile are {list(features.shape)}, not {list(expected)}")
        self.features[slot] = features[0]

    def overwrite(self, x: Tensor, places: NDArray[np.int32]) -> None:
        """`places` is rows of x, and then as many rows of the cache."""
        uploaded = torch.empty(len(places), dtype=torch.int32, device=x.device)
        self._device.queue.upload(places, uploaded)
        rows, cached = uploaded.long().chunk(2)
        x.index_copy_(0, rows, self.features.flatten(0, 1).index_select(0, cached).to(x.dtype))

    def warm_up(self) -> None:
        """Finds a tower that does not fit its rule before any client does."""
        if not self._tried:
            self._try(bytes(3 * self._images.rule.tile_size**2))

    def run_dummies(self) -> None:
        """Holds the tiles of as many images as a `Cutter` does, while it cuts the largest and encodes a tile."""
        try:
            largest = max((self.cutter.cut_blank(*size) for size in self._images.dummies), key=len)
            held = [bytearray(b"".join(largest)) for _ in range(HELD_IMAGES - 1)]
            self.cutter.cut_blank(*max(self._images.dummies, key=lambda size: size[0] * size[1]))
        except TokenloomError as error:
            raise StartupError(f"the dummy image input cannot be prepared: {error}") from None
        self._try(largest[0])
        del held

    def _try(self, pixels: bytes) -> None:
        try:
            self.encode(pixels, 0)
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError) as error:
            raise StartupError(f"the vision tower does not fit the preprocessor's settings: {error}") from None
        self._tried = True
