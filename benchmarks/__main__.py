"""Runs the workloads with the engines taking turns, and prints a Markdown table."""

import argparse
import os
import platform
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import llama_cpp_peer, tokenloom_server, transformers_peer
from benchmarks.workloads import WORKLOADS, Contender, Workload
from tokenloom.options import DEFAULT_MODEL
from tokenloom_worker.ops.cpu.limits import usable_threads
from tokenloom_worker.weights.source import open_source

_PEERS = ("llama.cpp", "transformers")
_HOPELESS = 2.0  # settings that warm up this many times slower than their engine's best are not repeated


def measure(contenders: Sequence[Contender], workload: Workload, repeats: int) -> dict[Contender, list[float]]:
    """Tokens per second in each repeat, for the best settings of each engine."""

    def rate(contender: Contender) -> float:
        value = workload.counted_tokens / contender.seconds(workload)
        print(f"  {contender.engine} ({contender.settings}): {value:.1f} tokens/s", file=sys.stderr)
        return value

    def rivals(contender: Contender, among: Sequence[Contender]) -> list[Contender]:
        return [other for other in among if other.engine == contender.engine]

    warm = {contender: rate(contender) for contender in contenders}
    kept = [
        each for each in contenders if all(warm[each] * _HOPELESS > warm[other] for other in rivals(each, contenders))
    ]
    rates: dict[Contender, list[float]] = {contender: [] for contender in kept}
    for _ in range(repeats):
        for contender in kept:
            rates[contender].append(rate(contender))
    best = (max(rivals(contender, kept), key=lambda each: statistics.median(rates[each])) for contender in kept)
    return {contender: rates[contender] for contender in best}


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", info.read_text())) if info.exists() else {}
    return (
        "{model name} (family {cpu family}, model {model})".format_map(found) if len(found) == 3 else platform.machine()
    )


def _model_folder(model: str) -> Path:
    """tokenloom has started, so every file is there."""
    config = open_source(model).find("config.json")
    if config is None:
        raise SystemExit(f"{model} has no config.json")
    return config.parent


def main() -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tokenloom/peers"
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=cache, help="where llama.cpp and its weights are built")
    given = parser.parse_args()

    threads = usable_threads()
    rows = ["| workload | engine | tokens/s | range | tokenloom is | best settings |", "|---|---|--:|--:|--:|---|"]
    with tokenloom_server.serve(given.model) as server:
        ours, folder = server.contender, _model_folder(given.model)
        contenders = [ours]
        if "llama.cpp" in given.peers:
            contenders += llama_cpp_peer.contenders(folder, threads, given.cache)
        if "transformers" in given.peers:
            contenders += transformers_peer.contenders(folder, threads)
        for name in given.workloads:
            print(name, file=sys.stderr)
            results = measure(contenders, WORKLOADS[name], given.repeats)
            for contender, rates in results.items():
                median = statistics.median(rates)
                lead = "" if contender is ours else f"{statistics.median(results[ours]) / median:.2f}x"
                cells = (name, contender.engine, f"{median:.1f}", f"{min(rates):.1f} to {max(rates):.1f}", lead)
                rows.append(f"| {' | '.join(cells)} | {contender.settings} |")
        memory = server.peak_memory() if sys.platform == "linux" else {}
    print(f"{given.model} on {threads} cores of {_cpu_name()}\n", *rows, "", sep="\n")
    for role, peak in memory.items():
        print(f"Peak resident memory of the {role}: {peak / 1e6:.0f} MB")


main()
