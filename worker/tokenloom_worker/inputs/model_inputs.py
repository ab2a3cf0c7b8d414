"""One model's inputs under one worker's limits, with their dummies proven large enough."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.config.images import ImageOptions
from tokenloom.errors import StartupError
from tokenloom.identity import spell
from tokenloom.protocol.images import ImageRule
from tokenloom_worker.inputs.contracts import TOKEN_LIMIT, ImageInput, ImageProcessor, Size, TextInput
from tokenloom_worker.inputs.registry import registry_for
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import ModelSpec
from tokenloom_worker.weights.source import Source, read_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Images:
    processor: ImageProcessor
    dummies: Sequence[Size]
    max_images: int  # in a request; with 0 there is no tower
    max_pixels: int
    settings: str  # all that the features depend on, beside the weights

    @property
    def rule(self) -> ImageRule:
        return self.processor.rule

    @property
    def tile_pixels(self) -> int:
        """Of the largest tile."""
        return self.rule.tile_size**2 * (self.rule.tile_tokens if self.rule.scaling else 1)


@dataclass(frozen=True)
class ModelInputs:
    text: TextInput
    dummy_prompt: Sequence[int]
    images: Images | None


def find_inputs(source: Source, config: Config, spec: ModelSpec, context: int, options: ImageOptions) -> ModelInputs:
    family = config.values["model_type"]
    registry = registry_for(family)
    text, image = registry.find(family, TextInput) or TextInput(), registry.find(family, ImageInput)
    prompt = text.dummy(context)
    _require_bound(family, "text", "tokens", len(prompt), context)
    return ModelInputs(text, prompt, _find_images(image, source, config, spec, options) if image else None)


def _find_images(
    entry: ImageInput, source: Source, config: Config, spec: ModelSpec, options: ImageOptions
) -> Images | None:
    settings, family = _preprocessor(source), config.values["model_type"]
    if entry.optional and not options.limit_images_per_request:
        return None
    if entry.optional and not ("vision_config" in config and settings.values):
        log.info("%s has no vision_config or no preprocessor_config.json, so it takes text only", source.name)
        return None
    processor = entry.processor(config, settings.with_defaults({TOKEN_LIMIT: options.max_image_tokens}), spec)
    rule, max_pixels = processor.rule, options.max_image_pixels
    if rule.token_id >= spec.vocab_size:
        raise StartupError(f"the image token's id is {rule.token_id}, but the model has {spec.vocab_size} tokens")
    if spec.open_prompt:
        raise StartupError(f"{family} computes a prompt in one step, so it cannot take images, which need several")
    sizes = entry.dummy(rule, max_pixels)
    _require_bound(family, "image", "pixels", max((width * height for width, height in sizes), default=0), max_pixels)
    _require_bound(family, "image", "tiles", max(rule.count_tiles(*size) for size in sizes), rule.most_tiles)
    identity = spell((rule, config.values, settings.values))
    return Images(processor, sizes, options.limit_images_per_request, max_pixels, identity)


def _preprocessor(source: Source) -> Config:
    """transformers 5 keeps these settings within the processor's, and earlier versions in a file of their own."""
    whole = Config(read_json(source, "processor_config.json") or {}, "processor_config.json")
    if nested := whole.section("image_processor"):
        return Config(nested, "processor_config.json")
    return Config(read_json(source, "preprocessor_config.json") or {}, "preprocessor_config.json")


def _require_bound(family: str, modality: str, unit: str, dummy: int, most: int) -> None:
    if dummy < most:
        raise StartupError(
            f"the dummy {modality} input of {family} has {dummy} {unit}, but a request's may have {most}; "
            "memory is planned by it, so its factory must give an upper bound"
        )
