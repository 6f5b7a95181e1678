"""The cores and memory that this process may use."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from foredraft.core.errors import ModelError

_OVERRIDE = "FOREDRAFT_SKIP_MEMORY_CHECK"


def usable_cores(root: Path = Path("/")) -> int:
    """The CPUs of the affinity mask, within the container's quota."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    # A second thread on a core adds no arithmetic, but helps a small machine fill its memory bus.
    cores = min(allowed, max(psutil.cpu_count(logical=False) or logical, 4))
    for group in _control_groups(root, "cpu"):
        limit = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(limit) == 2 and limit[0] > 0:
            cores = min(cores, math.ceil(limit[0] / limit[1]))
    return cores


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping or passing the container's limit."""
    free = int(psutil.virtual_memory().available)
    for group in _control_groups(root, "memory"):
        if limit := _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes"):
            free = min(free, limit[0] - _held_memory(group))
    return max(free, 0)


def release_freed_memory() -> None:
    """Gives the system what glibc's allocator would otherwise keep for later."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def checks_memory() -> bool:
    return os.environ.get(_OVERRIDE, "") in ("", "0")


def require_memory(size: int, what: str, cure: str, asked_for: bool = True) -> None:
    """The user can override the refusal, but only of what they have asked for."""
    if size > (free := free_memory()) and (checks_memory() or not asked_for):
        override = f" To try all the same, set {_OVERRIDE}=1." if asked_for else ""
        raise ModelError(
            f"{what} needs {in_units(size)} of memory, but only {in_units(free)} is free. "
            f"{cure}{override}"
        )


def in_units(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's group and its ancestors, in version 2's tree and in version 1's."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(name.lstrip("/"))
                yield from (mount / part for part in (group, *group.parents))


def _held_memory(group: Path) -> int:
    """Leaves out cached files, which the kernel gives up on demand."""
    try:
        words = (group / "memory.stat").read_text().split()
    except OSError:
        return 0
    usage = dict(zip(words[::2], words[1::2], strict=False))
    kinds = ("anon", "shmem") if "anon" in usage else ("total_rss", "total_shmem")
    return sum(int(usage.get(kind, 0)) for kind in kinds)


def _numbers(group: Path, *files: str) -> list[int]:
    """Empty if a file is missing or says "max"."""
    try:
        return [int(word) for file in files for word in (group / file).read_text().split()]
    except (OSError, ValueError):
        return []
