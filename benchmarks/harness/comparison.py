"""Finds each peer's best settings in short trials, then runs a workload with the engines taking turns."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.harness.interface import Answer, Runner, Setup, Traffic
from benchmarks.harness.results import Entry
from benchmarks.harness.workloads import PromptSource, Shape, Workload, seconds

_HOPELESS = 2.0  # settings that warm up this many times slower than their engine's best get no trial
_NOISE = 1.0  # seconds; a warm-up that loses less than this proves nothing
_SHORT = 1.2  # seconds; a shorter trial is noisy, so the better of two counts
_OUTCLASSED = 1.5  # a peer whose trial takes this many times the best peer's is not run at full size
_BEATEN = 1.2  # nor is one repeated whose best is this far behind another peer's worst
_SETTLE = 0.2  # seconds for the last engine's threads to stop spinning


def _short_request(length: int) -> Traffic:
    return Traffic([list(range(5, 5 + length))], [2], 1)


class EnginePool:
    """Keeps engines loaded from one run to the next, as far as memory allows."""

    def __init__(self, has_room: Callable[[], bool] = lambda: True) -> None:
        self._has_room = has_room
        self._open: dict[Setup, tuple[contextlib.ExitStack, Runner]] = {}  # the least recently used first
        self._broken: dict[Setup, Exception] = {}  # a start can take minutes to fail, so none is tried twice

    def get(self, setup: Setup) -> Runner:
        if setup in self._broken:
            raise self._broken[setup]
        if (entry := self._open.pop(setup, None)) is None:
            while self._open and not self._has_room():
                self.drop(next(iter(self._open)))
            with contextlib.ExitStack() as stack:
                try:
                    runner = stack.enter_context(setup.start())
                except (RuntimeError, OSError) as error:
                    self._broken[setup] = error
                    raise
                # Some engines build other kernels for longer prompts.
                for length in () if setup.warms_itself else (4, 40):
                    runner.run(_short_request(length))
                entry = stack.pop_all(), runner
        self._open[setup] = entry
        return entry[1]

    def run(self, setup: Setup, traffic: Traffic) -> list[Answer]:
        runner = self.get(setup)
        time.sleep(_SETTLE)
        try:
            answers = runner.run(traffic)
        except Exception:
            self.drop(setup)
            raise
        if (counts := [len(answer.tokens) for answer in answers]) != list(traffic.lengths):
            raise RuntimeError(f"{setup.engine} gave {sum(counts)} tokens, not {sum(traffic.lengths)}")
        return answers

    def drop(self, setup: Setup) -> None:
        if entry := self._open.pop(setup, None):
            entry[0].close()

    def close(self) -> None:
        for setup in list(self._open):
            self.drop(setup)


class Trials:
    """The seconds that earlier trials took on this machine. Without a file it forgets."""

    def __init__(self, file: Path | None = None, fresh: bool = False) -> None:
        self._file, self._fresh = file, fresh
        self._known: dict[str, float] = json.loads(file.read_text()) if file and file.exists() else {}

    def seconds(self, key: str, measure: Callable[[], float]) -> float:
        if self._fresh or key not in self._known:
            self._known[key] = measure()
            if self._file:
                self._file.write_text(json.dumps(self._known, indent=1))
        return self._known[key]


@dataclass
class Comparison:
    workload: Workload
    source: PromptSource
    engines: EnginePool
    trials: Trials = field(default_factory=Trials)
    label: str = ""  # of the machine, model and width, to tell their trials apart
    left_out: dict[str, str] = field(default_factory=dict)  # by engine, why

    def choose(self, setups: Sequence[Setup]) -> list[Setup]:
        """The best settings of each peer that could win."""
        best: dict[Setup, float] = {}
        for engine in dict.fromkeys(setup.engine for setup in setups):
            warm = self._try([each for each in setups if each.engine == engine], self.workload.trial.scaled(1 / 4))
            least = min(warm.values(), default=0)
            hopeful = [each for each in warm if warm[each] < max(least * _HOPELESS, least + _NOISE)]
            if times := self._try(hopeful, self.workload.trial):
                winner = min(times, key=times.__getitem__)
                best[winner] = times[winner]
                self.left_out.pop(engine, None)
        for setup, taken in best.items():
            if (behind := taken / min(best.values())) >= _OUTCLASSED:
                self.left_out[setup.engine] = f"{behind:.1f}x the best peer's time in the trial, with {setup.settings}"
        return [setup for setup in best if setup.engine not in self.left_out]

    def run(self, ours: Sequence[Setup], peers: Sequence[Setup], repeats: int) -> dict[str, Entry]:
        workload, entries, peers = self.workload, {}, list(peers)
        for setup in (*ours, *peers):
            if not setup.warms_itself:
                self.engines.run(setup, workload.trial.scaled(1 / 4).traffic(self.source))
            entries[setup] = Entry(setup.version, setup.settings, self.engines.get(setup).weight_bytes)

        def beaten(setup: Setup, name: str) -> bool:
            floor = max(min(entries[other].figures[name]) for other in peers)
            return max(entries[setup].figures[name]) * _BEATEN < floor

        for _ in range(repeats):
            traffic = workload.full.traffic(self.source)
            for setup in (*ours, *peers):
                try:
                    if not setup.warms_itself:  # the system may have dropped its weights during the others' turns
                        self.engines.run(setup, _short_request(4))
                    figures = workload.read(workload.full, traffic, self.engines.run(setup, traffic))
                except (RuntimeError, OSError) as error:
                    if setup in ours:
                        raise
                    self.fail(setup.engine, error)
                    peers.remove(setup)
                    del entries[setup]
                    continue
                entries[setup].add(figures)
                _say(setup, ", ".join(f"{value:.4g} {name}" for name, value in figures.items()))
            peers = [setup for setup in peers if not all(beaten(setup, name) for name in workload.judged)]
        return {setup.engine: entry for setup, entry in entries.items()}

    def fail(self, engine: str, error: Exception) -> None:
        self.left_out[engine] = f"failed: {' '.join(str(error).split())[-200:]}"
        print(f"  {engine} failed: {error}", file=sys.stderr)

    def _try(self, setups: Sequence[Setup], shape: Shape) -> dict[Setup, float]:
        """Settings that fail are passed over: not every CPU has every library."""

        def measure(setup: Setup) -> float:
            runs = (seconds(self.engines.run(setup, shape.traffic(self.source))) for _ in range(2))
            first = next(runs)
            return min(first, next(runs)) if first < _SHORT and shape == self.workload.trial else first

        times = {}
        for setup in setups:
            key = f"{self.label}; {shape}; {setup.engine} {setup.version}; {setup.settings}"
            try:
                times[setup] = self.trials.seconds(key, partial(measure, setup))
            except (RuntimeError, OSError) as error:
                self.fail(setup.engine, error)
            else:
                _say(setup, f"{times[setup]:.2f} s in a trial")
        return times


def _say(setup: Setup, text: str) -> None:
    print(f"  {setup.engine} ({setup.settings}): {text}", file=sys.stderr, flush=True)
