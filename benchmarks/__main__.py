"""Times tokenloom through its router beside its peers, on this CPU, and prints a Markdown table for each format."""

import argparse
import contextlib
import sys
from pathlib import Path

from benchmarks import tokenloom_server, transformers_peer
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.peer_files import CACHE, model_folder
from benchmarks.turns import HEADER, measure, table_rows
from benchmarks.workloads import WORKLOADS
from tokenloom.options import DEFAULT_MODEL
from tokenloom_worker.ops.cpu.limits import cpu_name, usable_threads

_PEERS = ("llama.cpp", "transformers")
_PLAIN = "16-bit"
_FORMATS = {_PLAIN: ("F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0",), "nf4": ()}  # with llama.cpp's of that width


def _compare(format: str, given: argparse.Namespace, folder: Path, threads: int) -> None:
    workloads = [name for name in given.workloads if format != "nf4" or name == "solo"]
    if not workloads:
        return
    rows = list(HEADER)
    with contextlib.ExitStack() as servers:
        flags = [] if format == _PLAIN else [f"--quantize={format}"]
        server = servers.enter_context(tokenloom_server.serve(given.model, *flags))
        contenders = [ours := server.contender(folder)]
        if format == "nf4":
            plain = servers.enter_context(tokenloom_server.serve(given.model))
            contenders.append(plain.contender(folder, f"tokenloom, {_PLAIN}"))
        if "llama.cpp" in given.peers and _FORMATS[format]:
            contenders += LlamaCpp(folder, threads, given.cache).contenders(_FORMATS[format])
        if "transformers" in given.peers and format in (_PLAIN, "nf4"):
            contenders += transformers_peer.contenders(folder, threads, nf4=format == "nf4")
        for name in workloads:
            print(format, name, file=sys.stderr)
            workload = WORKLOADS[name]
            rows += table_rows(name, measure(contenders, workload, given.repeats, workload.quarter), ours)
        memory = server.peak_memory() if sys.platform == "linux" else {}
    peaks = (f"Peak resident memory of the {role}: {peak / 1e6:.0f} MB" for role, peak in memory.items())
    print(f"{given.model}, {format}, on {threads} cores of {cpu_name()}\n", *rows, "", *peaks, "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=list(_FORMATS), help="nf4 runs solo alone")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=CACHE, help="where llama.cpp and its weights are built")
    given = parser.parse_args()
    folder = model_folder(given.model)
    for format in given.formats:
        _compare(format, given, folder, usable_threads())


main()
