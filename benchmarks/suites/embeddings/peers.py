"""Installs the peers, converts a model for them, and runs each in a process of its own."""

import json
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.harness.environments import borrowing_environment
from benchmarks.harness.files import CACHE, ROOT, made, run

ORACLE = "sentence-transformers"
_VERSIONS = {"onnxruntime": "1.32.0", "onnx": "1.24.0", "openvino": "2026.5.1", "nncf": "3.4.0"}
_VERSIONS["transformers"] = "4.46.3"  # ONNX Runtime does not fuse the attention that transformers 5 exports
_VARIABLES = {"CI": "true", "PYTHONPATH": str(ROOT)}  # the first turns OpenVINO's telemetry off
_SOURCES = {"onnx": "plain", "onnx-int8": "onnx", "openvino": "plain", "openvino-int8": "openvino"}


@dataclass(frozen=True)
class Peer:
    engine: str
    format: str
    export: str = ""

    @property
    def version(self) -> str:
        return _VERSIONS[self.engine.lower().replace(" ", "")] if self.export else version(self.engine)

    def prepare(self, folder: Path, calibration: list[str]) -> str:
        """The folder of its converted model, if it needs one."""
        return str(_exported(self.export, folder, calibration)) if self.export else ""

    def measure(self, **job: object) -> Any:
        with tempfile.TemporaryDirectory() as scratch:
            (given := Path(scratch, "job.json")).write_text(json.dumps({"engine": self.engine, **job}))
            _run(
                _python() if self.export else Path(sys.executable),
                "in_process",
                given,
                result := Path(scratch, "result.json"),
            )
            return json.loads(result.read_text())


# On a CPU, none of them multiplies in 16 bits unless it has instructions for bfloat16.
PEERS = (
    Peer(ORACLE, "16-bit"),
    Peer("ONNX Runtime", "16-bit", "onnx"),
    Peer("OpenVINO", "16-bit", "openvino"),
    Peer("ONNX Runtime", "int8", "onnx-int8"),
    Peer("OpenVINO", "int8", "openvino-int8"),
)


def _python() -> Path:
    return borrowing_environment(CACHE / "embedders", [f"{name}=={pin}" for name, pin in _VERSIONS.items()]) / "python"


def _run(python: Path, module: str, *arguments: object) -> str:
    return run(python, "-m", f"benchmarks.suites.embeddings.{module}", *arguments, **_VARIABLES)


def _exported(kind: str, folder: Path, calibration: list[str]) -> Path:
    def make(target: Path) -> None:
        source = _exported(_SOURCES[kind], folder, calibration) if kind in _SOURCES else folder
        with tempfile.NamedTemporaryFile("w") as texts:
            print(json.dumps(calibration), file=texts, flush=True)
            (target / "log.txt").write_text(_run(_python(), "exports", kind, folder, source, target, texts.name))

    return made(CACHE / f"{folder.name}-{kind}", make)
