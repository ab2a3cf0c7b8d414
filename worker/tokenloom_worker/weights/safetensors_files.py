"""Reads a safetensors checkpoint, one tensor at a time."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.weights.checkpoint import Region, Shapes
from tokenloom_worker.weights.source import Source, read_json

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_INDEX = "model.safetensors.index.json"
_LISTED_PROBLEMS = 20


@dataclass(frozen=True)
class _Entry:
    file: Path
    name: str  # as stored
    shape: tuple[int, ...]
    dtype: str


class SafetensorsCheckpoint:
    def __init__(self, source: Source, prefix: str) -> None:
        self._name = source.name
        self._entries = {
            entry.name.removeprefix(prefix): entry for file in _weight_files(source) for entry in _entries(file)
        }
        self.checksums: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def dtype(self) -> torch.dtype:
        """That of the largest tensor."""
        largest = max(self._entries.values(), key=lambda entry: math.prod(entry.shape), default=None)
        return _DTYPES.get(largest.dtype if largest else "", torch.float32)

    def expect(self, shapes: Shapes) -> None:
        problems = []
        for name, shape in shapes.items():
            entry = self._entries.get(name)
            if entry is None:
                problems.append(f"{name} is missing")
            elif entry.shape != shape:
                problems.append(f"{entry.name} is {list(entry.shape)}, not {list(shape)}")
            elif entry.dtype not in _DTYPES:
                problems.append(f"{entry.name} is {entry.dtype}, not a 16- or 32-bit float")
        # Saved masks, rotary tables and extra heads are skipped. Skipping a bias or a layer would change the model.
        modules = {name.rpartition(".")[0] for name in shapes}
        extra = (name for name in self._entries if name not in shapes)
        problems += [
            f"{self._entries[name].name} has no place"
            for name in extra
            if name.removesuffix(".bias") in modules or re.search(r"\.\d+\..*\.weight$", name)
        ]
        if problems:
            more = f"; and {len(problems) - _LISTED_PROBLEMS} more" if len(problems) > _LISTED_PROBLEMS else ""
            listed = "; ".join(problems[:_LISTED_PROBLEMS])
            raise StartupError(f"the weights of {self._name} do not match its config.json: {listed}{more}")

    def read(self, name: str, regions: Sequence[Region] = ((),)) -> list[Tensor]:
        entry = self._entries[name]
        # Opened anew each time: pages of a mapping that stayed open would count as this process's memory.
        with safe_open(entry.file, "pt") as file:
            stored = file.get_slice(entry.name)
            tensors: list[Tensor] = [stored[region or slice(None)].contiguous() for region in regions]
        for region, tensor in zip(regions, tensors, strict=True):
            self.checksums[f"{name}{region}"] = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensors


def _weight_files(source: Source) -> list[Path]:
    if single := source.find("model.safetensors"):
        return [single]
    index = read_json(source, _INDEX) if source.find(_INDEX, essential=True) else None
    if index is None or not isinstance(index.get("weight_map"), dict):
        raise StartupError(
            f"{source.name} has neither model.safetensors nor a usable {_INDEX}; "
            "only safetensors checkpoints can be loaded"
        )
    shards = {name: source.find(name, essential=True) for name in sorted(set(index["weight_map"].values()))}
    if missing := [name for name, path in shards.items() if path is None]:
        raise StartupError(f"{source.name} lacks shards that its index names: {', '.join(missing)}")
    return [path for path in shards.values() if path]


def _entries(path: Path) -> list[_Entry]:
    try:
        with safe_open(path, "pt") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [_Entry(path, name, tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()]
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is not a whole safetensors file ({error}); download it again") from None
