"""What the kernels need to know of a GPU."""

from dataclasses import dataclass
from functools import cached_property

from tokenloom_worker.ops.cuda.tiles import Tile, TileTable, read_table


@dataclass(frozen=True)
class Chip:
    capability: int  # 80 for sm_80
    multiprocessors: int

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def is_large(self) -> bool:
        """Whether it has Hopper's matmul and shared memory."""
        return self.capability // 10 in (9, 10)

    @cached_property
    def table(self) -> TileTable:
        return read_table(self.capability, general=90 if self.is_large else 80)

    def tile_for(self, kernel: str, rows: int) -> Tile:
        """That for the fewest rows that are enough, or else the kernel's general one."""
        tiles = self.table.tiles
        names = (f"{kernel}, {most} rows" for most in (16, 32, 64, 256) if rows <= most)
        return tiles[next((name for name in names if name in tiles), kernel)]
