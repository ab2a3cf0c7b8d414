"""The thread that owns the engine. Others reach it through a queue, and it never waits for them."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import TYPE_CHECKING, NamedTuple, cast

from tokenloom.errors import InvalidArgumentError, StartupError
from tokenloom.protocol.pooling import PoolRequest
from tokenloom.protocol.tokens import Load, ModelCard, TokenEvent, TokenRequest
from tokenloom_worker.kv_cache.connectors.remote import Export
from tokenloom_worker.server.token_batching import Gatherer

if TYPE_CHECKING:  # the port is open, and answers probes, before torch is imported
    from tokenloom_worker.engine import Engine
    from tokenloom_worker.runner.pooling_engine import PoolingEngine

log = logging.getLogger(__name__)

Deliver = Callable[[Sequence[TokenEvent], Load], None]


class _Keep(NamedTuple):
    previous: int


class _Pulled(NamedTuple):
    request: TokenRequest
    export: Export


_Command = TokenRequest | PoolRequest | _Keep | _Pulled | int | None  # the last two abort a choice, or all
_NO_KEY = -1


class StepLoop:
    def __init__(self, stream_interval: float = 0.0) -> None:
        self.loaded: Future[Engine | PoolingEngine] = Future()
        self.failure: str | None = None  # why no more steps will run
        self.failed: Future[None] = Future()
        self._inbox: queue.SimpleQueue[tuple[int, _Command]] = queue.SimpleQueue()
        self._step_started: float | None = None
        self._gatherer = Gatherer(stream_interval)

    def start(self, load: Callable[[], Engine | PoolingEngine], deliver: Deliver) -> None:
        """`load` and `deliver` run on the loop's thread."""
        self.loaded.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=(load, deliver), name="steps", daemon=True).start()

    def submit(self, key: int, request: TokenRequest | PoolRequest) -> None:
        self._inbox.put((key, request))

    def export(self, key: int, request: TokenRequest, export: Export) -> None:
        """It ends with `abort`, also if the request has finished."""
        self._inbox.put((key, _Pulled(request, export)))

    def wake(self) -> None:
        """An idle engine may have something to do."""
        self.abort(_NO_KEY)

    def abort(self, key: int, choice: int | None = None) -> None:
        self._inbox.put((key, choice))

    def keep(self, turn: int, previous: int) -> None:
        self._inbox.put((turn, _Keep(previous)))

    def fail(self, reason: str) -> None:
        """From any thread. The loop's own may be blocked for good."""
        self.failure = self.failure or reason
        with contextlib.suppress(InvalidStateError):
            self.failed.set_result(None)
        with contextlib.suppress(InvalidStateError):
            self.loaded.set_exception(StartupError(reason))

    @property
    def step_seconds(self) -> float:
        """How long the current step has taken so far; 0 while idle or loading."""
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    def _run(self, load: Callable[[], Engine | PoolingEngine], deliver: Deliver) -> None:
        try:
            engine = load()
            self.loaded.set_result(engine)
        except BaseException as error:
            with contextlib.suppress(InvalidStateError):
                self.loaded.set_exception(error)
            return
        try:
            if engine.card.pooling:
                self._pooling_steps(cast("PoolingEngine", engine), deliver)
            else:
                self._steps(cast("Engine", engine), deliver)
        except BaseException as error:
            if self.failure is None:
                log.exception("the step loop failed")
            self.fail(f"{type(error).__name__}: {error}")

    def _steps(self, engine: Engine, deliver: Deliver) -> None:
        idle, reported = True, Load()
        while True:
            commands = [self._inbox.get()] if idle else []
            self._step_started = started = time.monotonic()
            commands += [self._inbox.get() for _ in range(self._inbox.qsize())]
            if self._gatherer.holds and (commands or not engine.only_decodes):  # a prompt may make this step long
                deliver(self._gatherer.release(), reported)
            events = []
            for key, command in commands:
                if isinstance(command, _Keep):
                    engine.scheduler.turns.keep(key, command.previous)
                    continue
                if not isinstance(command, TokenRequest | PoolRequest | _Pulled):
                    engine.abort(key, command)
                    continue
                try:
                    if isinstance(command, PoolRequest):
                        raise _wrong_task(engine.card)
                    if isinstance(command, _Pulled):
                        engine.add(key, command.request, command.export)
                    else:
                        engine.add(key, command)
                except InvalidArgumentError as error:
                    events.append(TokenEvent.failure(key, 0, error))
            stepped = engine.step()
            self._step_started = None
            idle, load = stepped is None, engine.scheduler.load
            events += self._gatherer.take(stepped or (), time.monotonic() - started)
            if events or load != reported:
                deliver(events, load)
                reported = load

    def _pooling_steps(self, engine: PoolingEngine, deliver: Deliver) -> None:
        reported = Load()

        def exchange(ended: Sequence[TokenEvent], wait: bool = False) -> None:
            nonlocal reported
            events, commands = list(ended), [self._inbox.get()] if wait else []
            self._step_started = time.monotonic()
            for key, command in commands + [self._inbox.get() for _ in range(self._inbox.qsize())]:
                try:
                    if isinstance(command, PoolRequest):
                        engine.add(key, command)
                    elif isinstance(command, TokenRequest):
                        raise _wrong_task(engine.card)
                    elif not isinstance(command, _Keep):
                        engine.abort(key)
                except InvalidArgumentError as error:
                    events.append(TokenEvent.failure(key, 0, error))
            # A short request is answered within milliseconds, and a message about its arrival would only delay that.
            if events or (engine.queue.load != reported and not (wait and engine.queue.jobs)):
                deliver(events, reported := engine.queue.load)

        while True:
            self._step_started = None
            exchange((), wait=not engine.queue.jobs)
            engine.step(exchange)


def _wrong_task(card: ModelCard) -> InvalidArgumentError:
    return InvalidArgumentError(f"{card.name} can only {card.task}; if a router sent this, upgrade the router")
