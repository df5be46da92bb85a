"""The memory and cores that this process may really use, inside any cgroup limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")

# Of the memory left after loading. A host runs other things too, which a GPU does not.
CACHE_SHARE = 0.5


def available_memory(root: Path = ROOT) -> int:
    meminfo = _table(root / "proc/meminfo")
    if "MemAvailable:" in meminfo:
        available = meminfo["MemAvailable:"] * 1024
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _numbers(group / limit_file), _numbers(group / usage_file)
            if limit and usage:
                # Usage counts cached files, the checkpoint among them, which the kernel can drop.
                stat = _table(group / "memory.stat")
                files = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                available = min(available, limit[0] - usage[0] + files)
    return max(0, available)


def available_cores(root: Path = ROOT) -> int:
    """Physical cores: a second thread on one core adds no arithmetic."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = root / "sys/devices/system/cpu"
    cpus = os.sched_getaffinity(0)
    cores = len({_text(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in cpus})
    for group in _cgroups(root, "cpu"):
        share = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(share) == 2:
            cores = min(cores, max(1, math.floor(share[0] / share[1] + 0.5)))
    return cores


def last_level_cache(root: Path = ROOT) -> float:
    """The bytes of third-level cache that its CPUs have together. Infinite if that is not known."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    caches = (root / f"sys/devices/system/cpu/cpu{n}/cache/index3" for n in cpus)
    sizes = {_text(cache / "shared_cpu_list"): _text(cache / "size") for cache in caches}
    return 1024 * sum(int(size.rstrip("K\n") or 0) for size in sizes.values()) or math.inf


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and each one above it, under cgroups version 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which mean no limit."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1}
