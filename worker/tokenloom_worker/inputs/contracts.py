"""What a family registers for each modality: an input processor, and a factory of its largest input."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

from torch import nn

from tokenloom.config.model import TextOptions
from tokenloom.config.presets import Preset
from tokenloom.protocol.images import MAX_ASPECT_RATIO, ImageRule
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.text.files import TextFiles, read_text_files
from tokenloom_worker.weights.source import Source

if TYPE_CHECKING:  # a text model needs no Pillow
    from PIL.Image import Image

Size = tuple[int, int]  # width and height
TOKEN_LIMIT = "--max-image-tokens"  # if that is given, it is among the preprocessor's settings under this key


@dataclass(frozen=True)
class Normalization:
    """A tower gets (byte * scale - mean) / deviation."""

    scale: float
    mean: Sequence[float]  # red, green, blue
    deviation: Sequence[float]

    @staticmethod
    def read(
        settings: Config, mean: Sequence[float], deviation: Sequence[float], by_default: bool = True
    ) -> Normalization:
        scale = settings.number("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1
        if not settings.flag("do_normalize", by_default):
            return Normalization(scale, (0, 0, 0), (1, 1, 1))
        mean = settings.numbers("image_mean", 3) if "image_mean" in settings else mean
        return Normalization(scale, mean, settings.numbers("image_std", 3) if "image_std" in settings else deviation)


@dataclass(frozen=True)
class Tower:
    module: nn.Module  # from one tile, [1, 3, height, width], to its features, [1, tokens, hidden * (1 + deepstack)]
    prefixes: Mapping[str, str]  # of stored names, and what the module has in their place; the first match counts
    live_values: int  # the most activations that it holds at once


class ImageProcessor(Protocol):
    @property
    def rule(self) -> ImageRule:
        """A router turns requests into token ids and placeholder ranges by this alone."""

    @property
    def normalization(self) -> Normalization: ...

    @property
    def scratch_pixels(self) -> int:
        """The most that `cut` holds at once, beside the image that it is given."""

    def cut(self, image: Image) -> Sequence[Image]:
        """The tiles of an upright RGB image, in the order of the rule. It runs on a thread of its own."""

    def build_tower(self) -> Tower:
        """With any weights. Only this should import transformers."""


def longest_prompt(context: int) -> Sequence[int]:
    return [0] * context


def extreme_images(rule: ImageRule, max_pixels: int) -> Sequence[Size]:
    """A square has the most tiles, and the thinnest image grows the most when its short side is scaled up."""
    side = math.isqrt(max_pixels - 1) + 1
    return [(side, side), (1, MAX_ASPECT_RATIO)]


@dataclass(frozen=True)
class TextInput:
    """The defaults suit every model whose tokenizer is in its files."""

    modality: ClassVar[str] = "text"
    processor: Callable[[Source, Config, int, TextOptions, Preset | None], TextFiles] = read_text_files
    dummy: Callable[[int], Sequence[int]] = longest_prompt  # given the context


@dataclass(frozen=True)
class ImageInput:
    modality: ClassVar[str] = "image"
    processor: Callable[[Config, Config, ModelSpec], ImageProcessor]  # given config.json and the preprocessor's
    dummy: Callable[[ImageRule, int], Sequence[Size]]  # given the pixel limit
    optional: bool = False  # a checkpoint without a tower's config, or without a preprocessor's, then takes text only
