"""A checkpoint in files, read one tensor at a time."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.weights.checkpoint import Region, Shapes, TensorInfo
from tokenloom_worker.weights.containers.weight_file import WeightFile
from tokenloom_worker.weights.leftovers import is_harmless, prediction_layers

_LISTED_PROBLEMS = 20


@dataclass(frozen=True)
class _Entry:
    file: WeightFile
    name: str  # as stored
    info: TensorInfo


class StoredCheckpoint:
    def __init__(self, name: str, files: Sequence[WeightFile], prefix: str) -> None:
        self._name = name
        self._entries = {
            stored.removeprefix(prefix): _Entry(file, stored, info)
            for file in files
            for stored, info in file.infos().items()
        }
        self.paths = [file.path for file in files]
        self.checksums: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def info(self, name: str) -> TensorInfo | None:
        return self._entries[name].info if name in self._entries else None

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest weight."""
        weights = [entry.info for name, entry in self._entries.items() if not name.endswith("bias")]
        floats = [info for info in weights if info.is_float]
        largest = max(floats, key=lambda info: math.prod(info.shape), default=TensorInfo((), "float32"))
        dtype: torch.dtype = getattr(torch, largest.dtype)
        return dtype

    def expect(self, shapes: Shapes) -> None:
        problems = []
        for name, wanted in shapes.items():
            entry = self._entries.get(name)
            shape, dtype = (wanted.shape, wanted.dtype) if isinstance(wanted, TensorInfo) else (wanted, None)
            if entry is None:
                problems.append(f"{name} is missing")
            elif entry.info.shape != shape:
                problems.append(f"{entry.name} is {list(entry.info.shape)}, not {list(shape)}")
            elif entry.info.dtype != dtype if dtype else not entry.info.is_float:
                problems.append(f"{entry.name} is {entry.info.dtype}, not {dtype or 'a 16- or 32-bit float'}")
        quantized = {name.rpartition(".")[0] for name, wanted in shapes.items() if isinstance(wanted, TensorInfo)}
        extra = prediction_layers(self._entries, shapes)
        unused = (name for name in self._entries if name not in shapes and not is_harmless(name, quantized))
        unused = (name for name in unused if not name.startswith(extra))
        problems += [f"{self._entries[name].name} has no place" for name in unused]
        refuse_weights(self._name, problems)

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        entry = self._entries[name]
        with entry.file.open(entry.name) as stored:
            tensors: list[Tensor] = [stored[region or ...].contiguous() for region in regions]
        for region, tensor in zip(regions, tensors, strict=True):
            self.checksums[f"{name}{region}"] = checksum(tensor)
        return tensors


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data)


def refuse_weights(model: str, problems: Sequence[str]) -> None:
    """Raises if there are any."""
    if problems:
        more = f"; and {len(problems) - _LISTED_PROBLEMS} more" if len(problems) > _LISTED_PROBLEMS else ""
        listed = "; ".join(problems[:_LISTED_PROBLEMS])
        raise StartupError(f"the weights of {model} do not match its config.json: {listed}{more}")
