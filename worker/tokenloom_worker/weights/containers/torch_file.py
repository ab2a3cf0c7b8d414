"""A file that `torch.save` wrote."""

import contextlib
import re
import tempfile
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.weights.checkpoint import TensorInfo

_REMAP_AFTER = 24 << 20  # bytes


class TorchFile:
    """Read weights-only: a file that names any code but torch's own tensor builders is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rewritten: Any = None
        self._mapped: Any = None
        self._touched = 0  # bytes of it
        self._lock = threading.Lock()  # weights are converted on several threads

    def infos(self) -> dict[str, TensorInfo]:
        try:
            content = self._load()
        except Exception as error:  # torch has no one type for this
            if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise StartupError(
                    f"{self.path} holds more than weights, and is not run (it names {code[1]})"
                ) from None
            reason = str(error).partition(". ")[0][:100] or type(error).__name__
            raise StartupError(f"{self.path} is not a whole PyTorch file ({reason}); download it again") from None
        if not isinstance(content, Mapping):
            raise StartupError(f"{self.path} holds a {type(content).__name__}, not tensors by name")
        tensors = {name: each for name, each in content.items() if isinstance(each, Tensor)}
        return {
            name: TensorInfo(tuple(each.shape), str(each.dtype).removeprefix("torch."))
            for name, each in tensors.items()
        }

    def open(self, name: str) -> contextlib.AbstractContextManager[Tensor]:
        with self._lock:
            return contextlib.nullcontext(self._map(name))

    def _map(self, name: str) -> Tensor:
        if not self._rewritten and not zipfile.is_zipfile(self.path):
            # The format before torch 1.6 cannot be mapped, and would be read whole for each tensor.
            content, self._rewritten = self._load(), tempfile.NamedTemporaryFile()  # noqa: SIM115
            torch.save(content, self._rewritten.name)
            del content
        content = self._mapped or self._load()
        # Mapping takes as long as reading many small tensors, so those share one.
        self._touched += content[name].nbytes + (2 << 20)  # the system may map a huge page's worth around it
        self._mapped, self._touched = (content, self._touched) if self._touched < _REMAP_AFTER else (None, 0)
        tensor: Tensor = content[name].detach()
        return tensor

    def _load(self) -> Any:
        path = self._rewritten.name if self._rewritten else self.path
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
