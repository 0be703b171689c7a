"""How much memory this process may use, and how much it does."""

import os
from pathlib import Path

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory_limit() -> int:
    """The machine's memory in bytes, or its container's if that is less."""
    limits = (Path(file).read_text().strip() for file in _CONTAINER_LIMITS if Path(file).exists())
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def own_memory() -> int:
    """This process's resident bytes on Linux, without the files that it maps."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
