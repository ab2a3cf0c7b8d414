"""Reads an adapter's tensors. Files are never mapped: one that is overwritten meanwhile would kill the worker."""

import contextlib
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from tokenloom.errors import StartupError
from tokenloom_worker.weights.source import refuse_lfs_pointer

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_LONGEST_HEADER = 16 << 20


def parse_tensors(file: str, content: Tensor) -> dict[str, Tensor]:
    """A pickle is read weights-only, so it runs no code."""
    refuse_lfs_pointer(file, content[:64].numpy().tobytes())
    try:
        if file.endswith(".safetensors"):
            return _view_safetensors(content)
        tensors = torch.load(io.BytesIO(content.numpy().data), "cpu", weights_only=True)
    except Exception as error:  # the libraries have no one type for this
        raise _unreadable(file, error) from None
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        raise StartupError(f"{file} must hold tensors by name")
    return {str(name): tensor.detach() for name, tensor in tensors.items()}


def _view_safetensors(content: Tensor) -> dict[str, Tensor]:
    """The library maps a file, or else copies it while it holds the GIL, which would stop every stream."""
    start = 8 + int.from_bytes(content[:8].numpy().tobytes(), "little")
    if start > min(len(content), _LONGEST_HEADER):
        raise ValueError("no whole header")
    header, data, tensors = json.loads(content[8:start].numpy().tobytes()), content[start:], {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        (first, end), dtype = entry["data_offsets"], _DTYPES.get(entry["dtype"])
        if not 0 <= first <= end <= len(data):
            raise ValueError(f"{name} lies past its end")
        own = data[first:end] if (start + first) % 8 == 0 else data[first:end].clone()
        tensors[name] = own.view(dtype).view(entry["shape"]) if dtype else own  # others are refused as bytes
    return tensors


def pick_tensors(path: Path, prefix: str) -> dict[str, Tensor]:
    """Reads those whose names start so, and no more of what may be a whole model's file."""
    try:
        with path.open("rb") as file:
            return _pick_safetensors(file, prefix) if path.suffix == ".safetensors" else _pick_pickled(file, prefix)
    except Exception as error:
        raise _unreadable(path.name, error) from None


def _pick_safetensors(file: BinaryIO, prefix: str) -> dict[str, Tensor]:
    length, tensors = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER), {}
    for name, entry in json.loads(file.read(length)).items():
        if name.startswith(prefix):
            first, end = entry["data_offsets"]
            own = _read_range(file, 8 + length + first, end - first)
            tensors[name] = own.view(_DTYPES[entry["dtype"]]).view(entry["shape"])
    return tensors


def _pick_pickled(file: BinaryIO, prefix: str) -> dict[str, Tensor]:
    """torch gives a fake tensor the place of its bytes. The format before torch 1.6 can only be read whole."""
    has_places = zipfile.is_zipfile(file)
    file.seek(0)
    with FakeTensorMode() if has_places else contextlib.nullcontext():
        found = {
            name: each for name, each in torch.load(file, "cpu", weights_only=True).items() if name.startswith(prefix)
        }

    def filled(fake: Any) -> Tensor:
        storage = fake.untyped_storage()
        own = _read_range(file, storage._checkpoint_offset, storage.nbytes())
        return own.view(fake.dtype).as_strided(fake.shape, fake.stride(), fake.storage_offset())

    return {name: filled(each) if has_places else each.detach() for name, each in found.items()}


def _read_range(file: BinaryIO, start: int, size: int) -> Tensor:
    if not 0 <= start <= start + size <= os.fstat(file.fileno()).st_size:
        raise ValueError("a tensor lies past its end")
    file.seek(start)
    return torch.frombuffer(bytearray(file.read(size)), dtype=torch.uint8)


def _unreadable(file: str, error: Exception) -> StartupError:
    reason = error.strerror if isinstance(error, OSError) else str(error).partition(". ")[0][:100]
    return StartupError(f"{file} is cut short, or holds more than weights ({reason or type(error).__name__})")
