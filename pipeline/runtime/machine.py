"""What this machine, or its container, lets the process use."""

import math
import os
from pathlib import Path


def usable_cpus(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The CPUs that this process may use: its affinity, less what a container's quota denies."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    allowed = [cpus or 1]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (cgroups / controllers / level for level in (own, *own.parents)):
            # Version 2 keeps quota and period in one file, version 1 in two.
            files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
            words = [word for file in files if file.exists() for word in file.read_text().split()]
            if words and words[0] not in ("max", "-1"):
                allowed.append(math.ceil(int(words[0]) / int(words[1])))
    return min(allowed)
