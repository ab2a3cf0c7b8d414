"""One of several models in the same weight files, under names of its own."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from tokenloom_worker.weights.checkpoint import Outline
from tokenloom_worker.weights.files import WeightFile


def subset(files: Sequence[WeightFile], prefixes: Mapping[str, str] | None) -> Sequence[WeightFile]:
    """The tensors that start with one of `prefixes`, the first of which gives way to its value. None keeps all."""
    return files if prefixes is None else [_Renamed(file, prefixes) for file in files]


class _Renamed:
    def __init__(self, file: WeightFile, prefixes: Mapping[str, str]) -> None:
        self.path = file.path
        self._file = file
        self._stored: dict[str, tuple[str, Outline]] = {}
        for name, outline in file.outlines().items():
            if (prefix := next(filter(name.startswith, prefixes), None)) is not None:
                self._stored[prefixes[prefix] + name.removeprefix(prefix)] = name, outline

    def outlines(self) -> dict[str, Outline]:
        return {name: outline for name, (_, outline) in self._stored.items()}

    def open(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return self._file.open(self._stored[name][0])
