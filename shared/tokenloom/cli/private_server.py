"""A `tokenloom serve` that lives as long as one job of `tokenloom generate --serve`."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from tokenloom.cli.asking import note
from tokenloom.cli.launch_line import CONFIG, LaunchLine
from tokenloom.cli.serve import COMMAND, free_ports
from tokenloom.cli.target import Target
from tokenloom.client import Client
from tokenloom.errors import StartupError, UnavailableError
from tokenloom.protocol.transport import LOOPBACK
from tokenloom.serving.lifecycle import SUPERVISOR_VARIABLE


@contextlib.contextmanager
def private_server(model: str, config: str | None) -> Iterator[tuple[Target, int]]:
    """Gives how to reach it, and its HTTP port. Its key keeps other users of the machine out."""
    (port, http_port), key = free_ports(2), secrets.token_hex(24)
    own = [model, f"--port={port}", f"--http-port={http_port}", f"--host={LOOPBACK}", "--drain-timeout=0"]
    words, environment = _without_credentials([*own, *([f"{CONFIG}={config}"] if config else ())])
    line = [sys.executable, "-P", "-m", "tokenloom", "serve", *words]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the server is stopped too
    ours, theirs = socket.socketpair()  # it carries a start-up error, and stops the server even if this job is killed
    environment |= {"TOKENLOOM_API_KEY": key, SUPERVISOR_VARIABLE: str(theirs.fileno())}
    target = Target(f"{LOOPBACK}:{port}", key)
    with theirs:
        server = subprocess.Popen(
            line, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=environment, pass_fds=[theirs.fileno()]
        )
    with ours, ours.makefile() as said, server:
        try:
            while not _has_model(target):
                if server.poll() is not None:
                    raise StartupError(said.read().strip() or f"{model} could not be served")
                time.sleep(0.2)
            yield target, http_port
        finally:
            server.terminate()
            if last_words := said.read().strip():  # it gave up in mid-job
                note(last_words)


def _without_credentials(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """The flags and variables, less the keys and TLS of the user's usual server, which would lock this job out."""
    launch, words = LaunchLine.of(COMMAND), []
    dropped = {option.variable for option in launch.options.values() if option.protects}
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    for word in launch.translate(arguments):
        flag, _, value = word.partition("=")
        option = launch.options.get(flag)
        if flag == CONFIG or (option and option.protects):
            continue
        if option and option.secret:  # other users can read a command line
            environment[option.variable] = value
        else:
            words.append(word)
    return words, environment


def _has_model(target: Target) -> bool:
    with contextlib.suppress(UnavailableError), Client(target.address, api_key=target.api_key) as client:
        return bool(client.list_models())
    return False
