"""The size of the KV cache, and of the context that it holds."""

from dataclasses import dataclass

from tokenloom.config.flags import integer, number, one_of, option
from tokenloom.sizes import parse_size


def _fraction(text: str) -> float:
    if not 0 < number(text) <= 1:
        raise ValueError("expected a number above 0, up to 1")
    return float(text)


def _block_size(text: str) -> int:
    return int(one_of("16", "32", "64", "128", "256")(text))


@dataclass(frozen=True, kw_only=True)
class KVCacheOptions:
    max_model_len: int | None = option(
        None,
        "Most tokens of prompt plus answer. Unset: the model's, or less if the cache is small.",
        integer(2),
        "N",
        heading="memory",
    )
    kv_cache_memory: int | None = option(
        None,
        "Size of each rank's KV cache, such as 4GiB. Unset: what --memory-fraction leaves, or on a CPU about 1GiB.",
        parse_size,
        "SIZE",
    )
    memory_fraction: float | None = option(
        None,
        "Share of the device's memory to fill; workers on one device divide it. Unset: up to 0.9.",
        _fraction,
        "SHARE",
    )
    memory_share: float = option(
        1.0,
        "The part of the device's memory that is this model's, beside other models. --memory-fraction is of that.",
        _fraction,
        "SHARE",
    )
    block_size: int = option(16, "Tokens in a KV block: 16, 32, 64, 128 or 256.", _block_size, "N")
    swap_space: int | None = option(
        None,
        "Host memory for each rank's evicted KV blocks. Unset: none.",
        parse_size,
        "SIZE",
    )
