"""tokenloom, timed from a streaming client through router and worker."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import uvloop

from benchmarks.engines.llama_cpp_build import LlamaCpp
from benchmarks.harness.interface import GGUF_FORMATS, OURS, Answer, Setup, Subject, Traffic
from benchmarks.harness.load import drive
from benchmarks.harness.processes import Server, serve
from tokenloom.config.model import DEFAULT_MODEL

SPECULATING = f"{OURS}, ngram"


def setup(subject: Subject, speculate: bool = False) -> Setup:
    flags = [*subject.flags, f"--speculate={'ngram' if speculate else 'off'}"]
    flags += [f"--tokenizer={DEFAULT_MODEL}"] * subject.is_random
    model = subject.folder
    if subject.format in GGUF_FORMATS:
        model = LlamaCpp(subject.folder, subject.threads, subject.cache).weights(subject.format)
    return Setup(SPECULATING if speculate else OURS, "", " ".join(flags), partial(start, str(model), flags))


@dataclass
class Served:
    server: Server
    adapters: Sequence[str] = ()  # the first requests' own

    def __post_init__(self) -> None:
        self.weight_bytes = self.server.weight_bytes

    def run(self, traffic: Traffic) -> list[Answer]:
        return uvloop.run(drive(self.server.address, traffic, self.adapters))


@contextlib.contextmanager
def start(model: str, flags: Sequence[str], adapters: Sequence[str] = ()) -> Iterator[Served]:
    with serve(model, *flags) as server:
        yield Served(server, adapters)
        if sys.platform == "linux":
            peaks = (f"{role} {peak / 1e6:.0f} MB" for role, peak in server.peak_memory().items())
            print(f"  peak resident memory with {' '.join(flags)}: {', '.join(peaks)}", file=sys.stderr)
