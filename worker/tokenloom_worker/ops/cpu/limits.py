"""Which CPU this is, and how many cores and how much memory the process may really use, inside a container too."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
MARGIN = 0.05  # of the free memory, since others' use varies


def cpu_name() -> str:
    found = dict(re.findall(r"(?m)^(\w[\w ]*?)\s*: (.*)", _read(_ROOT / "proc/cpuinfo")))
    if found.keys() >= {"CPU implementer", "CPU part"}:
        return "Arm (implementer {CPU implementer}, part {CPU part})".format_map(found)
    if not found.keys() >= {"model name", "cpu family", "model"}:
        return platform.machine()
    return "{model name} (family {cpu family}, model {model})".format_map(found)


def usable_threads(root: Path = _ROOT) -> int:
    """One for each physical core that affinity allows, and no more than the cgroup's quota pays for."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = root / "sys/devices/system/cpu"
    limits: list[float] = [len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})]
    for folder in _cgroups(root, "cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            limits.append(int(quota) / int(period))
    # Rounded down: threads that overdraw the quota are all stopped for the rest of the period.
    return max(1, math.floor(min(limits)))


def total_memory(root: Path = _ROOT) -> int:
    return min(total for total, _ in _memory_limits(root))


def resident_memory() -> int:
    return _process_memory(_ROOT)[0]


def free_memory(colocated: int, fraction: float = 1.0, root: Path = _ROOT, sharers: int = 1) -> int:
    """What is free, but no more than is left of `fraction` of an equal share among `colocated` processes.

    `sharers` of them map the same files, and are each charged their part of those.
    """
    (resident, mapped), (totals, free) = _process_memory(root), zip(*_memory_limits(root), strict=True)
    own = resident - mapped * (sharers - 1) // sharers
    # Mapped weights count as free, but taking their pages would have every step read the disk.
    return max(0, int(min((1 - MARGIN) * (min(free) - mapped), fraction * min(totals) / colocated - own)))


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The size of the machine and of each cgroup, and what is available in it."""
    if sizes := _sizes(root / "proc/meminfo"):
        yield sizes["MemTotal"], sizes["MemAvailable"]
    else:
        import psutil  # Linux does without it, so that a bare checkout runs

        yield psutil.virtual_memory().total, psutil.virtual_memory().available
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            # Cached files count as used, but the kernel drops them before it kills anyone.
            files = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))
            yield int(limit), int(limit) - int(used) + files


def _process_memory(root: Path) -> tuple[int, int]:
    """What this process holds, and how much of that is mapped from files."""
    if sizes := _sizes(root / "proc/self/status"):
        return sizes["VmRSS"], sizes.get("RssFile", 0)
    import psutil

    return psutil.Process().memory_info().rss, 0


def _sizes(path: Path) -> dict[str, int]:
    return {name: int(size) << 10 for name, size in re.findall(r"(?m)^(\w+):\s+(\d+) kB", _read(path))}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in versions 1 and 2. Some may not be mounted."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            inner = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (inner, *inner.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
