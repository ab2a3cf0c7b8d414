"""How many KV blocks to hold, and how long a context that allows."""

import logging

from tokenloom.errors import StartupError
from tokenloom.sizes import format_size

log = logging.getLogger(__name__)

BLOCK_SIZE = 16  # tokens


def count_blocks(budget: int, free: int, block_bytes: int) -> int:
    if budget > free:
        raise StartupError(
            f"--kv-cache-memory is {format_size(budget)}, "
            f"but only {format_size(free)} is free for this worker beside its weights"
        )
    if budget < block_bytes:
        raise StartupError(
            f"a KV cache of {format_size(budget)} cannot hold one block of {format_size(block_bytes)}; "
            "raise --kv-cache-memory or free some memory"
        )
    return budget // block_bytes


def fit_context(asked: int | None, model_limit: int, blocks: int, block_bytes: int) -> int:
    """The longest sequence to accept. One that could not fit alone would wait for ever."""
    capacity, length = blocks * BLOCK_SIZE, asked or model_limit
    if length <= capacity:
        return length
    problem = (
        f"a context of {length} tokens needs {format_size(-(-length // BLOCK_SIZE) * block_bytes)} of KV cache, "
        f"but {format_size(blocks * block_bytes)} holds only {capacity} tokens"
    )
    if asked:
        raise StartupError(f"{problem}; lower --max-model-len or raise --kv-cache-memory")
    log.warning("%s, so that is the limit; raise --kv-cache-memory for more", problem)
    return capacity
