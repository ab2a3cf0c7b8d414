"""Holds each measured figure to its target."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.engines.ours import SPECULATING
from benchmarks.harness.interface import OURS
from benchmarks.harness.results import Row
from benchmarks.harness.workloads import RATE, WORKLOADS

_LEADS = {"solo": 1.2, "batch": 1.5, "prefill": 1.5, "mixed": 1.5, "long": 1.5}
_ENOUGH_OF_CEILING = 0.85


@dataclass(frozen=True)
class Ratio:
    """One figure of a row, against the peer that is best at it."""

    row: Row
    figure: str
    engine: str = OURS

    @property
    def peer(self) -> str | None:
        peers = [engine for engine in self.row.entries if engine not in (OURS, SPECULATING)]
        return max(peers, key=lambda engine: self.row.entries[engine].median(self.figure), default=None)

    @property
    def lead(self) -> float | None:
        entries = self.row.entries
        return entries[self.engine].median(self.figure) / entries[self.peer].median(self.figure) if self.peer else None

    @property
    def of_ceiling(self) -> float | None:
        ceiling = self.row.ceilings.get(self.figure)
        return self.row.entries[self.engine].median(self.figure) / ceiling if ceiling else None

    @property
    def target(self) -> float | None:
        return _LEADS.get(self.row.workload)

    @property
    def met(self) -> bool | None:
        """None if there is no target, or nothing to judge by."""
        if self.target and self.row.workload != "long" and (self.of_ceiling or 0) >= _ENOUGH_OF_CEILING:
            return True
        return self.lead >= self.target if self.lead and self.target else None


def ratios(row: Row) -> list[Ratio]:
    engine = SPECULATING if SPECULATING in row.entries else OURS
    return (
        [Ratio(row, figure, engine) for figure in WORKLOADS[row.workload].judged] if row.workload in WORKLOADS else []
    )


@dataclass(frozen=True)
class Finding:
    subject: str
    measured: str
    target: str
    met: bool


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def findings(row: Row) -> Iterator[Finding]:
    """The targets that are not a lead over a peer."""
    of = row.entries[OURS].median
    if row.workload == "long":
        time, nbytes = of("time growth"), of("bytes growth")
        measured = f"{time:.2f}x the time, for {nbytes:.2f}x the bytes"
        yield Finding("a token at a context of 6,000, against 128", measured, "no more than the bytes", time <= nbytes)
    elif row.workload == "prefix":
        cold, warm = of("cold first token"), of("warm first token")
        measured = f"{cold / warm:.1f}x: {duration(warm)} against {duration(cold)}"
        yield Finding("first token with a cached prefix, against cold", measured, "10x", cold >= 10 * warm)
    elif row.workload == "stalls":
        ratio = of("p99") / of("p50")
        measured = (
            f"{ratio:.1f}x: {duration(of('p99'))} against {duration(of('p50'))} ({duration(of('undisturbed p50'))} "
            f"undisturbed); a long prompt takes {duration(of('long first token'))}"
        )
        yield Finding("inter-token p99 against p50, as long prompts arrive", measured, "under 3x", ratio < 3)
    elif row.workload == "start":
        script = row.entries["transformers"].median("seconds") if "transformers" in row.entries else None
        measured = duration(of("seconds")) + (f"; a transformers script takes {duration(script)}" if script else "")
        met = of("seconds") < min(4, script or 4)
        yield Finding("command to first token", measured, "under 4 s" + ", and the script" * bool(script), met)
    elif row.workload == "overhead":
        for name in ("solo", "batch"):
            outside = of(f"{name} outside")
            measured = f"{outside:.1%} of {duration(of(f'{name} step'))}; {of(f'{name} engine'):.1%} is in the engine"
            yield Finding(f"time outside the kernels, {name} step", measured, "under 8%", outside < 0.08)
    elif SPECULATING in row.entries:
        on, target = row.entries[SPECULATING].median(RATE), 1.8 if row.workload == "copy" else 0.97
        measured = f"{on / of(RATE):.2f}x: {on:,.1f} against {of(RATE):,.1f} tokens/s"
        subject = f"`--speculate ngram` against `off`, {row.workload.removeprefix('ngram-')}"
        yield Finding(subject, measured, f"{target}x", on >= target * of(RATE))
