"""The machine's own memory: how much is free, how much we have used, and how it is handed out."""

import ctypes
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path


def _field(path: str, name: str) -> int | None:
    with suppress(OSError):
        if match := re.search(rf"^{name}:?\s+(\d+)", Path(path).read_text(), re.M):
            return int(match[1])
    return None


def free_memory() -> int:
    """Bytes that could be had without swapping, within a container's limit. Off Linux, all that are installed."""
    available = _field("/proc/meminfo", "MemAvailable")
    free = 1024 * available if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # the limit reads "max" where there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - (_field("/sys/fs/cgroup/memory.stat", "anon") or 0))
    return free


def peak_resident() -> int:
    if kilobytes := _field("/proc/self/status", "VmHWM"):  # getrusage would count the parent's peak too
        return 1024 * kilobytes
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def cached_share() -> float:
    """Of all that this process has read from files, the share that did not come from a disk. Linux only."""
    return max(0, 1 - (_field("/proc/self/io", "read_bytes") or 0) / (_field("/proc/self/io", "rchar") or 1))


def share(nbytes: int) -> int:
    """What the ranks of this node need together, if each needs nbytes."""
    return nbytes * int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def reuse_freed_memory() -> None:
    """Makes glibc keep what PyTorch frees, as CUDA's caching allocator does. It affects the whole process.

    By default each large tensor is mapped afresh, and the page faults of writing it cost more than the writing.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
