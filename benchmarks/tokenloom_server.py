"""Runs `tokenloom serve` on its default flags but those given."""

import contextlib
import http.client
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tokenloom.cli.serve import free_ports
from tokenloom.client import Client
from tokenloom.errors import UnavailableError
from tokenloom.v1.inference_pb2 import Model


@dataclass(frozen=True)
class Server:
    address: str
    model: Model
    process: psutil.Process
    weight_bytes: float
    http_port: int

    def peak_memory(self) -> dict[str, int]:
        """The most bytes that were ever resident, by role. Linux only."""
        peaks = {}
        for child in self.process.children():
            status = dict(line.split(":", 1) for line in Path(f"/proc/{child.pid}/status").read_text().splitlines())
            peaks["router" if "router" in child.cmdline() else "worker"] = int(status["VmHWM"].split()[0]) * 1024
        return peaks


@contextlib.contextmanager
def serve(model: str, *flags: str) -> Iterator[Server]:
    port, http_port = free_ports(2)
    address = f"127.0.0.1:{port}"
    flags += (f"--port={port}", f"--http-port={http_port}")
    with subprocess.Popen([sys.executable, "-m", "tokenloom", "serve", model, *flags]) as process:
        try:
            models: list[Model] = []
            while not models:
                if process.poll() is not None:
                    raise SystemExit("tokenloom did not start")
                time.sleep(0.1)
                with contextlib.suppress(UnavailableError), Client(address) as client:
                    models = client.list_models()
            yield Server(address, models[0], psutil.Process(process.pid), _weight_bytes(http_port), http_port)
        finally:
            process.send_signal(signal.SIGINT)


def _weight_bytes(port: int) -> float:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    [family] = (each for each in families if each.name.endswith("_weight_bytes"))
    return sum(sample.value for sample in family.samples)
