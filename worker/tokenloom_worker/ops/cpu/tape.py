"""Where op calls go: straight to the kernels, or into a recording that is replayed without the GIL."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tokenloom_worker.ops.cpu import _native
from tokenloom_worker.ops.cpu.arena import Arena


class Tape(Protocol):
    def output(self, like: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Room for a result with as many rows as `like`."""

    def add_native(self, op: str, counted: Tensor, arguments: Sequence[object]) -> None:
        """Calls a kernel, on as many rows as `counted` has."""

    def add_torch(self, function: Callable[..., Tensor], arguments: Sequence[object], out: Tensor) -> None:
        """Calls any function of tensors, and puts its result in `out`."""


class Eager:
    def __init__(self, machine: _native.Machine) -> None:
        self._machine = machine

    def output(self, like: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(len(like), width, dtype=dtype)

    def add_native(self, op: str, counted: Tensor, arguments: Sequence[object]) -> None:
        program = _native.Program(self._machine)
        getattr(program, op)(_native.RowCount(len(counted)), *arguments)
        program.run()

    def add_torch(self, function: Callable[..., Tensor], arguments: Sequence[object], out: Tensor) -> None:
        out.copy_(function(*arguments))


@dataclass(frozen=True)
class _Buffer:
    memory: Tensor  # with room for the most rows
    rows: _native.RowCount  # shared with the input that it derives from

    def in_use(self) -> Tensor:
        return self.memory[: self.rows.value]


class Recording:
    """Native segments, with a break wherever torch has to run.

    The recorded function sees stand-ins for buffers. When it drops a stand-in, nothing later can
    read that buffer, so the next output of the same shape takes it over and stays warm in cache.
    """

    def __init__(self, machine: _native.Machine) -> None:
        self._machine = machine
        self._arena = Arena()
        self._segment: _native.Program | None = None
        self._steps: list[Callable[[], object]] = []
        self._buffers: dict[int, _Buffer] = {}  # by the id of a living stand-in
        self._spare: defaultdict[tuple[int, int, torch.dtype], list[Tensor]] = defaultdict(list)

    def capture(self, function: Callable[[Any], Tensor], largest: object) -> Callable[[Any], Tensor]:
        stand_ins = _map(Tensor, lambda like: self._lend(torch.zeros_like(like), _native.RowCount(len(like))), largest)
        buffers = [None if leaf is None else self._buffer(leaf) for leaf in _leaves(stand_ins)]
        inputs = [(buffer.memory.numpy(), buffer.rows) if buffer else None for buffer in buffers]
        result = self._buffer(function(stand_ins))

        copies: list[tuple[Any, Any]] = []  # arrays, to and from
        latest: object = None
        output = result.memory

        def bind(given: object) -> None:
            copies.clear()
            for recorded, tensor in zip(inputs, _leaves(given), strict=True):
                if recorded and tensor is not None:
                    (memory, rows), values = recorded, tensor.numpy()
                    copies.append((memory[: len(values)], values))
                    rows.value = len(values)
                elif recorded or tensor is not None:
                    raise ValueError("a replay must have the same optional inputs as its recording")

        def replay(given: object) -> Tensor:
            nonlocal latest, output
            if given is not latest:  # steps in a row mostly bring the same tensors, with new values
                latest = None
                bind(given)
                latest, output = given, result.in_use()
            for memory, values in copies:
                memory[...] = values
            for step in self._steps:
                step()
            return output

        return replay

    def output(self, like: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        spare = self._spare[len(like), width, dtype]
        # The padding keeps the rows of a register tile from falling into the same cache sets.
        memory = spare.pop() if spare else self._arena.zeros((len(like), width + 16), dtype)[:, :width]
        stand_in = self._lend(memory, self._buffer(like).rows)
        weakref.finalize(stand_in, spare.append, memory)
        return stand_in

    def add_native(self, op: str, counted: Tensor, arguments: Sequence[object]) -> None:
        if self._segment is None:
            self._segment = _native.Program(self._machine)
            self._steps.append(self._segment.run)
        memories = _map(_Buffer, lambda buffer: buffer.memory, self._resolve(arguments))
        getattr(self._segment, op)(self._buffer(counted).rows, *memories)

    def add_torch(self, function: Callable[..., Tensor], arguments: Sequence[object], out: Tensor) -> None:
        resolved, target = self._resolve(arguments), self._buffer(out)
        self._segment = None
        self._steps.append(lambda: target.in_use().copy_(function(*_map(_Buffer, _Buffer.in_use, resolved))))

    def _lend(self, memory: Tensor, rows: _native.RowCount) -> Tensor:
        # On the meta device, so that a torch op on it cannot quietly compute once and become a constant.
        stand_in = torch.empty(memory.shape, dtype=memory.dtype, device="meta")
        self._buffers[id(stand_in)] = _Buffer(memory, rows)
        weakref.finalize(stand_in, self._buffers.pop, id(stand_in))
        return stand_in

    def _buffer(self, stand_in: Tensor) -> _Buffer:
        if id(stand_in) not in self._buffers:
            raise ValueError("a recorded function may only pass tensors from one op to the next")
        return self._buffers[id(stand_in)]

    def _resolve(self, arguments: Sequence[object]) -> Any:
        return _map(Tensor, lambda tensor: self._buffer(tensor) if tensor.is_meta else tensor, tuple(arguments))


def _map(kind: type, function: Callable[[Any], object], tree: Any) -> Any:
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(_map(kind, function, branch) for branch in tree)
    return function(tree) if isinstance(tree, kind) else tree


def _leaves(tree: Any) -> Iterator[Tensor | None]:
    if isinstance(tree, tuple):
        for branch in tree:
            yield from _leaves(branch)
    else:
        yield tree
