"""The highest rate of arrivals at which an engine answers nine requests in ten within two limits on latency."""

import bisect
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.harness.comparison import EnginePool
from benchmarks.harness.interface import Answer, Setup
from benchmarks.harness.results import Entry
from benchmarks.harness.workloads import PromptSource, Shape, gaps, poisson, seconds
from tokenloom.cli.bench import percentile

SHAPE = Shape(40, 32, 200, 100, varied=True)
GOOD_RATE = "requests/s"
_FIRST_TOKEN, _INTER_TOKEN = 10, 5  # the limits, in times of the fastest idle engine
_GOOD_SHARE = 0.9
_LOADS = [2 ** (half / 2) for half in range(-10, 6)]  # arrivals in the time of one request on that engine


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    first_token: float
    inter_token: float  # for the 99th percentile of a request's own

    def share_met(self, answers: Sequence[Answer]) -> float:
        return statistics.mean(
            answer.tokens[0] - answer.sent <= self.first_token
            and percentile(gaps([answer]) or [0], 0.99) <= self.inter_token
            for answer in answers
        )


def sweep(shape: Shape, setups: Sequence[Setup], engines: EnginePool, source: PromptSource) -> dict[str, Entry]:
    """An engine may have several setups, and its best counts. One that fails at the lowest rate gets 0."""
    alone = Shape(1, 1, shape.prompt, shape.answer)
    idle = [engines.run(setup, alone.traffic(source))[0] for setup in setups for _ in range(2)]
    limits = Limits(
        _FIRST_TOKEN * min(answer.tokens[0] - answer.sent for answer in idle),
        _INTER_TOKEN * min(statistics.median(gaps([answer])) for answer in idle),
    )
    rates = [0, *(load / min(seconds([answer]) for answer in idle) for load in _LOADS)]

    def highest(setup: Setup, known: int) -> int:
        """The index of its highest good rate, if that is above the known one."""

        def fails(rate: float) -> bool:
            share = limits.share_met(engines.run(setup, poisson(shape.traffic(source), rate)))
            print(f"  {setup.engine} ({setup.settings}): {share:.0%} at {rate:.3g} a second", file=sys.stderr)
            return share < _GOOD_SHARE

        if known and (known + 1 == len(rates) or fails(rates[known + 1])):
            return known
        return bisect.bisect_left(rates, True, known + 1 + bool(known), key=fails) - 1

    best: dict[str, int] = {}
    entries = {}
    for setup in setups:
        index = highest(setup, best.get(setup.engine, 0))
        if index > best.get(setup.engine, -1):
            best[setup.engine] = index
            entries[setup.engine] = entry = Entry(setup.version, setup.settings)
            entry.add({GOOD_RATE: rates[index], "first token limit": limits.first_token})
            entry.add({"inter-token limit": limits.inter_token})
    return entries
