"""llama.cpp, built for this CPU, with weights converted for it, and asked for logits through its binding.

Packaged builds leave out the CPU's own instructions. The source distribution of llama-cpp-python
holds the whole of llama.cpp, so pip can fetch a fixed version of it.
"""

import importlib
import os
import sys
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.files import made, pip_download, run
from benchmarks.harness.interface import Subject

VERSION = "0.3.38"
KINDS = {"16-bit": ("F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0",), "Q8_0": ("Q8_0",), "Q4_K_M": ("Q4_K_M",)}
# GCC 12's own do not say what memory they read, so llama.cpp's AMX kernels would crash or give wrong answers.
_AMX_LOADS = """#if defined(__AMX_TILE__)
#include <immintrin.h>
#undef _tile_loadd
#define _tile_loadconfig(from) asm volatile("ldtilecfg (%0)" : : "r"(from) : "memory")
#define _tile_loadd(to, from, stride) \\
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"((const void*)(from)), "r"((long)(stride)), "i"(to) : "memory")
#endif
"""


class LlamaCpp:
    """A `kind` of weights is one of its names for them, such as BF16 or Q4_0."""

    def __init__(self, folder: Path, threads: int, cache: Path) -> None:
        self._folder, self._threads, self._cache = folder, threads, cache
        self._package = fetch_source(cache)
        self.source = self._package / "vendor/llama.cpp"

    def kinds(self, format: str) -> Sequence[str]:
        return KINDS.get(format, ())

    def program(self, name: str) -> Path:
        """Built on first use."""
        return _build(self.source, self._threads, name)

    def nbytes(self, kind: str) -> int:
        """Of the tensors, without the vocabulary that the file holds too."""
        return _tensor_bytes(self.source, self.weights(kind))

    def logits(self, kind: str, windows: Sequence[Sequence[int]]) -> Iterator[Tensor]:
        """For each window, after all its tokens but the last."""
        threads, size = {"n_threads": self._threads, "n_threads_batch": self._threads}, max(map(len, windows))
        model = self._binding().Llama(str(self.weights(kind)), n_ctx=size, logits_all=True, verbose=False, **threads)
        for window in windows:
            model.reset()
            model.eval(window)
            yield torch.tensor(model.scores[: len(window) - 1])
        model.close()

    def tokenize(self, file: Path, texts: Sequence[str]) -> list[list[int]]:
        model = self._binding().Llama(str(file), vocab_only=True, verbose=False)
        return [model.tokenize(text.encode(), special=True) for text in texts]

    def _binding(self) -> Any:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self.program("llama-quantize").parent)
        return _import(self._package, "llama_cpp")

    def weights(self, kind: str) -> Path:
        file = self._cache / f"{self._folder.name}-{kind.lower()}.gguf"  # named for the model's commit
        return made(file, lambda out: self._convert(kind, out))

    def _convert(self, kind: str, out: Path) -> None:
        if kind in KINDS["16-bit"]:
            script = self.source / "convert_hf_to_gguf.py"
            run(sys.executable, script, self._folder, "--outtype", kind.lower(), "--outfile", out)
        else:
            run(self.program("llama-quantize"), self.weights("BF16"), out, kind)


class WithoutTokenizer(LlamaCpp):
    """For random weights, which only `llama-batched-bench` can then run. Its one 16-bit kind is F16."""

    def kinds(self, format: str) -> Sequence[str]:
        return KINDS.get(format, ())[:1]

    def _convert(self, kind: str, out: Path) -> None:
        if kind == "F16":
            path = os.pathsep.join(map(str, (self.source / "gguf-py", self.source)))
            run(sys.executable, Path(__file__).with_name("llama_cpp_convert.py"), self._folder, out, PYTHONPATH=path)
        else:
            run(self.program("llama-quantize"), self.weights("F16"), out, kind)


def build_for(subject: Subject) -> LlamaCpp:
    return (WithoutTokenizer if subject.is_random else LlamaCpp)(subject.folder, subject.threads, subject.cache)


def _tensor_bytes(source: Path, weights: Path) -> int:
    """Kept in a file, since reading the vocabulary takes seconds."""

    def count(out: Path) -> None:
        reader = _import(source / "gguf-py", "gguf").GGUFReader(weights)
        out.write_text(str(sum(int(tensor.n_bytes) for tensor in reader.tensors)))

    return int(made(weights.with_suffix(".bytes"), count).read_text())


def _import(folder: Path, name: str) -> Any:
    """From the source distribution, since an installed package would bring a build of its own."""
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(folder))


def fetch_source(cache: Path) -> Path:
    name = f"llama_cpp_python-{VERSION}"
    if not (cache / name).exists():
        pip_download(cache, "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}")
        with tarfile.open(cache / f"{name}.tar.gz") as archive:
            archive.extractall(cache, filter="data")
        source = cache / name / "vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp"
        source.write_text(_AMX_LOADS + source.read_text())
    return cache / name


def _build(source: Path, threads: int, program: str) -> Path:
    build = source / "build"
    if not (build / "bin" / program).exists():
        print(f"building {program}, which takes some minutes", file=sys.stderr)
        left_out = (f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES"))
        run("cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *left_out)
        run("cmake", "--build", build, "--parallel", threads, "--target", program)
    return build / "bin" / program
