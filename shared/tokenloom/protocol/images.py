"""The contract for images: how one becomes tokens, as data from a worker, and what a router then sends with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenloom.identity import spelled

MAX_ASPECT_RATIO = 100  # scaling the short side of a thinner image up could take any amount of memory


@spelled(
    "ImageRule(token={token}, token_id={token_id}, tile_tokens={tile_tokens}, tile_size={tile_size}, "
    "longest_edge={longest_edge}, before_tile={before_tile}, after_row={after_row}, after_grid={after_grid}, "
    "before_whole={before_whole}, after_whole={after_whole})"
)
@dataclass(frozen=True, slots=True, kw_only=True)
class ImageRule:
    """An image is a grid of square tiles, which may be empty, and then one tile of all of it. No family is named here.

    A tile is `tile_tokens` times `token` in the prompt. The last five fields are the text around those.
    """

    token: str  # also what a chat template writes for a whole image
    token_id: int
    tile_tokens: int
    tile_size: int  # pixels along a side
    longest_edge: int = 0  # what an image is scaled to, up or down, before it is cut; 0 if it is never cut
    before_tile: str = ""  # with {row} and {column}, which count from 1
    after_row: str = ""
    after_grid: str = ""
    before_whole: str = ""
    after_whole: str = ""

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

    def spell(self, width: int, height: int) -> str:
        """The text that stands for an image of this size."""
        (rows, columns), tile = self.grid(width, height), self.token * self.tile_tokens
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


def scale_to_edge(width: int, height: int, edge: int) -> tuple[int, int]:
    """The long side becomes `edge`, and the short one an even number."""
    short = _short_side(width, height, edge)
    short = max(1, short + short % 2)
    return (edge, short) if width >= height else (short, edge)


def _short_side(width: int, height: int, long: int) -> int:
    # In floats and in this order, since the models were trained on what that rounds to.
    return int(long / (width / height)) if width >= height else int(long * (width / height))
