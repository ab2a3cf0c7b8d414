"""Turns a JSON schema, a regex or a grammar into the one form that workers take, or refuses it with the reason."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tokenloom.errors import InvalidArgumentError, quote

_TRIAL = (sys.executable, "-P", "-m", "tokenloom_router.grammar_trial")
_MEMORY = 1 << 30
_PROCESSES = 4  # at most; they start as they are needed
_KEPT_CHARACTERS = 16 << 20
_ENTRY_CHARACTERS = 512  # what an entry costs beside its texts
_ESCAPES = {ord(character): f"\\{character}" for character in "\\.+*?()|[]{}^$"}


def regex_for_any_of(texts: Iterable[str]) -> str:
    return "|".join(text.translate(_ESCAPES) for text in texts)


class Grammars:
    def __init__(self, seconds: float = 5) -> None:
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(_PROCESSES, "grammars")
        self._own = threading.local()  # a process for each thread
        self._known: OrderedDict[tuple[str, str], tuple[str, str]] = OrderedDict()
        self._characters = 0
        self._trials: dict[tuple[str, str], asyncio.Lock] = {}

    async def compile(self, field: str, source: str) -> str:
        """Any `field` but json_schema and regex holds Lark or GBNF. Errors name it."""
        key = field, source
        if key not in self._known:
            try:
                async with self._trials.setdefault(key, asyncio.Lock()):  # a burst compiles it once
                    if key not in self._known:
                        outcome = await asyncio.get_running_loop().run_in_executor(self._threads, self._try, *key)
                        self._keep(key, outcome)
            finally:
                self._trials.pop(key, None)
        self._known.move_to_end(key)
        grammar, fault = self._known[key]
        if fault:
            raise InvalidArgumentError(f"{field} cannot be enforced: {fault}", param=field)
        return grammar

    def _keep(self, key: tuple[str, str], outcome: tuple[str, str]) -> None:
        if key not in self._known:
            self._known[key] = outcome
            self._characters += _size(key, outcome)
        while self._characters > _KEPT_CHARACTERS and len(self._known) > 1:
            self._characters -= _size(*self._known.popitem(last=False))

    def _try(self, field: str, source: str) -> tuple[str, str]:
        """The grammar, or else what is wrong."""
        process = getattr(self._own, "process", None)
        if process is None or process.poll() is not None:
            command, pipe = [*_TRIAL, str(self._seconds), str(_MEMORY)], subprocess.PIPE
            process = self._own.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert process.stdin and process.stdout  # noqa: PT018
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([field, source]).encode() + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            grammar, fault = json.loads(line)
            return (grammar, "") if fault is None else ("", quote(" ".join(fault.split()), 400))
        process.communicate()
        if process.returncode == -signal.SIGPROF:
            return "", f"compiling it takes more than {self._seconds} s"
        if process.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, 1):
            return "", f"it is nested too deeply, or compiling it takes more than {_MEMORY >> 30} GiB"
        raise RuntimeError(f"the grammar compiler exited with {process.returncode}")


def _size(key: tuple[str, str], outcome: tuple[str, str]) -> int:
    return _ENTRY_CHARACTERS + sum(map(len, (*key, *outcome)))
