"""What one layer keeps between steps: keys and values, nothing of its own, or a recurrent state."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSpec:
    kv_heads: int
    """A mixer declares those of the whole model, and `cache_specs` gives a rank's."""
    head_size: int
    window: int | None = None
    """A token attends to this many positions, its own included. None is full attention."""
    latent: int | None = None
    """If set, a key's first so many elements are also its value, which so takes no memory."""

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_size


@dataclass(frozen=True)
class SharedCache:
    """The layer reads the keys and values of an earlier one, through the same window."""

    layer: int


@dataclass(frozen=True)
class StateSpec:
    """The layer sums up all earlier tokens in a few float32 tensors, whose size does not grow."""

    shapes: tuple[tuple[int, ...], ...]
    """Of one sequence, on this rank."""

    @property
    def nbytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))


LayerCacheSpec = CacheSpec | SharedCache | StateSpec
