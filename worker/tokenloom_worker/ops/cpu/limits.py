"""Which CPU this is, and how many cores and how much memory the process may really use, inside a container too."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def cpu_name() -> str:
    found = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)", _read(_ROOT / "proc/cpuinfo")))
    if len(found) < 3:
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


def free_memory(colocated: int, root: Path = _ROOT, sharers: int = 1) -> int:
    """What is free, but no more than is left of an equal share among `colocated` processes.

    `sharers` of them map the same files, and are each charged their part of those.
    """
    total, available, resident = _machine_memory(root, sharers)
    totals, free = [total], [available]
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdecimal() and used.isdecimal():
            stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            # Cached files count as used, but the kernel drops them before it kills anyone.
            files = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))
            totals.append(int(limit))
            free.append(int(limit) - int(used) + files)
    return max(0, min(*free, min(totals) // colocated - resident))


def _machine_memory(root: Path, sharers: int) -> tuple[int, int, int]:
    """Its total, what is available, and what this process holds."""
    report = _read(root / "proc/meminfo") + "\n" + _read(root / "proc/self/status")
    if sizes := {name: int(size) << 10 for name, size in re.findall(r"(?m)^(\w+):\s+(\d+) kB", report)}:
        return (
            sizes["MemTotal"],
            sizes["MemAvailable"],
            sizes["VmRSS"] - sizes.get("RssFile", 0) * (sharers - 1) // sharers,
        )
    import psutil  # Linux does without it, so that a bare checkout runs

    machine = psutil.virtual_memory()
    return machine.total, machine.available, psutil.Process().memory_info().rss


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
