"""The cores and memory that this process may use."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from foredraft.core.errors import ModelError

_OVERRIDE = "FOREDRAFT_SKIP_MEMORY_CHECK"
# Fewer threads than this do not fill a memory bus, so a second one on a core or a slow core helps.
_FEW_THREADS = 4
_PERFORMANCE_CAPACITY = 0.7  # Of the fastest core's. ARM's middle cores have more, its small less.


class Placement(NamedTuple):
    """Each is empty where the system's own choice is good."""

    cpus: list[int]  # For the workers.
    numa_nodes: list[int]  # To spread the weights over.


def usable_cores(root: Path = Path("/")) -> int:
    """The CPUs of the affinity mask, within the container's quota. Of a hybrid CPU, only the
    performance cores, unless they are few."""
    allowed = _allowed_cpus()
    physical = psutil.cpu_count(logical=False) or len(allowed)
    fast = _cores_of(root, _performance_cpus(root, allowed)) or _apple_performance_cores()
    cores = min(len(allowed), fast if fast >= _FEW_THREADS else max(physical, _FEW_THREADS))
    for group in _control_groups(root, "cpu"):
        limit = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(limit) == 2 and limit[0] > 0:
            cores = min(cores, math.ceil(limit[0] / limit[1]))
    return cores


def placement(threads: int, root: Path = Path("/")) -> Placement:
    """Threads keep to the performance cores if each can have one. Weights are spread over the NUMA
    nodes if the threads cannot all run on one."""
    allowed = _allowed_cpus()
    fast = _performance_cpus(root, allowed)
    nodes = {
        int(folder.name.removeprefix("node")): cores
        for folder in _glob(root / "sys/devices/system/node", "node[0-9]*")
        if (cores := _cores_of(root, _cpu_list(folder / "cpulist") & allowed))
    }
    spread = len(nodes) > 1 and threads > max(nodes.values())
    return Placement(
        sorted(fast) if threads <= _cores_of(root, fast) else [], sorted(nodes) if spread else []
    )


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


def _allowed_cpus() -> set[int]:
    with suppress(AttributeError, OSError):
        return set(os.sched_getaffinity(0))
    return set(range(os.cpu_count() or 1))


def _performance_cpus(root: Path, allowed: set[int]) -> set[int]:
    """Empty unless the allowed CPUs are of both kinds."""
    fast = _cpu_list(root / "sys/devices/cpu_core/cpus") & allowed  # Intel's.
    if not fast:
        capacities = {cpu: sum(_numbers(_cpu(root, cpu), "cpu_capacity")) for cpu in allowed}
        least = _PERFORMANCE_CAPACITY * max(capacities.values())
        fast = {cpu for cpu, capacity in capacities.items() if capacity >= least}
    return set() if fast == allowed else fast


def _apple_performance_cores() -> int:
    """0 on other systems."""
    count = ctypes.c_int(0)
    if sys.platform == "darwin":
        size, name = ctypes.c_size_t(ctypes.sizeof(count)), b"hw.perflevel0.physicalcpu"
        ctypes.CDLL(None).sysctlbyname(
            name, ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t(0)
        )
    return count.value


def _cores_of(root: Path, cpus: set[int]) -> int:
    siblings = "topology/thread_siblings_list"
    return len({min(_cpu_list(_cpu(root, cpu) / siblings), default=cpu) for cpu in cpus})


def _cpu(root: Path, number: int) -> Path:
    return root / f"sys/devices/system/cpu/cpu{number}"


def _cpu_list(file: Path) -> set[int]:
    """From the form "0-3,8". Empty if the file is missing or has another."""
    try:
        spans = [span.split("-") for span in file.read_text().split(",")]
        return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()


def _glob(folder: Path, pattern: str) -> list[Path]:
    try:
        return list(folder.glob(pattern))
    except OSError:
        return []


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
