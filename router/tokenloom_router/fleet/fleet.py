"""All the workers: which are there, and which models they serve."""

import asyncio
import itertools
import logging
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence

from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.errors import RouterShutDownError, UnavailableError
from tokenloom.protocol.pooling import Task
from tokenloom.protocol.tokens import ModelCard
from tokenloom_router.fleet.dialer import Dialer
from tokenloom_router.fleet.discovery import DNS_SCHEME, follow_name, split_address
from tokenloom_router.fleet.line import Line
from tokenloom_router.fleet.link import WorkerLink
from tokenloom_router.fleet.pool import Pool
from tokenloom_router.fleet.session import Session
from tokenloom_router.text.model_text import ModelText

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 2.0
_LOADING_POLL_SECONDS = 10.0


class ServedName:
    """A served name. It has several versions while one rolls out, and none while its workers are away."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pools: dict[str, Pool[Session]] = {}  # by fingerprint; none is empty
        self.line = Line(lambda: any(pool.has_room for pool in self.pools.values()))
        self.serves_adapters = False
        self.task = Task.GENERATE  # of the worker that joined last

    @property
    def capacity(self) -> int:
        return sum(pool.capacity for pool in self.pools.values())

    def versions(self) -> list[Pool[Session]]:
        """The least loaded first."""
        return sorted(self.pools.values(), key=lambda pool: (pool.choices / pool.capacity, pool.members[0].number))


class Fleet:
    def __init__(self, workers: FleetOptions, options: RouterOptions, tokens: Sequence[str] = ()) -> None:
        self.dialer = Dialer(workers, options.worker_timeout, tokens)
        self.links: dict[str, WorkerLink] = {}
        self.models: dict[str, ServedName] = {}  # all that were ever here, since their workers may come back
        self.current: list[str] = []  # the names that a listed address serves, or served last
        # Until every address has had its chance, and every expected model a worker, a model that is missing
        # may only be slower to connect.
        self.settled = False
        self.change = asyncio.Event()  # set, and replaced, whenever the ready workers may differ
        self.losses: Counter[str] = Counter()
        self.wait_seconds = options.worker_wait
        self.min_transfer_tokens = workers.min_transfer_tokens
        self._workers = workers
        self._options = options
        self._closed: str | None = None
        self._listed: dict[str, list[str]] = {}  # the addresses of each --worker
        self._numbers = itertools.count()
        self._last_served: dict[str, str] = {}  # by address
        self._texts: weakref.WeakValueDictionary[str, ModelText] = weakref.WeakValueDictionary()
        self._building = asyncio.Lock()

    def ready(self) -> Iterator[Session]:
        """Safe on the thread of a scrape."""
        pools = [pool for model in list(self.models.values()) for pool in list(model.pools.values())]
        return (session for pool in pools for session in pool.members)

    def pool_of(self, card: ModelCard) -> Pool[Session] | None:
        """The workers with the very same model, so that a stream never goes on with other weights."""
        return self.models[card.name].pools.get(card.fingerprint)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for target in dict.fromkeys(self._workers.worker):
                if target.startswith(DNS_SCHEME):
                    tasks.create_task(self._follow(target, tasks))
                else:
                    self._list(target, [target], tasks)
            tasks.create_task(self._settle())

    def close(self, reason: str) -> None:
        """Ends every wait for a worker."""
        self._closed = reason
        self.changed()

    def loading(self) -> set[str]:
        """The models that some worker is loading."""
        return {link.loading for link in self.links.values() if link.loading is not None}

    async def wait(self, model: str, since: float, poll: float | None = None) -> None:
        """For a change, or for `poll` seconds.

        Raises once a request has had no worker for too long, unless a worker is loading what may be its `model`.
        """
        left = since + self.wait_seconds - time.monotonic()
        if left <= 0 and any(name == model or model not in self.models for name in self.loading()):
            left = _LOADING_POLL_SECONDS
        if self._closed:
            raise RouterShutDownError(self._closed)
        if left <= 0:
            raise UnavailableError(f"no worker for this model was ready within {self.wait_seconds:g} s")
        try:
            await asyncio.wait_for(self.change.wait(), min(left, poll or left))
        except TimeoutError:
            return

    async def text_for(self, card: ModelCard) -> ModelText:
        if text := self._texts.get(card.fingerprint):
            return text
        async with self._building:
            text = self._texts.get(card.fingerprint) or await asyncio.to_thread(ModelText, card)
            self._texts[card.fingerprint] = text
            return text

    def joined(self, link: WorkerLink, session: Session) -> None:
        name, fingerprint = session.card.name, session.card.fingerprint
        model = self.models.setdefault(name, ServedName(name))
        model.serves_adapters |= session.serves_adapters
        model.task = session.card.task
        session.join(model.pools.setdefault(fingerprint, Pool(self._options.routing, model.line.wake)))
        self._last_served[link.address] = name
        log.info("worker %s serves %s", link.address, name)
        self.changed()

    def left(self, session: Session) -> None:
        if session.leave():
            model = self.models[session.card.name]
            model.pools = {fingerprint: pool for fingerprint, pool in model.pools.items() if pool.members}
            model.line.review()
            self.changed()

    def lost(self, reason: str) -> None:
        self.losses[reason] += 1

    async def _follow(self, target: str, tasks: asyncio.TaskGroup) -> None:
        async for addresses in follow_name(target, self._workers.dns_interval):
            if addresses is None:  # the resolver may be at fault, so workers that answer stay
                addresses = [address for address in self._listed.get(target, ()) if self.links[address].answers]
            if addresses != self._listed.get(target):
                self._list(target, addresses, tasks)

    def _list(self, target: str, addresses: list[str], tasks: asyncio.TaskGroup) -> None:
        self._listed[target] = addresses
        for address in addresses:
            if address not in self.links:
                host, timeout = split_address(target)[0], self._options.worker_timeout
                link = WorkerLink(address, host, next(self._numbers), self.dialer, self, timeout)
                self.links[address] = link
                link.start(tasks)
        if gone := self.links.keys() - itertools.chain(*self._listed.values()):
            for address in gone:
                self._last_served.pop(address, None)
                self.links.pop(address).retire()
            self.changed()

    async def _settle(self) -> None:
        deadline, targets = time.monotonic() + _SETTLE_SECONDS, len(set(self._workers.worker))
        while time.monotonic() < deadline:
            if len(self._listed) == targets and all(link.tried for link in self.links.values()):
                break
            await asyncio.sleep(0.01)
        while not self.models.keys() >= set(self._workers.expect_model):
            await self.change.wait()
        self.settled = True
        self.changed()

    def changed(self) -> None:
        self.current = sorted(set(self._last_served.values())) or self.current
        self.change.set()
        self.change = asyncio.Event()
