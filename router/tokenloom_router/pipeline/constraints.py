"""Compiles a request's constraint into the one form that workers take, and checks answers for what that leaves out."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import msgspec

from tokenloom.errors import InvalidArgumentError, SchemaViolationError, quote
from tokenloom.protocol.request import ChoiceDelta, ToolCall
from tokenloom.protocol.tokens import FinishReason
from tokenloom_router.text.grammars.constraint import Check, Compiled, Constraint, NamedSchema
from tokenloom_router.text.tools.raw import as_json

_TRIAL = (sys.executable, "-P", "-m", "tokenloom_router.text.grammars.helper_process")
_MEMORY = 1 << 30
_PROCESSES = 4  # at most, for compiling and again for checking; they start as they are needed
_CHECK_SECONDS = 1  # of CPU time, for all of a request's choices
_KEPT_CHARACTERS = 16 << 20
_ENTRY_CHARACTERS = 512  # what an entry costs beside its texts
_ESCAPES = {ord(character): f"\\{character}" for character in "\\.+*?()|[]{}^$"}


def regex_for_any_of(texts: Iterable[str]) -> str:
    return "|".join(text.translate(_ESCAPES) for text in texts)


class _OutOfTimeError(Exception):
    pass


class _CrashError(Exception):
    """The job overflowed its stack, or ran out of memory."""


class _Processes:
    """Runs jobs in `helper_process.py`."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_PROCESSES, "grammars")
        self._own = threading.local()  # a process for each thread
        self._turns: weakref.WeakValueDictionary[Hashable, asyncio.Lock] = weakref.WeakValueDictionary()

    def turn(self, key: Hashable) -> asyncio.Lock:
        """Jobs with one key go one at a time, so that a burst of slow ones leaves the other processes free."""
        return self._turns.setdefault(key, asyncio.Lock())

    async def run(self, job: Constraint | Check, seconds: float) -> tuple[Any, float]:
        """The result, and the CPU time that it took."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, job, seconds)

    def _run(self, job: Constraint | Check, seconds: float) -> tuple[Any, float]:
        process = getattr(self._own, "process", None)
        if process is None or process.poll() is not None:
            command, pipe = [*_TRIAL, str(_MEMORY)], subprocess.PIPE
            process = self._own.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert process.stdin and process.stdout  # noqa: PT018
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode((job, seconds)) + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return msgspec.json.decode(line, type=tuple[Compiled | str, float])
        process.communicate()
        if process.returncode == -signal.SIGPROF:
            raise _OutOfTimeError
        if process.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT, 1):
            raise _CrashError
        raise RuntimeError(f"the grammar compiler exited with {process.returncode}")


class AnswerCheck:
    """Holds one request's finished choices to the schemas that its grammar does not enforce in full."""

    def __init__(self, schemas: Sequence[NamedSchema], processes: _Processes) -> None:
        self._schemas = {each.tool: each for each in schemas}
        self._processes = processes
        self._seconds: float = _CHECK_SECONDS
        self._pieces: defaultdict[int, list[ChoiceDelta]] = defaultdict(list)

    async def see(self, deltas: Sequence[ChoiceDelta]) -> None:
        """Takes every delta before it is sent. A choice that was cut off is not checked."""
        for delta in deltas:
            self._pieces[delta.index].append(delta)
            if delta.finish_reason and (pieces := self._pieces.pop(delta.index)):
                for tool, text in _values(pieces) if delta.finish_reason is not FinishReason.LENGTH else ():
                    if schema := self._schemas.get(tool):
                        await self._check(schema, text)

    async def _check(self, schema: NamedSchema, text: str) -> None:
        subject = f"the call of {quote(schema.tool)}" if schema.tool else "the answer"
        try:
            if self._seconds <= 0:
                raise _OutOfTimeError
            async with self._processes.turn(schema.text):
                fault, spent = await self._processes.run(Check(schema.text, text), self._seconds)
        except (_OutOfTimeError, _CrashError):
            raise InvalidArgumentError(
                f"checking {subject} against its schema takes more than {_CHECK_SECONDS} s or {_MEMORY >> 30} GiB; "
                "simplify the schema's patterns and unions",
                param=schema.field,
            ) from None
        self._seconds -= spent
        if fault:
            raise SchemaViolationError(
                f"{subject} does not fit its schema: {fault}. That rule can only be checked afterwards, "
                "so state it in the prompt, or try another seed",
                param=schema.field,
            )


def _values(pieces: Sequence[ChoiceDelta]) -> list[tuple[str, str]]:
    """Each call's tool and arguments; or, if the choice has no call, an empty name and its text."""
    calls: dict[int, list[ToolCall]] = {}
    for call in (call for piece in pieces for call in piece.tool_calls):
        calls.setdefault(call.index, []).append(call)
    whole = [replace(parts[0], arguments="".join(each.arguments for each in parts)) for parts in calls.values()]
    return [(call.name, as_json(call).arguments) for call in whole] or [("", "".join(each.text for each in pieces))]


class Grammars:
    def __init__(self, seconds: float = 5) -> None:
        self._seconds = seconds
        self._compilers, self._checkers = _Processes(), _Processes()  # so that no answer waits for a slow compile
        self._known: OrderedDict[Constraint, Compiled] = OrderedDict()
        self._characters = 0

    async def compile(self, constraint: Constraint) -> tuple[str, AnswerCheck | None]:
        if constraint not in self._known:
            async with self._compilers.turn(constraint):
                if constraint not in self._known:  # a burst compiles it once
                    self._keep(constraint, await self._try(constraint))
        self._known.move_to_end(constraint)
        compiled = self._known[constraint]
        if compiled.fault and compiled.culprit is None and (relaxed := constraint.relaxed()) != constraint:
            return await self.compile(relaxed)
        if compiled.fault:
            culprit = None if compiled.culprit is None else constraint.schemas[compiled.culprit]
            field = culprit.field if culprit else constraint.field
            subject = f"the parameters of the tool {quote(culprit.tool)}" if culprit and culprit.tool else field
            raise InvalidArgumentError(f"{subject} cannot be enforced: {compiled.fault}", param=field)
        return compiled.grammar, AnswerCheck(compiled.checks, self._checkers) if compiled.checks else None

    async def _try(self, constraint: Constraint) -> Compiled:
        try:
            compiled: Compiled = (await self._compilers.run(constraint, self._seconds))[0]
        except _OutOfTimeError:
            return Compiled(fault=f"compiling it takes more than {self._seconds} s")
        except _CrashError:
            return Compiled(fault=f"it is nested too deeply, or compiling it takes more than {_MEMORY >> 30} GiB")
        return compiled

    def _keep(self, constraint: Constraint, compiled: Compiled) -> None:
        self._known[constraint] = compiled
        self._characters += _size(constraint, compiled)
        while self._characters > _KEPT_CHARACTERS and len(self._known) > 1:
            self._characters -= _size(*self._known.popitem(last=False))


def _size(constraint: Constraint, compiled: Compiled) -> int:
    schemas = (each.text for each in (*constraint.schemas, *compiled.checks))
    return _ENTRY_CHARACTERS + sum(
        map(len, (constraint.source, constraint.outer, compiled.grammar, compiled.fault, *schemas))
    )
