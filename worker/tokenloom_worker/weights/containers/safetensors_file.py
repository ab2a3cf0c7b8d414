"""A safetensors file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenloom.errors import StartupError
from tokenloom_worker.weights.checkpoint import TensorInfo

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn"}
_DTYPES |= {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}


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
        with safe_open(self.path, "pt") as file:
            yield file.get_slice(name)
