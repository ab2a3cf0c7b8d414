"""For each kind of cache: which of a sequence's blocks it needs. Positions count tokens, and indices count blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

# The CPU kernels read keys in aligned spans of this many. They give those before the window a weight of 0, which
# would not hide a NaN that a freed block's next owner left there, so a window keeps the whole span that it starts in.
KEY_SPAN = 64


class CachePolicy(Protocol):
    def first_needed(self, position: int) -> int:
        """The index of the first block that the token at `position`, or any later one, reads."""

    def reach(self, computed: int, tokens: int) -> int:
        """For how many of its `tokens` a sequence must have slots, once `computed` of them are in the cache."""

    def longest_hit(self, is_cached: Callable[[int], bool], most: int) -> int:
        """The longest prefix, of up to `most` blocks, that a sequence could go on from."""

    def most_blocks(self, tokens: int) -> int:
        """That a sequence needs at any time on its way to this length."""


@dataclass(frozen=True)
class FullAttention:
    """Takes blocks for all known tokens at once, so that a prompt is not dropped half computed, and keeps them."""

    block_size: int

    def first_needed(self, position: int) -> int:
        return 0

    def reach(self, computed: int, tokens: int) -> int:
        return tokens

    def longest_hit(self, is_cached: Callable[[int], bool], most: int) -> int:
        return next((index for index in range(most) if not is_cached(index)), most)

    def most_blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


@dataclass(frozen=True)
class SlidingWindow:
    """Holds the window and the next chunk of a prompt. What it frees behind pays for what it takes ahead."""

    block_size: int
    window: int
    chunk: int  # the most tokens in a step

    def first_needed(self, position: int) -> int:
        return max(position + 1 - self.window, 0) // KEY_SPAN * KEY_SPAN // self.block_size

    def reach(self, computed: int, tokens: int) -> int:
        return min(tokens, computed + self.chunk)

    def longest_hit(self, is_cached: Callable[[int], bool], most: int) -> int:
        end = index = most
        while index > self.first_needed(end * self.block_size):
            index -= 1
            if not is_cached(index):
                end = index
        return end

    def most_blocks(self, tokens: int) -> int:
        behind = self.window - 1 + max(KEY_SPAN, self.block_size) - 1
        return -(-min(tokens, behind + self.chunk) // self.block_size)
