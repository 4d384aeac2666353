"""What this machine, or its container, lets the process use."""

import math
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cpus(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The CPUs that this process may use: its affinity, less what a container's quota denies."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Version 2 keeps quota and period in one file, version 1 in two.
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    quotas = _limits("cpu", names, cgroups, membership)
    return min([cpus or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The bytes that this process may use: the host's memory, or a container's limit."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    # Past memory.high a process is not killed, but slowed almost to a halt.
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        sizes += [size for [size] in _limits("memory", (name,), cgroups, membership)]
    return min(sizes)


def _limits(
    controller: str, names: tuple[str, ...], cgroups: Path, membership: Path
) -> Iterator[list[int]]:
    """The numbers in those files, for each group around this process that sets a limit."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (cgroups / controllers / level for level in (own, *own.parents)):
            files = [folder / name for name in names]
            words = [word for file in files if file.exists() for word in file.read_text().split()]
            if words and words[0] not in ("max", "-1"):
                yield list(map(int, words))
