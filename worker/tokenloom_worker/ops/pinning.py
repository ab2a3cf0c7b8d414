"""Keeps a worker to one NUMA node. It imports nothing heavy, since it must run before any library starts a thread."""

from tokenloom.numa import pin_to_node
from tokenloom_worker.ops.cpu.limits import usable_threads


def pin_worker(node: int, sharers: int) -> int:
    """Returns its threads: a share of the machine's cores, counted before pinning hides the other nodes'."""
    share = usable_threads() // sharers
    pin_to_node(node)
    return max(1, min(share, usable_threads()))
