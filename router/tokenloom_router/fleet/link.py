"""Keeps a session open to the worker at one address, and notices when that worker is gone."""

import asyncio
import logging
from typing import Any, Protocol

import grpc

from tokenloom.protocol import wire
from tokenloom.protocol.tokens import ModelCard
from tokenloom.protocol.transport import LOADING_KEY
from tokenloom_router.fleet.dialer import Dialer
from tokenloom_router.fleet.quarantine import Loss
from tokenloom_router.fleet.session import Session
from tokenloom_router.text.model_text import ModelText

log = logging.getLogger(__name__)

_FIRST_RETRY, _LAST_RETRY = 0.1, 1.0  # seconds
_PINGS = 4  # in one timeout
_LEAST_PATIENCE = (
    15.0  # seconds. A worker that gives up on a router that was only busy would fail over all its streams.
)
_LOSSES = {"drained": Loss.ORDERLY, "silent": Loss.SILENCE}


class Owner(Protocol):
    async def text_for(self, card: ModelCard) -> ModelText: ...

    def joined(self, link: "WorkerLink", session: Session) -> None: ...

    def left(self, session: Session) -> None:
        """It takes no new requests. This may come more than once."""

    def lost(self, reason: str) -> None: ...

    def changed(self) -> None: ...


class _Lost(Exception):
    def __init__(self, reason: str, details: str) -> None:
        super().__init__(details)
        self.reason = reason


class WorkerLink:
    def __init__(self, address: str, host: str, number: int, dialer: Dialer, owner: Owner, timeout: float) -> None:
        """`host` is the name that `address` came from."""
        self.address = address
        self.session: Session | None = None
        self.loading: str | None = None  # the model's name, while the worker is there and not yet ready
        self.tried = False  # whether the first attempt has shown what is there
        self._number = number
        self._host = host
        self._dialer = dialer
        self._owner = owner
        self._timeout = timeout
        self._draining = self._retired = False
        self._unanswered = 0  # pings

    @property
    def answers(self) -> bool:
        return self.session is not None or self.loading is not None

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self._task = tasks.create_task(self._run())

    def retire(self) -> None:
        """Lets its requests finish, and sends it no more."""
        self._retired = True
        if self.session:
            self._owner.left(self.session)
        else:
            self._task.cancel()

    async def _run(self) -> None:
        """Connects, and connects again, until it is retired."""
        delay, complaint = _FIRST_RETRY, ""
        while not self._retired:
            loss = Loss.CRASH
            try:
                # A new channel each time: the last one may lead nowhere, and certificates may have changed.
                async with self._dialer.dial(self.address, self._host) as channel:
                    await self._converse(self._dialer.stub(channel))
                reason, details, loss = "closed", "it closed the session", Loss.ORDERLY
            except _Lost as lost:
                reason, details = lost.reason, str(lost)
            except grpc.aio.AioRpcError as error:
                reason, details = "closed", error.details() or error.code().name
            except Exception:
                log.exception("the session with worker %s failed", self.address)
                reason, details = "closed", "the session failed"
            self.tried = True
            if self.loading is not None:
                self.loading = None
                self._owner.changed()
            if self.session:
                reason = "drained" if self._draining and reason == "closed" else reason
                self._end(self.session, reason, details, _LOSSES.get(reason, loss))
                delay = _FIRST_RETRY
            elif details != complaint and delay == _LAST_RETRY:
                # Workers come and go. One that is there and cannot be reached is a mistake in the set-up.
                away = any(words in details for words in ("refused", "shutting down"))
                log.log(logging.DEBUG if away else logging.WARNING, "cannot reach worker %s: %s", self.address, details)
                complaint = details
            await asyncio.sleep(delay)
            delay = min(1.3 * delay, _LAST_RETRY)

    async def _converse(self, stub: Any) -> None:
        call = stub.Session()
        tasks: list[asyncio.Task[None]] = []
        try:
            if name := (await call.initial_metadata()).get(LOADING_KEY):
                self.loading = name.decode()
            first = await call.read()  # it comes once the model is loaded
            if first is grpc.aio.EOF:
                return
            card = wire.decode_card(first.model)
            text, patience = await self._owner.text_for(card), max(_LEAST_PATIENCE, 3 * self._timeout)
            session = Session(self.address, self._number, stub, first, wire.without_text(card), text, patience)
            session.tls_name = self._dialer.tls_name(self._host)
            self.session, self.tried, self._draining, self._unanswered = session, True, False, 0
            self.loading = None
            self._owner.joined(self, session)
            self._take(session, first)
            del first, card  # they hold the tokenizer, once for every worker
            jobs = self._read(session, call), self._watch(session), session.write(call)
            tasks = [asyncio.create_task(job) for job in jobs]
            # If the writer fails, the reader sees why.
            done, _ = await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            if self.session:
                self._owner.left(self.session)
            call.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self, session: Session, call: Any) -> None:
        while (update := await call.read()) is not grpc.aio.EOF:
            self._take(session, update)

    def _take(self, session: Session, update: Any) -> None:
        self._unanswered = 0
        if update.draining and not self._draining:
            self._draining = True
            self._owner.left(session)
        session.read(update)
        if update.failed:
            raise _Lost("failed", "its engine has failed")

    async def _watch(self, session: Session) -> None:
        """Counts pings and not seconds, so that a pause of the router's own is not blamed on its workers."""
        while not self._retired or session.own:
            if self._unanswered >= _PINGS:
                raise _Lost("silent", f"it has said nothing for {self._timeout:g} s")
            self._unanswered += 1
            session.ping()
            await asyncio.sleep(self._timeout / _PINGS)
        raise _Lost("drained", "its address is no longer listed")

    def _end(self, session: Session, reason: str, details: str, loss: Loss) -> None:
        self.session = None
        if reason == "drained":
            log.info("worker %s has left", self.address)
        else:
            log.warning("lost worker %s: %s", self.address, details)
        self._owner.lost(reason)
        session.end(loss)
