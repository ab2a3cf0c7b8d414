"""Measures one row: tokenloom and llama.cpp take turns at a workload."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.harness import workloads
from benchmarks.harness.comparison import EnginePool
from benchmarks.harness.interface import OURS, Setup
from benchmarks.harness.results import Entry
from benchmarks.harness.workloads import PromptSource, Shape, Workload

PEER = "llama.cpp"
PEER_KINDS = {"16-bit": "F16", "int4": "Q4_0"}  # BF16 has lost to F16 in every kept row of `peers`
_SHAPES = {"solo": Shape(1, 1, 8, 32), "batch": Shape(16, 16, 8, 12), "prefill": Shape(1, 1, 512, 1)}
WORKLOADS = {name: replace(workloads.WORKLOADS[name], full=shape) for name, shape in _SHAPES.items()}


def measure(
    workload: Workload, source: PromptSource, engines: EnginePool, own: Setup, peers: Sequence[Setup], repeats: int
) -> dict[str, Entry]:
    """The workloads are as short as trials would be, so each of the peer's settings runs one, and its best counts."""
    entries: dict[Setup, Entry] = {}
    [judged] = workload.judged

    def take_turn(peer: Setup) -> None:
        traffic = workload.full.traffic(source)
        with peer.start() as runner:  # each run is a process that warms itself up
            turns = ((own, engines.get(own), engines.run(own, traffic)), (peer, runner, runner.run(traffic)))
        for setup, engine, answers in turns:
            entry = entries.setdefault(setup, Entry(setup.version, setup.settings, engine.weight_bytes))
            entry.add(workload.read(workload.full, traffic, answers))

    for peer in peers:
        take_turn(peer)
    best = max(peers, key=lambda peer: entries[peer].median(judged))
    for _ in range(repeats - 1):
        take_turn(best)
    return {OURS: entries[own], PEER: entries[best]}
