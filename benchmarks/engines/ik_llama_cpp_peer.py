"""ik_llama.cpp, a fork of llama.cpp with CPU kernels of its own, which reads llama.cpp's files.

It is in no package index, so it runs only where `IK_LLAMA_BENCH` names a `llama-batched-bench` of the user's own.
"""

import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial

from benchmarks.engines.batched_bench import BatchedBench
from benchmarks.engines.llama_cpp_build import build_for
from benchmarks.harness.interface import Demands, Setup, Subject

_RESULT = re.compile(r"^\| *\d.*", re.MULTILINE)
_PROMPT_SECONDS, _ALL_SECONDS = 5, 9  # columns of a result


def setups(subject: Subject, demands: Demands) -> list[Setup]:
    if not demands.rectangular:
        return []
    if not (program := os.environ.get("IK_LLAMA_BENCH")):
        raise RuntimeError("IK_LLAMA_BENCH does not name its llama-batched-bench")
    files, version, found = build_for(subject), os.environ.get("IK_LLAMA_VERSION", "of an unknown version"), []
    for kind, repacks, flash in itertools.product(files.kinds(subject.format), (True, False), ("on", "off")):
        model = ("-m", files.weights(kind), "-t", subject.threads, "-tb", subject.threads)
        command = (os.path.abspath(program), *model, "-fa", flash, *["-rtr"] * repacks)
        name = f"{kind}{', repacked' * repacks}, flash attention {flash}"
        bench = partial(BatchedBench, partial(_measure, command), files.nbytes(kind))
        found.append(Setup("ik_llama.cpp", version, name, bench, warms_itself=True))
    return found


def _measure(command: Sequence[object], requests: int, prompt: int, length: int) -> tuple[float, float]:
    """Prompts alone go one at a time, which is faster, since its sequences share one cache."""
    turns, together = (requests, 1) if length == 1 else (1, requests)
    shape = ("-npp", ",".join([str(prompt)] * turns), "-ntg", length - 1, "-npl", together)
    command = (*command, *shape, "-c", together * (prompt + length + 16))
    with tempfile.TemporaryDirectory() as folder:  # for its log file
        log = subprocess.run([*map(str, command)], cwd=folder, capture_output=True).stderr.decode(errors="replace")
    if len(results := [line.split("|") for line in _RESULT.findall(log)]) != turns:
        raise RuntimeError(f"its llama-batched-bench gave no result: {log[-1000:]}")
    first, last = (sum(float(each[column]) for each in results) for column in (_PROMPT_SECONDS, _ALL_SECONDS))
    return first, last
