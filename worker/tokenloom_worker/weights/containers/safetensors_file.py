"""A safetensors file."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenloom.errors import StartupError
from tokenloom_worker.weights.checkpoint import TensorInfo

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn"}
_DTYPES |= {"F8_E8M0": "float8_e8m0fnu", "U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}
# Mapping a file parses its whole header, which with thousands of experts takes far longer than reading one of them.
_MANY_TENSORS = 1000
_SMALL_TENSOR = 1 << 22  # elements


@dataclass(frozen=True)
class SafetensorsFile:
    path: Path

    def infos(self) -> dict[str, TensorInfo]:
        try:
            with safe_open(self.path, "pt") as file:
                views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                return {
                    name: TensorInfo(tuple(view.get_shape()), _DTYPES.get(view.get_dtype(), view.get_dtype()))
                    for name, view in views.items()
                }
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{self.path} is not a whole safetensors file ({error}); download it again") from None

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Any]:
        if self._reader and math.prod(self._reader.get_slice(name).get_shape()) <= _SMALL_TENSOR:
            yield self._reader.get_tensor(name)
            return
        with safe_open(self.path, "pt") as file:
            yield file.get_slice(name)

    @cached_property
    def _reader(self) -> Any:
        """Only a file of many tensors has one. It stays open, and maps nothing."""
        reader = safe_open(self.path, "pt", backend="pread")
        return reader if len(reader.keys()) > _MANY_TENSORS else None
