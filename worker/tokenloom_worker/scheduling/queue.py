"""Which sequences run and which wait, and who gives way to whom.

A lower priority number always wins. Within a priority, tenants share the batch slots in proportion to their weights,
and a tenant's requests share its slots equally. Among equals, the earlier arrival wins.
"""

import bisect
import heapq
from collections import Counter, abc
from operator import attrgetter
from typing import NamedTuple

from tokenloom_worker.scheduling.sequence import Rank, Sequence, Tenant

_rank = attrgetter("rank")


class _Standing(NamedTuple):
    """A sequence's claim to a batch slot. The lower, the stronger."""

    priority: int
    tenant_share: float  # its tenant's slots up to this one, for their weight; 0 for a tenant's first
    request_slots: int  # its request's slots up to this one
    rank: Rank


class FairQueue:
    def __init__(self) -> None:
        self.running: list[Sequence] = []  # in order of rank
        self.waiting: dict[int, list[Sequence]] = {}  # by the request's key, in order of rank
        self._slots: Counter[Tenant | int] = Counter()  # that each tenant holds, and each request's key
        self._standings: list[tuple[_Standing, Sequence]] | None = None  # of those that run, the weakest first

    def wait(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting.setdefault(sequence.key, []), sequence, key=_rank)

    def run(self, sequence: Sequence) -> None:
        self.remove(sequence)
        bisect.insort(self.running, sequence, key=_rank)
        self._count(sequence, 1)

    def remove(self, sequence: Sequence) -> None:
        """From wherever it is, if anywhere."""
        if sequence in (line := self.waiting.get(sequence.key, [])):
            line.remove(sequence)
            if not line:
                del self.waiting[sequence.key]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._count(sequence, -1)

    def in_turn(self, passed_over: abc.Container[Tenant]) -> abc.Iterator[Sequence]:
        """Those that wait, by their claim. Meanwhile the caller may `run` each, or add its tenant to `passed_over`."""
        lines: dict[Tenant, list[tuple[int, Rank, int]]] = {}  # heaps of requests
        for key, choices in self.waiting.items():
            heapq.heappush(lines.setdefault(choices[0].tenant, []), (self._slots[key], choices[0].rank, key))
        while lines:
            tenant = min(lines, key=lambda each: (each.priority, self._next_share(each), lines[each][0][1]))
            *_, key = heapq.heappop(line := lines[tenant])
            yield (sequence := self.waiting[key][0])
            if sequence.allocation and key in self.waiting:
                heapq.heappush(line, (self._slots[key], self.waiting[key][0].rank, key))
            if not line or tenant in passed_over:
                del lines[tenant]

    def weakest(self) -> Sequence:
        """Of those that run. It is the best-ranked one only if that runs alone."""
        return self._weakest_first()[0][1]

    def displaceable(self, sequence: Sequence) -> list[Sequence]:
        """Those that would give way to one that waits, the weakest first. None of them could then displace it."""
        tenant = sequence.tenant
        claim, slots = (tenant.priority, self._next_share(tenant)), self._slots[sequence.key] + 1
        return [
            other
            for standing, other in self._weakest_first()
            if (standing.request_slots > slots if other.tenant == tenant else standing[:2] > claim)
        ]

    def _next_share(self, tenant: Tenant) -> float:
        return _share(tenant, self._slots[tenant] + 1)

    def _weakest_first(self) -> list[tuple[_Standing, Sequence]]:
        if self._standings is None:
            slots: Counter[Tenant | int] = Counter()

            def nth(holder: Tenant | int) -> int:
                slots[holder] += 1
                return slots[holder]

            by_request = sorted((nth(each.key), each.rank, each) for each in self.running)
            standings = [
                (_Standing(each.tenant.priority, _share(each.tenant, nth(each.tenant)), request_slots, rank), each)
                for request_slots, rank, each in by_request
            ]
            self._standings = sorted(standings, reverse=True)
        return self._standings

    def _count(self, sequence: Sequence, change: int) -> None:
        self._standings = None
        for holder in (sequence.tenant, sequence.key):
            self._slots[holder] += change
            if not self._slots[holder]:
                del self._slots[holder]


def _share(tenant: Tenant, slots: int) -> float:
    """However small its weight, a tenant gets one slot before any other gets two."""
    return slots / tenant.weight if slots > 1 else 0.0
