"""What an engine is given, and what it gives back. The peers' environment imports this, so it needs no package."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

GGUF_FORMATS = ("Q8_0", "Q4_K_M")  # tokenloom and llama.cpp both read the one file that llama-quantize writes
OURS = "tokenloom"


@dataclass(frozen=True)
class Traffic:
    """Greedy requests with end-of-sequence ignored. The next is sent when one ends."""

    prompts: Sequence[Sequence[int]]
    lengths: Sequence[int]  # of the answers
    in_flight: int
    arrivals: Sequence[float] = ()  # seconds before which each is not sent; only a server is given these

    def waves(self) -> Iterator["Traffic"]:
        """For an engine that takes a batch only as a whole."""
        for start in range(0, len(self.prompts), self.in_flight):
            part = slice(start, start + self.in_flight)
            yield Traffic(self.prompts[part], self.lengths[part], self.in_flight)


@dataclass
class Answer:
    """Times are `time.perf_counter`'s."""

    sent: float
    tokens: list[float] = field(default_factory=list)  # when each came
    cached: int | None = None  # prompt tokens, if the engine tells

    def note(self, count: int) -> None:
        """Tokens that come together share the time since those before them."""
        now = time.perf_counter()
        wait = now - self.tokens[-1] if self.tokens else 0
        self.tokens += [now - wait * later / count for later in reversed(range(count))]


class Runner(Protocol):
    weight_bytes: float

    def run(self, traffic: Traffic) -> list[Answer]:
        """In the order of the prompts."""


@dataclass(frozen=True)
class Subject:
    """A model at one width, and what every engine gets to run it with."""

    name: str
    folder: Path
    format: str
    threads: int
    cache: Path

    @property
    def quantize(self) -> str | None:
        return None if self.format in ("16-bit", *GGUF_FORMATS) else self.format

    @property
    def flags(self) -> list[str]:
        return [f"--quantize={self.quantize}"] if self.quantize else []


@dataclass(frozen=True)
class Demands:
    """What an engine's settings may depend on."""

    in_flight: int
    context: int  # the longest request, with its answer
    rectangular: bool = True  # random prompts of one length, all sent at once
    shares_prefixes: bool = False
    copies: bool = False  # so prompt lookup may help


@dataclass(frozen=True)
class Setup:
    """One engine with one choice of settings. Equal setups share a process."""

    engine: str
    version: str
    settings: str
    start: Callable[[], AbstractContextManager[Runner]] = field(compare=False)
