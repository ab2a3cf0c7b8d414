"""What is timed, and what an engine must offer to be timed."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    requests: int  # all sent at once
    input_tokens: int
    output_tokens: int

    @property
    def counted_tokens(self) -> int:
        """Output tokens, or prompt tokens where there is no decoding."""
        return self.requests * (self.output_tokens if self.output_tokens > 1 else self.input_tokens)

    @property
    def quarter(self) -> "Workload":
        """With the same mix of prompt and decoding."""
        return Workload(self.requests, self.input_tokens // 4, max(1, self.output_tokens // 4))


WORKLOADS = {"solo": Workload(1, 128, 128), "batch": Workload(32, 128, 128), "prefill": Workload(4, 1024, 1)}


@dataclass(frozen=True)
class Contender:
    """One engine with one choice of settings."""

    engine: str
    settings: str
    seconds: Callable[[Workload], float]  # runs the workload on new random prompts
    compiles: bool = False  # on its first run, which then says nothing of its speed, and may fail
