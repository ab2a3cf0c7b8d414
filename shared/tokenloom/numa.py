"""Which NUMA nodes this process may run on, and keeping it to one of them."""

import os
from pathlib import Path

from tokenloom.errors import StartupError

_NODES = Path("/sys/devices/system/node")


def usable_nodes(folder: Path = _NODES) -> dict[int, set[int]]:
    """Each node's CPUs, as far as affinity allows them. A node with none is left out."""
    nodes = {}
    for path in folder.glob("node*/cpulist"):
        runs = [run.split("-") for run in path.read_text().strip().split(",") if run]
        if cpus := {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)} & os.sched_getaffinity(0):
            nodes[int(path.parent.name.removeprefix("node"))] = cpus
    if not nodes:
        raise StartupError(f"workers cannot be pinned, since {folder} lists no NUMA node that this process may use")
    return dict(sorted(nodes.items()))


def deal_workers(count: int, folder: Path = _NODES) -> list[int]:
    """A node for each worker."""
    nodes = [*usable_nodes(folder)]
    if count % len(nodes):
        raise StartupError(
            f"--pin-workers needs --workers to be a multiple of the {len(nodes)} NUMA nodes, not {count}"
        )
    return [nodes[index % len(nodes)] for index in range(count)]


def pin_to_node(node: int, folder: Path = _NODES) -> None:
    """Later threads and child processes inherit it, and the memory that they touch first comes from that node."""
    if node not in (nodes := usable_nodes(folder)):
        raise StartupError(f"--numa-node is {node}, but this process may use only {', '.join(map(str, nodes))}")
    os.sched_setaffinity(0, nodes[node])
