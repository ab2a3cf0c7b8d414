"""Which texts go into each step of a model that embeds or reranks. Steps are filled by tokens, across requests.

A lower priority number always wins. Within a priority, tenants share the tokens in proportion to their weights. A
tenant's whole requests go before the parts of its large ones, and among equals the earlier arrival wins.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom.protocol.pooling import PoolRequest
from tokenloom.protocol.tokens import Load

SHORT = 256  # tokens in a request that need not wait for the end of a step


@dataclass(eq=False)
class Job:
    key: int
    request: PoolRequest
    starts: list[int]  # of each text among the request's tokens, and then their end
    planned: int = 0  # texts
    results: list[bytes] = field(default_factory=list)  # of its pieces so far

    @property
    def short(self) -> bool:
        return self.starts[-1] <= SHORT and not self.request.bulk


class Piece(NamedTuple):
    """Consecutive texts of one request."""

    job: Job
    texts: range

    @property
    def tokens(self) -> range:
        return range(self.job.starts[self.texts.start], self.job.starts[self.texts.stop])

    @property
    def is_last(self) -> bool:
        return self.texts.stop == len(self.job.request.lengths)


class TextQueue:
    def __init__(self, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self.jobs: dict[int, Job] = {}  # unfinished, in order of arrival
        self._waiting = 0  # those that no step has had
        self._served: dict[str, float] = {}  # tokens over weight, of each tenant with a job

    @property
    def load(self) -> Load:
        return Load(running=len(self.jobs) - self._waiting, waiting=self._waiting)

    def add(self, key: int, request: PoolRequest) -> None:
        if request.tenant not in self._served:  # a pause earns no credit
            self._served[request.tenant] = min(self._served.values(), default=0.0)
        self.jobs[key] = Job(key, request, list(itertools.accumulate(request.lengths, initial=0)))
        self._waiting += 1

    def remove(self, key: int) -> bool:
        """False if it has ended already."""
        if (job := self.jobs.pop(key, None)) is None:
            return False
        self._waiting -= not job.planned
        if all(other.request.tenant != job.request.tenant for other in self.jobs.values()):
            del self._served[job.request.tenant]
        return True

    def plan_short(self, least_urgent: float) -> list[Piece]:
        """A step of short requests alone, of that priority or a more urgent one."""
        jobs = [job for job in self._in_turn() if job.short and job.request.priority <= least_urgent]
        return self._fill(jobs, max(self.step_tokens, SHORT))

    def plan(self) -> list[Piece]:
        """A step of the others. A text that is longer than a step gets one to itself."""
        return self._fill([job for job in self._in_turn() if not job.short], self.step_tokens)

    def most_urgent_long(self) -> float:
        return min((job.request.priority for job in self.jobs.values() if not job.short), default=float("inf"))

    def _in_turn(self) -> list[Job]:
        jobs = (job for job in self.jobs.values() if job.planned < len(job.request.lengths))
        return sorted(jobs, key=lambda job: (job.request.priority, self._served[job.request.tenant], job.request.bulk))

    def _fill(self, jobs: list[Job], room: int) -> list[Piece]:
        pieces: list[Piece] = []
        for job in jobs:
            lengths, first = job.request.lengths, job.planned
            while job.planned < len(lengths) and (lengths[job.planned] <= room or not (pieces or job.planned > first)):
                room -= lengths[job.planned]
                job.planned += 1
            if job.planned > first:
                pieces.append(piece := Piece(job, range(first, job.planned)))
                self._waiting -= not first
                self._served[job.request.tenant] += len(piece.tokens) / job.request.tenant_weight
        return pieces
