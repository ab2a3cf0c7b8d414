"""The contract for images: how one becomes tokens, as data from a worker, and what a router then sends with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenloom.identity import spelled

MAX_ASPECT_RATIO = 100  # scaling the short side of a thinner image up could take any amount of memory


@spelled(
    "ImageRule(token={token}, token_id={token_id}, tile_tokens={tile_tokens}, tile_size={tile_size}, "
    "longest_edge={longest_edge}, before_tile={before_tile}, after_row={after_row}, after_grid={after_grid}, "
    "before_whole={before_whole}, after_whole={after_whole})",
    optional={"slot": "slot", "scaling": "scaling", "min_pixels": "min_pixels", "max_pixels": "max_pixels"},
)
@dataclass(frozen=True, slots=True, kw_only=True)
class ImageRule:
    """An image is a grid of square tiles, which may be empty, and then one tile of all of it. No family is named here.

    A tile is `tile_tokens` times `token` in the prompt. `before_tile` to `after_whole` are the text around those.

    With `scaling`, an image is instead one tile that keeps its shape. It has a token for each square of `tile_size`,
    and `tile_tokens` at most.
    """

    token: str
    token_id: int
    tile_tokens: int
    tile_size: int  # pixels along a side
    longest_edge: int = 0  # what an image is scaled to, up or down, before it is cut; 0 if it is never cut
    before_tile: str = ""  # with {row} and {column}, which count from 1
    after_row: str = ""
    after_grid: str = ""
    before_whole: str = ""
    after_whole: str = ""
    slot: str = ""  # what a chat template writes for a whole image, if that is not `token` alone
    # nearest: to the nearest whole tokens, unless that leaves the two bounds. fill: up or down to `max_pixels`.
    scaling: Literal["", "nearest", "fill"] = ""
    min_pixels: int = 0
    max_pixels: int = 0

    @property
    def written(self) -> str:
        return self.slot or self.token

    @property
    def placeholder(self) -> str:
        """The token, of what is written, that gives way to an image's text."""
        return self.token if self.token in self.written else self.slot

    @property
    def most_tiles(self) -> int:
        side = math.ceil((self.longest_edge + self.longest_edge % 2) / self.tile_size)
        return side * side + 1 if side > 1 else 1

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns. The long side is stretched to whole tiles, and then the short side."""
        if not self.longest_edge:
            return 0, 0
        width, height = scale_to_edge(width, height, self.longest_edge)
        along = math.ceil(max(width, height) / self.tile_size)
        across = max(1, math.ceil(_short_side(width, height, along * self.tile_size) / self.tile_size))
        return (0, 0) if along == 1 else (across, along) if width >= height else (along, across)

    def count_tiles(self, width: int, height: int) -> int:
        return math.prod(self.grid(width, height)) + 1

    def token_grid(self, width: int, height: int) -> tuple[int, ...]:
        """Rows and columns of tokens, with `scaling`; else empty. The floats round as the publishers' do."""
        if not self.scaling:
            return ()
        side, sides = self.tile_size, (height, width)
        if self.scaling == "fill":
            rows, columns = (int(math.sqrt(self.max_pixels / (height * width)) * each / side) for each in sides)
            length = min(max(sides) // min(sides), self.max_pixels // side**2)  # of an image too thin for one row
            return (rows, columns) if rows and columns else (length, 1) if rows else (1, length)
        nearest = tuple(round(each / side) for each in sides)
        if (pixels := math.prod(nearest) * side**2) > self.max_pixels:
            return tuple(max(1, int(each / math.sqrt(height * width / self.max_pixels) / side)) for each in sides)
        if pixels < self.min_pixels:
            return tuple(math.ceil(each * math.sqrt(self.min_pixels / (height * width)) / side) for each in sides)
        return nearest

    def tokens_of(self, token_grid: Sequence[int]) -> int:
        """Of one tile."""
        return math.prod(token_grid) if token_grid else self.tile_tokens

    def size_of(self, token_grid: Sequence[int]) -> tuple[int, int]:
        """A tile's width and height."""
        rows, columns = token_grid or (1, 1)
        return columns * self.tile_size, rows * self.tile_size

    def count_tokens(self, width: int, height: int) -> int:
        return self.count_tiles(width, height) * self.tokens_of(self.token_grid(width, height))

    def spell(self, width: int, height: int) -> str:
        """The text that stands for an image of this size."""
        (rows, columns), tile = self.grid(width, height), self.token * self.tokens_of(self.token_grid(width, height))
        lines = (
            "".join(self.before_tile.format(row=row + 1, column=column + 1) + tile for column in range(columns))
            for row in range(rows)
        )
        grid = "".join(line + self.after_row for line in lines)
        return (grid and grid + self.after_grid) + self.before_whole + tile + self.after_whole


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """A checked image, and its placeholder ranges. Only those get its features, whichever ids the prompt has."""

    data: bytes = field(repr=False)  # the file
    digest: bytes  # its SHA-256
    pixels: int
    tile_starts: Sequence[int]  # in the prompt
    token_grid: Sequence[int] = ()  # as the rule gives it


def scale_to_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    """The long side becomes `edge`, and the short one an even number."""
    short = _short_side(width, height, edge)
    short = max(1, short + short % 2)
    return (edge, short) if width >= height else (short, edge)


def _short_side(width: int, height: int, long: int) -> int:
    # In floats and in this order, since the models were trained on what that rounds to.
    return int(long / (width / height)) if width >= height else int(long * (width / height))
