"""Bounds the work that a router takes on, so that overload is refused at once and memory stays flat."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tokenloom.errors import ResourceExhaustedError
from tokenloom.sizes import format_size
from tokenloom_router.keys import ANYONE, Tenant

_RETRY_SECONDS = 1.0
_IMAGE_BYTES = 512 << 20
# A full queue still takes a request that is more urgent than what fills it, or whose tenant has less than its share,
# up to these multiples of its size. So nothing that was admitted has to be thrown out for them.
_FOR_URGENT, _FOR_FAIR = 1.5, 2.0


@dataclass
class _Account:
    """An amount in progress."""

    total: int = 0
    by_tenant: Counter[Tenant] = field(default_factory=Counter)
    by_priority: Counter[int] = field(default_factory=Counter)
    weights: int = 0  # of the tenants that have any

    def takes(self, amount: int, tenant: Tenant, priority: int, capacity: int) -> bool:
        # An idle router takes any request, or one with a large `n` could never run.
        if not self.total or self.total + amount <= capacity:
            return True
        if self.total + amount > _FOR_FAIR * capacity:
            return False
        held = self.by_tenant[tenant]
        if held + amount <= capacity * tenant.weight / (self.weights + (0 if held else tenant.weight)):
            return True
        ahead = sum(count for each, count in self.by_priority.items() if each <= priority)
        return ahead + amount <= capacity and self.total + amount <= _FOR_URGENT * capacity

    def add(self, amount: int, tenant: Tenant, priority: int) -> None:
        before = self.by_tenant.pop(tenant, 0)
        if after := before + amount:
            self.by_tenant[tenant] = after
        self.weights += tenant.weight * (bool(after) - bool(before))
        if count := self.by_priority.pop(priority, 0) + amount:
            self.by_priority[priority] = count
        self.total += amount


class Admission:
    """Each model has a queue of its own, so that a flood of one does not shut out the others."""

    def __init__(self, batches: Callable[[str], int], max_queue: int, max_image_bytes: int | None = None) -> None:
        """`batches` says how many choices a model's workers can run."""
        self._batches = batches
        self._max_queue = max_queue
        self._models: dict[str, _Account] = {}
        self._images = _Account()
        self._max_image_bytes = _IMAGE_BYTES if max_image_bytes is None else max_image_bytes

    @contextlib.contextmanager
    def admit(
        self, choices: int, image_bytes: int = 0, model: str = "", tenant: Tenant = ANYONE, priority: int = 0
    ) -> Iterator[None]:
        account = self._models.get(model) or self._models.setdefault(model, _Account())
        capacity, priority = self._max_queue + self._batches(model), tenant.grant(priority)
        if not account.takes(choices, tenant, priority, capacity):
            raise _full(f"({account.total} of {capacity} choices in progress)")
        if image_bytes and not self._images.takes(image_bytes, tenant, priority, self._max_image_bytes):
            sizes = f"{format_size(self._images.total)} of {format_size(self._max_image_bytes)}"
            raise _full(f"of images ({sizes} in progress)")

        def count(sign: int) -> None:
            account.add(sign * choices, tenant, priority)
            if image_bytes:
                self._images.add(sign * image_bytes, tenant, priority)

        count(1)
        try:
            yield
        finally:
            count(-1)


def _full(details: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(f"the queue is full {details}; retry in {_RETRY_SECONDS:g} s", _RETRY_SECONDS)
