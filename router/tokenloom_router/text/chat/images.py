"""Checks the images of messages, and finds their places in a prompt."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenloom.errors import ContextLengthExceededError, InvalidArgumentError
from tokenloom.protocol.images import ImageRule, PlacedImage
from tokenloom.protocol.request import Message


@dataclass(frozen=True)
class CheckedImage:
    data: bytes = field(repr=False)
    digest: bytes
    size: tuple[int, int]  # width and height, when upright


def check_images(messages: Sequence[Message], max_pixels: int) -> list[CheckedImage]:
    """Blocks, and holds one decoded image at a time."""
    from tokenloom.image_files import measure_image

    named = (
        (data, f"messages[{m}].content[{i}]" if message.parts else f"messages[{m}].images[{i}]")
        for m, message in enumerate(messages)
        for i, data in enumerate(message.ordered)
        if isinstance(data, bytes)
    )
    return [
        CheckedImage(data, hashlib.sha256(data).digest(), measure_image(data, max_pixels, name)) for data, name in named
    ]


def check_images_fit(rule: ImageRule, images: Sequence[CheckedImage], limit: int) -> None:
    if (tokens := sum(rule.count_tokens(*image.size) for image in images)) > limit:
        problem = f"the images of messages make {tokens} tokens, which is more than {limit} tokens"
        raise ContextLengthExceededError(problem, param="messages")


def spell_images(rule: ImageRule, places: int, images: Sequence[CheckedImage]) -> list[str]:
    """Each image's whole text, for the `places` at which a template wrote one token for an image."""
    if places != len(images):
        raise InvalidArgumentError(
            f"messages has {len(images)} images, but the model's chat template made room for {places}; "
            "it may take them only from the user",
            param="messages",
        )
    return [rule.spell(*image.size) for image in images]


def place_images(rule: ImageRule, prompt: Sequence[int], images: Sequence[CheckedImage]) -> list[PlacedImage]:
    places = [place for place, token in enumerate(prompt) if token == rule.token_id]
    if len(places) != (needed := sum(rule.count_tokens(*image.size) for image in images)):
        raise InvalidArgumentError(
            f"the images of messages need {needed} tokens of id {rule.token_id}, but the model's tokenizer made "
            f"{len(places)}; it must give that id to {rule.token} and to no other text",
            param="messages",
        )
    placed, first = [], 0
    for image in images:
        grid, end = rule.token_grid(*image.size), first + rule.count_tokens(*image.size)
        starts = places[first : end : rule.tokens_of(grid)]
        placed.append(PlacedImage(image.data, image.digest, image.size[0] * image.size[1], starts, grid))
        first = end
    return placed
