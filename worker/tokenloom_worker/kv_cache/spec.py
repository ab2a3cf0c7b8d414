"""What one layer keeps in the KV cache."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSpec:
    kv_heads: int
    """Of the whole model, however ranks divide them."""
    head_size: int
    window: int | None = None
    """A token attends to this many positions, its own included. None is full attention."""
