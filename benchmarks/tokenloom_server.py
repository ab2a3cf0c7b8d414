"""tokenloom on its default flags, timed from a client through router and worker."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from benchmarks.workloads import Contender, Workload
from tokenloom.cli.serve import free_ports
from tokenloom.client import Client
from tokenloom.errors import UnavailableError
from tokenloom.load import drive, random_prompts
from tokenloom.v1.inference_pb2 import Model


@dataclass(frozen=True)
class Server:
    address: str
    model: Model
    process: psutil.Process

    @property
    def contender(self) -> Contender:
        return Contender("tokenloom", f"{self.model.dtype}, {self.model.workers[0].kernels}", self._seconds)

    def peak_memory(self) -> dict[str, int]:
        """The most bytes that were ever resident, by role. Linux only."""
        peaks = {}
        for child in self.process.children():
            status = dict(line.split(":", 1) for line in Path(f"/proc/{child.pid}/status").read_text().splitlines())
            peaks["router" if "router" in child.cmdline() else "worker"] = int(status["VmHWM"].split()[0]) * 1024
        return peaks

    def _seconds(self, workload: Workload) -> float:
        prompts = random_prompts(workload.requests, workload.input_tokens, self.model.vocab_size)
        return uvloop.run(drive(self.address, prompts, workload.output_tokens, workload.requests)).seconds


@contextlib.contextmanager
def serve(model: str) -> Iterator[Server]:
    [port] = free_ports(1)
    address = f"127.0.0.1:{port}"
    with subprocess.Popen(
        [sys.executable, "-m", "tokenloom", "serve", model, f"--port={port}", "--http-port=0"]
    ) as process:
        try:
            models: list[Model] = []
            while not models:
                if process.poll() is not None:
                    raise SystemExit("tokenloom did not start")
                time.sleep(0.5)
                with contextlib.suppress(UnavailableError), Client(address) as client:
                    models = client.list_models()
            yield Server(address, models[0], psutil.Process(process.pid))
        finally:
            process.send_signal(signal.SIGINT)
