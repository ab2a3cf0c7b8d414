"""Random weights in any shape, for `--load-format dummy`."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tokenloom_worker.weights.checkpoint import Region, Shapes, TensorInfo

_DEVIATION = 0.02
_ROW_STEP = 17


class DummyCheckpoint:
    """Rows are overlapping windows on one seeded pool: billions cost no time, and every rank sees the same model."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.paths: Sequence[Path] = ()
        self.checksums = {"dummy": 0}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._pool = torch.empty(0)

    def __contains__(self, name: str) -> bool:
        return False  # it has only what a model must have

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def info(self, name: str) -> TensorInfo | None:
        return None

    def expect(self, shapes: Shapes) -> None:
        self._shapes = {name: shape for name, shape in shapes.items() if isinstance(shape, tuple)}
        longest = max(
            shape[0] * _ROW_STEP + sum(shape[-1:] if len(shape) < 3 else shape)
            for shape in [(1,), *self._shapes.values()]
            if shape
        )
        self._pool = (torch.randn(2 * longest, generator=torch.Generator().manual_seed(0)) * _DEVIATION).to(self.dtype)

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        shape, offset = self._shapes[name], zlib.crc32(name.encode()) % (len(self._pool) // 2)
        tensor = self._pool.as_strided(
            shape, (_ROW_STEP, *[1] * (len(shape) - 1)) if len(shape) > 1 else (1,) * len(shape), offset
        )
        if len(shape) == 1 and name.endswith(".weight"):  # a norm's gain
            tensor = tensor + 1
        return [tensor[region] for region in regions]
