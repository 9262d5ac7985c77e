"""How much more memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> int:
    """Bytes: the least that the machine, a container and `ulimit -v` allow."""
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().total - used.rss]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # there is no container, or it has no limit
            free.append(int(Path(path).read_text()) - used.rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(limit - used.vms)
    return max(0, min(free))
