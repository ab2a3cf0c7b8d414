"""A model's requests that wait in the router for a worker with room, and the order in which they get one."""

import asyncio
import bisect
import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from tokenloom_router.fleet.pool import Needs, Pool
from tokenloom_router.fleet.session import Session
from tokenloom_router.keys import Tenant

_order = attrgetter("order")


@dataclass(eq=False, slots=True)
class Ticket:
    tenant: Tenant
    choices: int
    order: tuple[float, ...]  # among its tenant's tickets; no two are equal
    pool: Pool[Session]
    needs: Needs
    # Called once: with a worker and the reason for it, or with None if no worker suits it any more.
    answer: Callable[[tuple[Session, str] | None], None]
    placed: bool = False


@dataclass(eq=False, slots=True)
class _Share:
    waiting: list[Ticket] = field(default_factory=list)
    placed: int = 0  # choices
    last_turn: int = 0


class Line:
    """The most urgent go first. Among equals, the tenant with the fewest choices on workers for its weight does."""

    def __init__(self, has_room: Callable[[], bool]) -> None:
        self._has_room = has_room  # on any of the model's workers
        self._shares: dict[str, _Share] = {}
        self._waiting: dict[_Share, None] = {}  # the shares that have a ticket in line
        self._turns = itertools.count(1)
        self._woken = False

    @property
    def choices(self) -> int:
        return sum(ticket.choices for share in self._waiting for ticket in share.waiting)

    def enter(self, ticket: Ticket) -> None:
        share = self._shares.get(ticket.tenant.name) or self._shares.setdefault(ticket.tenant.name, _Share())
        if not self._waiting and self._place(share, ticket):
            return
        bisect.insort(share.waiting, ticket, key=_order)
        self._waiting[share] = None
        self.wake()

    def leave(self, ticket: Ticket) -> None:
        """Once for each ticket, when its request has ended or needs a new one."""
        share = self._shares.get(ticket.tenant.name)
        if share is None:
            return
        if ticket.placed:
            share.placed -= ticket.choices
        else:
            self._remove(share, ticket)
        if not share.placed and not share.waiting:
            del self._shares[ticket.tenant.name]

    def wake(self) -> None:
        """A worker may have room. One round then covers all that its message has freed."""
        if self._waiting and not self._woken:
            self._woken = True
            asyncio.get_running_loop().call_soon(self._hand_out)

    def review(self) -> None:
        """A worker has left."""
        for ticket in [
            ticket for share in self._waiting for ticket in share.waiting if not ticket.pool.suits(ticket.needs)
        ]:
            self._remove(self._shares[ticket.tenant.name], ticket)
            ticket.answer(None)
        self.wake()

    def _hand_out(self) -> None:
        self._woken = False

        def ranked(share: _Share, passed: int, number: int) -> tuple[tuple[float, ...], int, int, _Share]:
            """`passed` of its tickets stay in line. `number` breaks ties."""
            ticket = share.waiting[passed]
            needs, held = ticket.needs, share.placed / ticket.tenant.weight
            rank = needs.demand.priority, not needs.resumed, held, share.last_turn
            return rank, number, passed, share

        shares = sorted(ranked(share, 0, number) for number, share in enumerate(self._waiting))
        while shares:
            _, number, passed, share = heapq.heappop(shares)
            ticket = share.waiting[passed]
            if self._place(share, ticket):
                self._remove(share, ticket)
            elif ticket.needs.suspect_since or self._has_room():
                passed += 1  # those that wait for certain workers must not keep the rest from the others
            else:
                passed = _next_smaller(share.waiting, passed)  # a full worker may still owe that one a share
            if passed < len(share.waiting):
                heapq.heappush(shares, ranked(share, passed, number))

    def _place(self, share: _Share, ticket: Ticket) -> bool:
        if (chosen := ticket.pool.choose(ticket.needs)) is None:
            return False
        ticket.placed = True
        share.placed += ticket.choices
        share.last_turn = next(self._turns)
        ticket.answer(chosen)
        return True

    def _remove(self, share: _Share, ticket: Ticket) -> None:
        index = bisect.bisect_left(share.waiting, ticket.order, key=_order)
        if share.waiting[index : index + 1] == [ticket]:
            del share.waiting[index]
        if not share.waiting:
            self._waiting.pop(share, None)


def _next_smaller(tickets: Sequence[Ticket], index: int) -> int:
    """The place of the next ticket with fewer choices than the one at `index`, or the end."""
    size = tickets[index].choices
    later = range(index + 1, len(tickets)) if size > 1 else ()
    return next((place for place in later if tickets[place].choices < size), len(tickets))
