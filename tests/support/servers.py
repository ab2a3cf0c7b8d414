"""Real tokenloom processes on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.ports import free_ports
from tokenloom.client import Client

TOKENLOOM = (sys.executable, "-m", "tokenloom")
ENDLESS = {"prompt": "Go on", "max_tokens": 60_000, "ignore_eos": True}  # minutes, on the tiny model


def eventually(condition, seconds=60):
    """Asks less often as time goes by, since asking takes CPU from whatever is waited for."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "the condition never held"
        time.sleep(min(0.02 + waited / 20, 0.1))
    return result


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def _environment(own):
    threads = os.environ.get("OMP_NUM_THREADS")  # see tests/conftest.py
    return os.environ | ({"TOKENLOOM_THREADS": threads} if threads else {}) | (own or {})


def run_command(*arguments, input=None, env=None, program=TOKENLOOM):
    command = [*program, *map(str, arguments)]
    return subprocess.run(command, input=input, env=_environment(env), capture_output=True, text=True, timeout=120)


class Server:
    """`tokenloom COMMAND` on free ports. As a context manager, it ends with all that it started."""

    def __init__(self, command, *arguments, program=TOKENLOOM, port=None, env=None, cwd=None, host="127.0.0.1"):
        free, self.http_port, health_port = free_ports(3)
        self.port = port or free
        self.address = f"{host}:{self.port}"
        self._host, self._health_address = host, self.address
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        line = [*program, command, *map(str, arguments), f"--port={self.port}", f"--http-port={self.http_port}"]
        if host != "127.0.0.1":
            line.append(f"--host={host}")
        if "--tls-cert" in line:
            line.append(f"--health-port={health_port}")
            self._health_address = f"{host}:{health_port}"
        with open(self._log.name, "a") as log:
            self.process = psutil.Popen(line, stderr=log, env=_environment(env), cwd=cwd, start_new_session=True)
        self.client = Client(self.address, resume_timeout=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (self.process, *self.process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        self.process.wait()
        print(self.log)  # pytest shows it if the test failed
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def health(self, service=""):
        """True, False, or None if nothing answers."""
        with grpc.insecure_channel(self._health_address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(
                    health_pb2.HealthCheckRequest(service=service), timeout=10
                )
            except grpc.RpcError:
                return None
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    def ready(self, workers=None):
        eventually(lambda: self.health() or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log
        if workers:
            eventually(lambda: self.metric("tokenloom_router_workers_ready") == workers)
        return self

    def samples(self, api_key=""):
        request = urllib.request.Request(
            f"http://{self._host}:{self.http_port}/metrics", headers={"x-api-key": api_key}
        )
        with urllib.request.urlopen(request, timeout=10) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, api_key="", **labels):
        """The sum over the series that have these labels."""
        samples = self.samples(api_key)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def idle(self):
        names = {"requests_running", "requests_waiting", "requests_queued", "kv_cache_usage_ratio"}
        gauges = [each.value for each in self.samples() if each.name.split("_", 2)[-1] in names]
        return gauges and not any(gauges)

    def child(self, role):
        return next(child for child in self.process.children() if role in child.cmdline())


def error_line(result):
    """The one line that a failed command has for its user, beside its ordinary log."""
    assert result.returncode != 0
    [line] = [line for line in result.stderr.splitlines() if " INFO " not in line and " WARNING " not in line]
    assert line.startswith("tokenloom: error: ")
    return line


def joined(responses, index=0):
    """The text and tokens of one choice of a stream, or of a list with one whole answer."""
    choices = [choice for response in responses for choice in response.choices if choice.index == index]
    return "".join(choice.text for choice in choices), [token for choice in choices for token in choice.token_ids]
