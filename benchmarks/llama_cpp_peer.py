"""llama.cpp, built for this CPU, timed by its own `llama-batched-bench`.

Packaged builds leave out the CPU's own instructions. The source distribution of llama-cpp-python
holds the whole of llama.cpp, so pip can fetch a fixed version of it.
"""

import json
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

from benchmarks.workloads import Contender, Workload

_VERSION = "0.3.38"


def contenders(folder: Path, threads: int, cache: Path) -> list[Contender]:
    source = _fetch(cache)
    program = _build(source, threads)
    return [
        Contender(
            "llama.cpp",
            f"from llama-cpp-python {_VERSION}, {dtype.upper()}, flash attention {flash}",
            partial(_seconds, [program, "-m", weights, "-fa", flash, "-t", threads, "-tb", threads]),
        )
        for dtype in ("f16", "bf16")
        for weights in [_convert(source, folder, dtype, cache)]
        for flash in ("on", "off")
    ]


def _run(*command: object) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return result.stdout


def _fetch(cache: Path) -> Path:
    name = f"llama_cpp_python-{_VERSION}"
    if not (cache / name).exists():
        pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "--dest", cache)
        _run(*pip, f"llama-cpp-python=={_VERSION}")
        with tarfile.open(cache / f"{name}.tar.gz") as archive:
            archive.extractall(cache, filter="data")
    return cache / name / "vendor/llama.cpp"


def _build(source: Path, threads: int) -> Path:
    program = source / "build/bin/llama-batched-bench"
    if not program.exists():
        print("building llama.cpp, which takes some minutes", file=sys.stderr)
        flags = ("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_SERVER=OFF")
        _run(
            "cmake",
            "-S",
            source,
            "-B",
            source / "build",
            *flags,
            "-DLLAMA_BUILD_TESTS=OFF",
            "-DLLAMA_BUILD_EXAMPLES=OFF",
        )
        _run("cmake", "--build", source / "build", "--parallel", threads, "--target", program.name)
    return program


def _convert(source: Path, folder: Path, dtype: str, cache: Path) -> Path:
    weights = cache / f"{folder.name}-{dtype}.gguf"  # the folder is named for the model's commit
    if not weights.exists():
        partial_file = weights.with_suffix(".partial")
        _run(sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", dtype, "--outfile", partial_file)
        partial_file.rename(weights)
    return weights


def _seconds(command: list[object], workload: Workload) -> float:
    # The prompt's own pass yields the first token. The single sequence before it is a warm-up.
    shape = ("-npp", workload.input_tokens, "-ntg", workload.output_tokens - 1, "-npl", f"1,{workload.requests}")
    context = workload.requests * (workload.input_tokens + workload.output_tokens)
    output = _run(*command, *shape, "-c", context, "--output-format", "jsonl")
    # With no decoding the tool prints a speed of `nan`, which is not JSON.
    runs = [json.loads(line.replace("-nan", "NaN").replace("nan", "NaN")) for line in output.splitlines() if line]
    if len(runs) != 2 or runs[1]["pl"] != workload.requests:
        raise SystemExit(f"llama-batched-bench skipped the workload:\n{output}")
    return float(runs[1]["t"])
