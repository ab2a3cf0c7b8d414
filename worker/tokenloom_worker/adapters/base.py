"""The base's own weights, read again from its files when an adapter is defined in terms of them."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.adapters.folding import pieces
from tokenloom_worker.adapters.modules import Modules, Shape
from tokenloom_worker.adapters.rescaled import RescaledBase
from tokenloom_worker.weights.checkpoint import Checkpoint, read_floats, tied_name
from tokenloom_worker.weights.formats.coded import CodedFormat
from tokenloom_worker.weights.formats.restore import input_factor, restore_rows
from tokenloom_worker.weights.source import file_identity


def stored_name(module: str, modules: Modules, checkpoint: Checkpoint) -> str:
    if module not in modules.by_token or not modules.names.head.tied:
        return module
    # Dummy weights have no names, and are made under the embedding's.
    return tied_name(checkpoint, module, modules.by_token) if checkpoint.paths else modules.names.embedding


def stored_rows(checkpoint: Checkpoint, name: str, shape: Shape, rows: range) -> Tensor:
    return read_floats(checkpoint, name, shape.transposed, slice(rows.start, rows.stop), slice(0, shape.depth))


class Base:
    """Any thread may call it. All results are float32."""

    def __init__(self, modules: Modules, format: CodedFormat, rescaled: RescaledBase | None = None) -> None:
        self.modules, self.rescaled = modules, rescaled
        self._format, self._checkpoint = format, format.checkpoint
        self._state = self._identity()
        self._stored = {module: stored_name(module, modules, self._checkpoint) for module in modules.by_token}
        self._vectors: dict[str, Tensor] = {}
        self._factors: dict[str, Tensor | None] = {}
        self._lock = threading.Lock()

    def rows(self, module: str, rows: range) -> Tensor:
        """As they are served, so perhaps quantized."""
        source = self.modules.shapes[self._stored.get(module, module)].source
        assert source
        with self._reading():
            return restore_rows(self._format, source, rows)

    def begins_with(self, module: str, weight: Tensor) -> bool:
        """Whether the two are equal, in the rows that both have."""
        name, shape = self._stored.get(module, module), self.modules.shapes[module]
        if not (info := self._checkpoint.info(f"{name}.weight")) or not info.is_float:
            return False
        for rows in pieces(range(min(len(weight), shape.rows)), shape.depth):
            with self._reading():
                stored = stored_rows(self._checkpoint, name, shape, rows)
                if not torch.equal(stored, weight[rows.start : rows.stop].float()):
                    return False
        return True

    def factor(self, module: str) -> Tensor | None:
        """Of its inputs, which `rows` includes."""
        if module not in self._factors and (source := self.modules.shapes[module].source):
            with self._lock:
                self._factors[module] = input_factor(self._format, source)
        return self._factors[module]

    def gain(self, module: str, stored: Tensor | None = None) -> Tensor:
        """Of a norm, with the base's weight or with another that is `stored` as that is."""
        norm = self.modules.shapes[module].norm
        assert norm
        if stored is None:
            stored = self._vector(f"{module}.weight") if norm.gain else torch.ones(norm.size)
        return stored.float() + norm.offset

    def bias(self, module: str) -> Tensor:
        shape, name = self.modules.shapes[module], f"{module}.bias"
        return self._vector(name) if shape.bias or name in self._checkpoint else torch.zeros(shape.rows)

    def _vector(self, name: str) -> Tensor:
        if name not in self._vectors:
            with self._reading():
                self._vectors[name] = self._checkpoint.read(name)[0].to(torch.float32, copy=True)
        return self._vectors[name]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with self._lock:
            if self._identity() != self._state:
                raise StartupError("it needs the base's weights, whose files have changed since this worker started")
            yield

    def _identity(self) -> list[object]:
        return list(map(file_identity, self._checkpoint.paths))
