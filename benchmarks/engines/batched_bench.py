"""Runs a workload through `llama-batched-bench`, which llama.cpp and its forks each have, with their own output."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.harness.interface import Answer, Traffic


@dataclass
class BatchedBench(contextlib.AbstractContextManager["BatchedBench"]):
    """It warms up and draws its own prompts, and times them and the decoding as two wholes."""

    # From the number of requests and the lengths of a prompt and an answer, to the seconds for the prompts and for all.
    measure: Callable[[int, int, int], tuple[float, float]]
    weight_bytes: float

    def __exit__(self, *_: object) -> None:
        """Each run is a process of its own."""

    def run(self, traffic: Traffic) -> list[Answer]:
        requests, length = len(traffic.prompts), traffic.lengths[0]
        first, last = self.measure(requests, len(traffic.prompts[0]), length)
        return [Answer(0, np.linspace(first, last, length).tolist()) for _ in range(requests)]
