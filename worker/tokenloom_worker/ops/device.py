"""A device as the rest of the worker sees it: its ops, its queue of work, its memory, and what suits it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_worker.ops.codes import FINE, RUNS, SPLIT, Coding, Packing, Rounding
from tokenloom_worker.ops.interface import Ops

Replay = Callable[[], Tensor]


class Capturable(NamedTuple):
    """A function whose tensors never move or change shape."""

    prepare: Callable[[], None]  # fills its inputs with harmless values
    run: Replay


class DeviceLostError(Exception):
    """Nothing more will run on the device in this process."""


class Queue(Protocol):
    """A device runs its work in the order of the calls, but perhaps after they have returned."""

    @property
    def depth(self) -> int:
        """How many steps are worth having under way."""

    def upload(self, values: NDArray[np.int32], into: Tensor) -> None: ...

    def download(self, tensor: Tensor) -> Callable[[], NDArray[np.int32]]:
        """Returns a function that waits for the values."""

    def host_rows(self, count: int, width: int) -> Sequence[Tensor]:
        """int64 vectors in the kind of host memory that the device copies fastest."""

    def aside(self, work: Callable[[], None]) -> Callable[[], None]:
        """Queues `work` after all so far, but beside what follows. What follows a call of the result waits for it."""

    def wait(self) -> None:
        """Returns when all work is done, or raises `DeviceLostError`."""


@dataclass(frozen=True)
class Claim:
    """Which device a process asks for, how much of it, and how it should run."""

    name: str = "auto"
    threads: int | None = None
    colocated: int = 1  # workers that share the device, this one among them
    local_rank: int = 0  # of this process, among its worker's on this machine
    local_ranks: int = 1
    batch_invariant: bool = True
    graphs: bool = True
    floats: bool = False  # whether unquantized weights must be multiplied as floats
    records: Path | None = None  # a folder where the device may note what need not be checked again


class FreeMemory(Protocol):
    def __call__(self, fraction: float = 1.0) -> int:
        """What is left of that fraction of this process's share of the device, if nobody else holds it."""


@dataclass(frozen=True)
class Traits:
    """What is known of a device without opening it."""

    on_host: bool  # whether it computes on the host's own memory
    packing: Packing
    fast_roundings: Collection[torch.dtype]  # the types in which a matmul is faster if its activations are too
    runtime_bytes: int  # of the device, that a process takes before it loads a model
    batch_tokens: int  # defaults that suit this device
    batch_size: int
    logit_rows: int  # at a time, so that scoring a long prompt never holds a [tokens, vocabulary] tensor
    # A rounding to 16 bits, if 8-bit weights take that as fast as one to 8: `SPLIT` where there is a matrix unit.
    for_bytes: Rounding | None = field(default=None, kw_only=True)
    attends_in_words: bool = field(default=False, kw_only=True)  # whether it is faster over an int16 cache

    def cache_type(self, dtype: torch.dtype, head_sizes: Iterable[int]) -> torch.dtype:
        """What suits a model of this type. int16 is finer than bfloat16, but no finer than float16."""
        words = self.attends_in_words and dtype == torch.bfloat16 and all(size % 16 == 0 for size in head_sizes)
        return torch.int16 if words else dtype

    def rounding_for(self, bits: int) -> Rounding | None:
        """What suits `int8` and `int4`. A GPU's integer matmul is faster only with one step for a whole row."""
        if not self.on_host or torch.int8 not in self.fast_roundings:
            return None
        return self.for_bytes if bits == 8 and self.for_bytes else Rounding(steps="span")

    def fine_rounding(self, coding: Coding) -> Rounding | None:
        """What suits the other weight-only formats in a 16-bit model."""
        if self.has_amx and coding.bits == 8:  # few rows would wait for 4 bits to be widened
            return coding.amx_rounding
        if torch.int16 not in self.fast_roundings or coding.levels == "e4m3":
            return None
        return RUNS if coding.plain else FINE

    @property
    def has_amx(self) -> bool:
        return self.for_bytes == SPLIT


@dataclass(frozen=True)
class Device(Traits):
    ops: Ops
    queue: Queue
    # Makes a faster form of each function; give the largest first. If that fails, it says so and returns none.
    # A result is valid until the next replay of any of them.
    capture: Callable[[Sequence[Capturable]], list[Replay]] | None
    name: str  # for people: the hardware
    place: torch.device
    activation_dtype: torch.dtype
    kernels: str  # for people: which implementation `ops` is
    layout: str  # names how `ops.pack` lays weights out
    reproducible: bool
    fallbacks: Collection[str]  # tuned ops that failed their check, and run as their reference ops
    free_memory: FreeMemory
    host_memory: Callable[[], int]  # what this process may still take there
    peak_memory: Callable[[Callable[[], None]], int]  # how much more it holds while a throwaway step runs
    idle: Callable[[], None] = lambda: None  # says that no step follows at once, so its threads need not spin
    answers_differ: bool = False  # as in the scheduler's `Limits`
    variant: str = ""  # what decides the bits of its results, beside `kernels`
    weight_check: Callable[["Device", int], "Device"] | None = None

    def check_weights(self, rows: int = 0) -> "Device":
        """Checks its kernels on the weights that steps have shown it, in batches as large as those, or of `rows`.

        Returns the device as it then is.
        """
        return self.weight_check(self, rows) if self.weight_check else self

    @property
    def description(self) -> str:
        """Of its kernels. Workers whose descriptions are equal give the same bits, if they are `reproducible`."""
        return f"{self.kernels} {self.variant}".strip()
