"""Limits on images, and on the work of encoding them."""

from dataclasses import dataclass

from tokenloom.config.flags import integer, option
from tokenloom.sizes import parse_size


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    limit_images_per_request: int = option(
        4, "Most images in a request. With 0 the vision tower is not loaded.", integer(0, 1024), "N", heading="images"
    )
    max_image_pixels: int = option(1 << 24, "Most pixels in an image.", integer(1, 1 << 26), "N")
    max_image_tokens: int | None = option(
        None,
        "Larger images are scaled down to so many tokens, for Qwen and Gemma 4. Unset: the model's own, up to 2048.",
        integer(1, 1 << 15),
        "N",
    )
    max_batch_tiles: int | None = option(
        None, "Most image tiles encoded in one step. Unset: 1 on a CPU, else 8.", integer(1, 1024), "N"
    )
    encoder_cache_memory: int | None = option(
        None,
        "Size of the cache of encoded images. Unset: room for 8 of the largest requests, up to 256MiB.",
        parse_size,
        "SIZE",
    )
