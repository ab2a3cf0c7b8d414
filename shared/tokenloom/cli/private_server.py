"""A `tokenloom serve` that lives as long as one job of `tokenloom generate --serve`."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

from tokenloom.cli.serve import free_ports
from tokenloom.cli.target import Target
from tokenloom.client import Client
from tokenloom.errors import StartupError, UnavailableError
from tokenloom.protocol.transport import LOOPBACK


@contextlib.contextmanager
def private_server(model: str, config: str | None) -> Iterator[tuple[Target, int]]:
    """Gives how to reach it, and its HTTP port. Its key keeps other users of the machine out."""
    (port, http_port), key = free_ports(2), secrets.token_hex(24)
    line = [sys.executable, "-P", "-m", "tokenloom", "serve", model, f"--port={port}", f"--http-port={http_port}"]
    line += [f"--host={LOOPBACK}", "--drain-timeout=0", *([f"--config={config}"] if config else ())]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the server is stopped too
    environment, target = os.environ | {"TOKENLOOM_API_KEY": key}, Target(f"{LOOPBACK}:{port}", key)
    with subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=environment) as server:
        try:
            while not _has_model(target):
                if server.poll() is not None:
                    raise StartupError(f"{model} could not be served")
                time.sleep(0.2)
            yield target, http_port
        finally:
            server.terminate()


def _has_model(target: Target) -> bool:
    with contextlib.suppress(UnavailableError), Client(target.address, api_key=target.api_key) as client:
        return bool(client.list_models())
    return False
