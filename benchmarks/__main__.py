"""Times tokenloom through its router beside its peers, on this CPU, and prints a Markdown table."""

import argparse
import os
import sys
from pathlib import Path

from benchmarks import llama_cpp_peer, tokenloom_server, transformers_peer
from benchmarks.turns import HEADER, measure, table_rows
from benchmarks.workloads import WORKLOADS
from tokenloom.options import DEFAULT_MODEL
from tokenloom_worker.ops.cpu.limits import cpu_name, usable_threads
from tokenloom_worker.weights.source import open_source

_PEERS = ("llama.cpp", "transformers")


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
    rows = list(HEADER)
    with tokenloom_server.serve(given.model) as server:
        ours, folder = server.contender, _model_folder(given.model)
        contenders = [ours]
        if "llama.cpp" in given.peers:
            contenders += llama_cpp_peer.contenders(folder, threads, given.cache)
        if "transformers" in given.peers:
            contenders += transformers_peer.contenders(folder, threads)
        for name in given.workloads:
            print(name, file=sys.stderr)
            rows += table_rows(name, measure(contenders, WORKLOADS[name], given.repeats), ours)
        memory = server.peak_memory() if sys.platform == "linux" else {}
    print(f"{given.model} on {threads} cores of {cpu_name()}\n", *rows, "", sep="\n")
    for role, peak in memory.items():
        print(f"Peak resident memory of the {role}: {peak / 1e6:.0f} MB")


main()
