"""A model that is published as its difference from another, added up as it is read."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.weights.checkpoint import Checkpoint, Region, Shapes, TensorInfo, tied_name


class DeltaCheckpoint:
    """Rows that the delta has added, for new tokens, count as zeros in the base."""

    def __init__(self, delta: Checkpoint, base: Checkpoint, by_token: Sequence[str]) -> None:
        """`by_token` are the modules of the embedding and the head. A base that ties them may store only one."""
        self.dtype, self.paths = delta.dtype, [*delta.paths, *base.paths]
        self._delta, self._base, self._by_token = delta, base, by_token
        self._stand_ins = {f"{module}.weight": f"{tied_name(base, module, by_token)}.weight" for module in by_token}

    @property
    def checksums(self) -> dict[str, int]:
        return {**self._delta.checksums, **{f"base {name}": value for name, value in self._base.checksums.items()}}

    def __contains__(self, name: str) -> bool:
        return name in self._delta

    def __iter__(self) -> Iterator[str]:
        return iter(self._delta)

    def info(self, name: str) -> TensorInfo | None:
        return self._delta.info(name)

    def expect(self, shapes: Shapes) -> None:
        self._delta.expect(shapes)
        for name in shapes:
            own, base = self._delta.info(name), self._base.info(self._stand_ins.get(name, name))
            if not (own and own.is_float and base and base.is_float):
                raise StartupError(f"--delta-base needs {name} in floats in both models, but one lacks it")
            grows = name.rpartition(".")[0] in self._by_token and own.shape[:1] > base.shape[:1]
            if own.shape[grows:] != base.shape[grows:]:
                raise StartupError(f"{name} is {list(own.shape)} in MODEL, but {list(base.shape)} in --delta-base")

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        stored, sums = self._stand_ins.get(name, name), []
        own, base = self._delta.info(name), self._base.info(stored)
        assert own and base  # noqa: PT018
        for region, delta in zip(regions, self._delta.read(name, regions), strict=True):
            rows = range(own.shape[0])[region[0] if region else slice(None)]
            sums.append(delta.to(torch.float32, copy=True))
            if shared := range(rows.start, min(rows.stop, base.shape[0])):
                sums[-1][: len(shared)] += self._base.read(stored, [(slice(shared.start, shared.stop), *region[1:])])[0]
        return sums
