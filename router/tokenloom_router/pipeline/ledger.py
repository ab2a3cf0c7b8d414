"""What the whole router has in progress, against its queue and its keys' limits. One process keeps it for them all."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from tokenloom.errors import RouterShutDownError
from tokenloom_router.fleet.admission import Admission
from tokenloom_router.keys import Tenant
from tokenloom_router.pipeline.key_limits import KeyLimits
from tokenloom_router.processes.peers import Peers


class Claim(NamedTuple):
    """What one request holds while it is in progress."""

    tenant: Tenant
    model: str
    places: int = 1  # in the model's queue
    choices: int = 0  # against the key's limit. A call that computes nothing has none, and ignores the key's limits.
    image_bytes: int = 0
    priority: int = 0


class Ledger:
    """A follower asks the leader, so the limits are as exact as in one process."""

    def __init__(self, admission: Admission, peers: Peers) -> None:
        self.choices = 0  # in progress in this process
        self.closed = False
        self._admission, self._limits = admission, KeyLimits()
        self._peers = peers
        self._numbers = itertools.count(peers.number, peers.count)  # no two processes have one in common
        self._held: dict[int, Callable[[], None]] = {}  # what frees each claim
        self._unreported: Counter[Tenant] = Counter()  # tokens
        peers.provide("take", self._take)
        peers.provide("free", self._free)
        peers.provide("pay", self._pay)
        peers.provide("spend", self._limits.spend)

    @contextlib.asynccontextmanager
    async def admit(self, claim: Claim) -> AsyncIterator[None]:
        if self.closed:
            raise RouterShutDownError("this router is shutting down")
        number = next(self._numbers)
        self.choices += claim.places
        try:
            if self._peers.is_leader:
                self._take(number, claim)
            else:
                await self._peers.leader.ask("take", number, claim)
            yield
        finally:  # also if the wait for the leader was cancelled, since that may have said yes
            self.choices -= claim.places
            if self._peers.is_leader:
                self._free(number)
            else:
                self._peers.leader.tell("free", number)

    async def pay(self, tenant: Tenant, tokens: int) -> None:
        """For a prompt. It may be refused here too, since a burst is admitted before any of it has paid."""
        if self._peers.is_leader:
            self._pay(tenant, tokens)
        elif tenant.tokens_per_minute:
            await self._peers.leader.ask("pay", tenant, tokens)

    def spend(self, tenant: Tenant, tokens: int) -> None:
        """On an answer, which is never refused."""
        if self._peers.is_leader:
            self._limits.spend(tenant, tokens)
        elif tenant.tokens_per_minute:
            if not self._unreported:
                asyncio.get_running_loop().call_soon(self._report)
            self._unreported[tenant] += tokens

    def _report(self) -> None:
        while self._unreported:
            self._peers.leader.tell("spend", *self._unreported.popitem())

    def _take(self, number: int, claim: Claim) -> None:
        tenant, model, places, choices, image_bytes, priority = claim
        with contextlib.ExitStack() as held:
            if choices:
                held.enter_context(self._limits.admit(tenant, choices))
            held.enter_context(self._admission.admit(places, image_bytes, model, tenant, priority))
            self._held[number] = held.pop_all().close

    def _free(self, number: int) -> None:
        if free := self._held.pop(number, None):
            free()

    def _pay(self, tenant: Tenant, tokens: int) -> None:
        self._limits.check_tokens(tenant)
        self._limits.spend(tenant, tokens)
