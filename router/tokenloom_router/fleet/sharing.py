"""Whether a full worker should get one more request, because others there hold more than their share.

A worker divides its batch slots among tenants by weight, and among a tenant's requests evenly, by preemption. It can
only do that for the requests that it has, so these must not wait in the router.
"""

from collections import Counter
from collections.abc import Mapping

from tokenloom.protocol.tokens import SlotDemand


def is_owed_slots(newcomer: SlotDemand, present: Mapping[SlotDemand, int], excess: int, batch_size: int) -> bool:
    """`present` counts the worker's requests. `excess` is the choices that it has beyond those that make it full."""
    equals = [(demand, count) for demand, count in present.items() if demand.priority == newcomer.priority]
    # A request with more choices than the newcomer would be cut down to its size, or to half the batch.
    most = min(newcomer.choices, max(batch_size // 2, 1))
    if sum(count * max(demand.choices - most, 0) for demand, count in equals) > excess:
        return True

    held: Counter[str] = Counter()
    weights = {newcomer.tenant: newcomer.tenant_weight}
    for demand, count in equals:
        held[demand.tenant] += demand.choices * count
        weights.setdefault(demand.tenant, demand.tenant_weight)
    room, own = held.total() - excess, held[newcomer.tenant]
    return own + 1 <= room * newcomer.tenant_weight / sum(weights.values()) or (not own and len(held) < room)
