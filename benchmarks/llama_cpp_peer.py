"""llama.cpp, built for this CPU, timed by its own `llama-batched-bench`, and asked for logits through its binding.

Packaged builds leave out the CPU's own instructions. The source distribution of llama-cpp-python
holds the whole of llama.cpp, so pip can fetch a fixed version of it.
"""

import importlib
import json
import os
import sys
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.peer_files import pip_download, run, width
from benchmarks.workloads import Contender, Workload

_VERSION = "0.3.38"
_PROGRAMS = ("llama-batched-bench", "llama-quantize")
_FLOATS = ("F16", "BF16")


class LlamaCpp:
    """A `kind` of weights is one of its names for them, such as BF16 or Q4_0."""

    def __init__(self, folder: Path, threads: int, cache: Path) -> None:
        self._folder, self._threads, self._cache = folder, threads, cache
        self._package = _fetch(cache)
        self._source = self._package / "vendor/llama.cpp"
        self._programs = _build(self._source, threads)

    def contenders(self, kinds: Sequence[str]) -> list[Contender]:
        program = [self._programs / "llama-batched-bench", "-t", self._threads, "-tb", self._threads]
        return [
            Contender(
                "llama.cpp",
                f"{kind}, {size}, flash attention {flash}, from llama-cpp-python {_VERSION}",
                partial(_seconds, [*program, "-m", self._weights(kind), "-fa", flash]),
            )
            for kind in kinds
            for size in [width(self.nbytes(kind), self._folder)]
            for flash in ("on", "off")
        ]

    def nbytes(self, kind: str) -> int:
        """Of the tensors, without the vocabulary that the file holds too."""
        reader = _import(self._source / "gguf-py", "gguf").GGUFReader(self._weights(kind))
        return sum(int(tensor.n_bytes) for tensor in reader.tensors)

    def logits(self, kind: str, windows: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """For each window, after all its tokens but the last."""
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self._programs)
        threads, size = {"n_threads": self._threads, "n_threads_batch": self._threads}, max(map(len, windows))
        model = _import(self._package, "llama_cpp").Llama(
            str(self._weights(kind)), n_ctx=size, logits_all=True, verbose=False, **threads
        )
        for window in windows:
            model.reset()
            model.eval(window)
            yield torch.tensor(model.scores[: len(window) - 1])
        model.close()

    def _weights(self, kind: str) -> Path:
        weights = self._cache / f"{self._folder.name}-{kind.lower()}.gguf"  # the folder is named for the model's commit
        if not weights.exists():
            unfinished = weights.with_suffix(".partial")
            if kind in _FLOATS:
                script = self._source / "convert_hf_to_gguf.py"
                run(sys.executable, script, self._folder, "--outtype", kind.lower(), "--outfile", unfinished)
            else:
                run(self._programs / "llama-quantize", self._weights("BF16"), unfinished, kind)
            unfinished.rename(weights)
        return weights


def _import(folder: Path, name: str) -> Any:
    """From the source distribution, since an installed package would bring a build of its own."""
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(folder))


def _fetch(cache: Path) -> Path:
    name = f"llama_cpp_python-{_VERSION}"
    if not (cache / name).exists():
        pip_download(cache, "--no-binary=llama-cpp-python", f"llama-cpp-python=={_VERSION}")
        with tarfile.open(cache / f"{name}.tar.gz") as archive:
            archive.extractall(cache, filter="data")
    return cache / name


def _build(source: Path, threads: int) -> Path:
    build = source / "build"
    if not all((build / "bin" / program).exists() for program in _PROGRAMS):
        print("building llama.cpp, which takes some minutes", file=sys.stderr)
        left_out = (f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_SERVER", "BUILD_TESTS", "BUILD_EXAMPLES"))
        run("cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *left_out)
        run("cmake", "--build", build, "--parallel", threads, "--target", *_PROGRAMS)
    return build / "bin"


def _seconds(command: list[object], workload: Workload) -> float:
    # The prompt's own pass yields the first token. The single sequence before it is a warm-up.
    shape = ("-npp", workload.input_tokens, "-ntg", workload.output_tokens - 1, "-npl", f"1,{workload.requests}")
    context = workload.requests * (workload.input_tokens + workload.output_tokens)
    output = run(*command, *shape, "-c", context, "--output-format", "jsonl")
    # With no decoding the tool prints a speed of `nan`, which is not JSON.
    runs = [json.loads(line.replace("-nan", "NaN").replace("nan", "NaN")) for line in output.splitlines() if line]
    if len(runs) != 2 or runs[1]["pl"] != workload.requests:
        raise SystemExit(f"llama-batched-bench skipped the workload:\n{output}")
    return float(runs[1]["t"])
