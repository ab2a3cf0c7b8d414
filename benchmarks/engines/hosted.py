"""The peers that are Python libraries: their settings, their exports, and the process that each is timed in."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import numpy as np

from benchmarks.harness.environments import environment, our_torch
from benchmarks.harness.files import ROOT, made, run
from benchmarks.harness.interface import Answer, Demands, Setup, Subject, Traffic

_VERSIONS = {"openvino-genai": "2026.4.1.0", "ctranslate2": "4.9.4", "optimum-intel": "2.2.0", "nncf": "3.4.0"}
_NO_TELEMETRY = {"CI": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
_OPENVINO_FORMATS = {"16-bit": ["fp16"], "int8": ["int8"], "int4": ["int4", "--group-size=64", "--ratio=1.0"]}


class Hosted:
    def __init__(self, process: "subprocess.Popen[str]", log: IO[str]) -> None:
        self._process, self._log = process, log
        self.weight_bytes: float = self._reply()

    def run(self, traffic: Traffic) -> list[Answer]:
        return [Answer(**answer) for answer in self._ask(asdict(traffic))]

    def logits(self, windows: Sequence[Sequence[int]]) -> np.ndarray:
        """After all tokens of each window but its last."""
        with tempfile.TemporaryDirectory() as scratch:
            self._ask({"windows": windows, "file": f"{scratch}/logits.npy"})
            return np.asarray(np.load(f"{scratch}/logits.npy"))

    def _ask(self, order: object) -> Any:
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        raise RuntimeError(f"its process ended with status {self._process.wait()}: {self._log.read()[-1500:].strip()}")


@contextlib.contextmanager
def host(python: Path, module: str, variables: Mapping[str, str] = {}, **options: object) -> Iterator[Hosted]:
    command = [str(python), "-m", "benchmarks.engines.host", f"benchmarks.engines.{module}", json.dumps(options)]
    settings: dict[str, Any] = {"cwd": ROOT, "env": {**os.environ, **_NO_TELEMETRY, **variables}}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, **settings
        ) as p,
    ):
        try:
            yield Hosted(p, log)
        finally:
            p.kill()


def _programs(cache: Path) -> Path:
    """Of an environment of their own, since the exporters hold transformers back."""
    pins = [f"{name}=={version}" for name, version in _VERSIONS.items()]

    def install(programs: Path) -> None:
        run(programs / "pip", "install", our_torch(), *pins)
        # No language model needs it, and beside a CPU build of torch it may fail to import.
        run(programs / "pip", "uninstall", "--yes", "torchvision")

    return environment(cache / "env", pins, install)


def transformers_setups(subject: Subject, demands: Demands) -> list[Setup]:
    if subject.format not in ("16-bit", "nf4") or demands.arrives:
        return []
    nf4, setups = subject.format == "nf4", []
    for dtype in ("float32", "bfloat16"):
        for lookup in (0, 10) if demands.copies else (0,):
            options = {"folder": str(subject.folder), "threads": subject.threads, "dtype": dtype, "lookup": lookup}
            kind = f"NF4 by bitsandbytes {metadata.version('bitsandbytes')} in {dtype}" if nf4 else dtype
            start = partial(host, Path(sys.executable), "transformers_peer", {}, nf4=nf4, **options)
            version = f"{metadata.version('transformers')} on torch {metadata.version('torch')}"
            setups.append(Setup("transformers", version, kind + ", prompt lookup" * bool(lookup), start))
    return setups


def openvino_setups(subject: Subject, demands: Demands) -> list[Setup]:
    if subject.format not in _OPENVINO_FORMATS:
        return []
    programs, (kind, *flags) = _programs(subject.cache), _OPENVINO_FORMATS[subject.format]
    export = (programs / "optimum-cli", "export", "openvino", "--task=text-generation-with-past")
    folder = made(
        subject.cache / f"{subject.folder.name}-openvino-{kind}",
        lambda out: run(*export, "--model", subject.folder, "--weight-format", kind, *flags, out, **_NO_TELEMETRY),
    )
    steps = [demands.step_tokens or 256, *[2048] * (demands.in_flight > 1 and not demands.arrives)]
    choices: dict[str, dict[str, object]] = {
        f"paged {cache} cache, {step} tokens a step": {"cache": cache, "step_tokens": step}
        for step in steps
        for cache in ("u8", "f16")
    }
    if demands.shares_prefixes:
        choices = {f"{name}, prefix caching": {**each, "prefixes": True} for name, each in choices.items()}
    if demands.copies:
        choices |= {f"{name}, prompt lookup": {**each, "lookup": 5} for name, each in choices.items()}
    if demands.in_flight == 1:
        choices |= {f"stateful {cache} cache": {"cache": cache, "step_tokens": 0} for cache in ("u8", "f16")}
    start = partial(host, programs / "python", "openvino_peer", {}, folder=str(folder), threads=subject.threads)
    version = _VERSIONS["openvino-genai"]
    return [Setup("OpenVINO", version, f"{kind}, {name}", partial(start, **each)) for name, each in choices.items()]


def ctranslate2_setups(subject: Subject, demands: Demands) -> list[Setup]:
    """On a CPU it widens 16-bit floats to 32 bits, and has no 4-bit type."""
    if (kind := {"16-bit": "float32", "int8": "int8"}.get(subject.format)) is None or demands.arrives:
        return []
    programs = _programs(subject.cache)
    convert = (programs / "ct2-transformers-converter", "--quantization=float16", "--force", "--model", subject.folder)
    folder = made(subject.cache / f"{subject.folder.name}-ctranslate2", lambda out: run(*convert, "--output_dir", out))
    libraries = {
        "oneDNN": {"CT2_USE_MKL": "0"},
        "packed MKL": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"},
    }
    options = {"folder": str(folder), "threads": subject.threads, "kind": kind}
    return [
        Setup(
            "CTranslate2",
            _VERSIONS["ctranslate2"],
            f"{kind}, {library}" + f", {replicas} replicas" * (replicas > 1),
            partial(host, programs / "python", "ctranslate2_peer", variables, replicas=replicas, **options),
        )
        for library, variables in libraries.items()
        for replicas in sorted({1, min(subject.threads, demands.in_flight)})
    ]


PEERS = {"OpenVINO": openvino_setups, "CTranslate2": ctranslate2_setups, "transformers": transformers_setups}
