"""The kernels' tile sizes, by architecture. They are in tiles.json, of which `scripts/gpu 3` writes a tuned copy."""

import json
import os
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path

from tokenloom.errors import StartupError

TILES_VARIABLE = "TOKENLOOM_CUDA_TILES"
BUILT_IN = Path(__file__).with_name("tiles.json")
TORCH_MATMULS = ("_scaled_mm", "_int_mm")


@dataclass(frozen=True)
class Tile:
    rows: int  # of the batch; in a scan, of the state
    columns: int  # outputs; in attention, keys
    warps: int
    stages: int


@dataclass(frozen=True)
class TileTable:
    tiles: Mapping[str, Tile]
    torch_matmuls: tuple[str, ...]  # those of `TORCH_MATMULS` that are faster there than the Triton kernel


def read_table(capability: int, general: int) -> TileTable:
    """The built-in entries of a `general` architecture, under any of the chip's own, and those under the user's."""
    built_in = json.loads(BUILT_IN.read_text())
    entries = built_in[f"sm_{general}"] | built_in.get(f"sm_{capability}", {})
    if not (path := os.environ.get(TILES_VARIABLE)):
        return _table(entries)
    try:
        own = json.loads(Path(path).read_text())[f"sm_{capability}"]
        if unknown := sorted(own.keys() - entries.keys()):
            raise ValueError(f"there is no tile {unknown[0]!r}")
        return _table(entries | own)
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        reason = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise StartupError(f"{TILES_VARIABLE}={path} is no table of tiles for this GPU: {reason}") from None


def _table(entries: dict[str, dict[str, int]]) -> TileTable:
    tiles = {name: Tile(**sizes) for name, sizes in entries.items() if name != "torch"}
    for name, tile in tiles.items():
        if min(astuple(tile)) < 1 or any(size & (size - 1) for size in (tile.rows, tile.columns, tile.warps)):
            raise ValueError(f"the rows, columns and warps of {name!r} must be powers of two, and its stages 1 or more")
    if unknown := sorted({*entries["torch"]} - {*TORCH_MATMULS}):
        raise ValueError(f"'torch' may list {' and '.join(TORCH_MATMULS)}, but not {unknown[0]}")
    return TileTable(tiles, tuple(entries["torch"]))
