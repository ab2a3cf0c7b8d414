"""The figures that are read from a row: its ratio to the fastest peer, and those that need no peer."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.engines.ours import SPECULATING
from benchmarks.harness.interface import OURS
from benchmarks.harness.results import Row
from benchmarks.harness.workloads import RATE, WORKLOADS
from benchmarks.suites.peers.rows import SHORT_CONTEXT
from benchmarks.suites.peers.sweep import GOOD_RATE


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


def ratios(row: Row) -> list[Ratio]:
    engine = SPECULATING if SPECULATING in row.entries else OURS
    return (
        [Ratio(row, figure, engine) for figure in WORKLOADS[row.workload].judged] if row.workload in WORKLOADS else []
    )


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def findings(row: Row) -> Iterator[tuple[str, str]]:
    """What was measured and its result, for the figures that are not a ratio to a peer."""
    of = row.entries[OURS].median
    if row.workload == "long":
        context = WORKLOADS["long"].full.scaled(row.scale).prompt
        measured = f"{of('time growth'):.2f}x the time, for {of('bytes growth'):.2f}x the bytes"
        yield f"a token at a context of {context:,}, against {min(context, SHORT_CONTEXT)}", measured
    elif row.workload == "prefix":
        cold, warm = of("cold first token"), of("warm first token")
        measured = f"{cold / warm:.1f}x: {duration(warm)} against {duration(cold)}"
        yield "first token with a cached prefix, against cold", measured
    elif row.workload == "sweep":
        first, later = duration(of("first token limit")), duration(of("inter-token limit"))
        rates = (f"{engine} {entry.median(GOOD_RATE):.2f}" for engine, entry in row.entries.items())
        yield f"requests a second, with 90% under {first} to the first token and {later} between", ", ".join(rates)
    elif row.workload == "stalls":
        measured = (
            f"{of('p99') / of('p50'):.1f}x: {duration(of('p99'))} against {duration(of('p50'))} "
            f"({duration(of('undisturbed p50'))} undisturbed); a long prompt takes {duration(of('long first token'))}"
        )
        yield "inter-token p99 against p50, as long prompts arrive", measured
    elif row.workload == "start":
        script = row.entries["transformers"].median("seconds") if "transformers" in row.entries else None
        measured = duration(of("seconds")) + (f"; a transformers script takes {duration(script)}" if script else "")
        yield "command to first token", measured
    elif row.workload == "overhead":
        for name in ("solo", "batch"):
            outside = of(f"{name} outside")
            measured = f"{outside:.1%} of {duration(of(f'{name} step'))}; {of(f'{name} engine'):.1%} is in the engine"
            yield f"time outside the kernels, {name} step", measured
    elif SPECULATING in row.entries:
        on = row.entries[SPECULATING].median(RATE)
        measured = f"{on / of(RATE):.2f}x: {on:,.1f} against {of(RATE):,.1f} tokens/s"
        yield f"`--speculate ngram` against `off`, {row.workload.removeprefix('ngram-')}", measured
