"""The sizes that steps are padded to, so that a few graphs serve them all."""

import bisect
from collections.abc import Sequence

_MOST_STREAMS, _MOST_TOKENS = 512, 2048  # beyond these a step takes far longer than launching it


def bucket_sizes(max_batch_size: int) -> list[int]:
    """For steps that only decode. Past 64, padding adds less than a quarter."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, _MOST_STREAMS, 32))
    return _up_to(sizes, min(max_batch_size, _MOST_STREAMS))


def prompt_bucket_sizes(max_batch_tokens: int) -> list[int]:
    """For the tokens of other steps. Up to 256, padding is nearly free, since the weights' bytes are the limit."""
    sizes = (*range(32, 256, 32), *range(256, 1024, 64), *range(1024, _MOST_TOKENS, 128))
    return _up_to(sizes, min(max_batch_tokens, _MOST_TOKENS))


def bucket_for(count: int, sizes: Sequence[int]) -> int | None:
    index = bisect.bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else None


def _up_to(sizes: Sequence[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]
