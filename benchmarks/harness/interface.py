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
    arrivals: Sequence[float] = ()  # seconds before which each is not sent; see `Timetable`

    def waves(self) -> Iterator["Traffic"]:
        """For an engine that takes a batch only as a whole."""
        for start in range(0, len(self.prompts), self.in_flight):
            part = slice(start, start + self.in_flight)
            yield Traffic(self.prompts[part], self.lengths[part], self.in_flight)


class Timetable:
    """Tells when requests are due. Arrivals have no memory, so the time that an engine would sit idle is skipped."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._start, self.sent = traffic, time.perf_counter(), 0

    @property
    def is_over(self) -> bool:
        return self.sent == len(self._traffic.prompts)

    def seconds_to_next(self) -> float | None:
        """None if only the end of a request can make another due."""
        if self.is_over or not self._traffic.arrivals:
            return None
        return self._start + self._traffic.arrivals[self.sent] - time.perf_counter()

    def due(self, running: int) -> Iterator[tuple[int, float]]:
        """The index of each request to send now, and when it arrived."""
        if not running:
            self._start -= max(self.seconds_to_next() or 0, 0)
        for _ in range(self._traffic.in_flight - running):
            if self.is_over or (early := self.seconds_to_next() or 0) > 0:
                return
            self.sent += 1
            yield self.sent - 1, time.perf_counter() + early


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
    is_random: bool = False  # then it has no tokenizer either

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
    arrives: bool = False  # requests come at any time, so an engine of whole batches will not do
    step_tokens: int | None = None  # at most so many in a step, to keep streams smooth; None for the engine's choices

    @property
    def step_note(self) -> str:
        return f", {self.step_tokens} tokens a step" if self.step_tokens else ""


@dataclass(frozen=True)
class Setup:
    """One engine with one choice of settings. Equal setups share a process."""

    engine: str
    version: str
    settings: str
    start: Callable[[], AbstractContextManager[Runner]] = field(compare=False)
    warms_itself: bool = False  # each run is a process of its own, which gains nothing from an earlier one
