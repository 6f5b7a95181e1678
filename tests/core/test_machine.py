import ctypes
import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from foredraft.core.errors import ModelError
from foredraft.core.machine import free_memory, placement, require_memory, usable_cores

GB = 10**9


@pytest.fixture
def host(monkeypatch):
    """16 cores of two threads each, and 64 GB free."""
    host = SimpleNamespace(logical=32, physical=16, allowed=range(32))
    monkeypatch.setattr(os, "cpu_count", lambda: host.logical)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(host.allowed), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: host.physical)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    return host


@pytest.fixture
def container(host, tmp_path):
    def make(membership, files):
        files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
        for name, content in {"proc/self/cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("logical", "physical", "allowed", "cores"),
    [(32, 16, 32, 16), (32, 16, 3, 3), (4, 2, 4, 4), (2, 1, 2, 2), (8, None, 8, 8)],
)
def test_one_thread_runs_on_each_allowed_core(host, tmp_path, logical, physical, allowed, cores):
    host.logical, host.physical, host.allowed = logical, physical, range(allowed)
    assert usable_cores(tmp_path) == cores


def test_system_without_affinity_uses_every_core(host, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert usable_cores(tmp_path) == 16


def test_system_that_forbids_reading_the_affinity_uses_every_core(host, tmp_path, monkeypatch):
    def forbidden(pid):
        raise PermissionError

    monkeypatch.setattr(os, "sched_getaffinity", forbidden)
    assert (usable_cores(tmp_path), placement(16, tmp_path)) == (16, ([], []))


def devices(root, files, paired=0):
    """The first `paired` CPUs are two to a core."""
    for cpu in range(paired):
        files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu & ~1}-{cpu | 1}"
    for name, content in files.items():
        (root / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "sys/devices" / name).write_text(f"{content}\n")
    return root


@pytest.mark.parametrize(
    ("allowed", "cores", "cpus"),
    [
        (range(32), 8, range(16)),
        (range(8, 20), 4, range(8, 16)),
        (range(12, 24), 12, ()),  # Two performance cores are too few.
        (range(16, 32), 16, ()),
    ],
)
def test_hybrid_intel_cpu_uses_its_performance_cores(host, tmp_path, allowed, cores, cpus):
    host.physical, host.allowed = 24, allowed
    root = devices(tmp_path, {"cpu_core/cpus": "0-15"}, paired=16)
    assert usable_cores(root) == cores
    assert placement(cores, root).cpus == list(cpus)
    assert placement(cores + 1, root).cpus == []


@pytest.mark.parametrize(
    ("capacities", "cores", "cpus"),
    [([325] * 4 + [870] * 3 + [1024], 4, [4, 5, 6, 7]), ([1024] * 7 + [980], 8, [])],
)
def test_arm_cpu_leaves_out_its_small_cores(host, tmp_path, capacities, cores, cpus):
    host.logical, host.physical, host.allowed = 8, 8, range(8)
    files = {f"system/cpu/cpu{cpu}/cpu_capacity": each for cpu, each in enumerate(capacities)}
    root = devices(tmp_path, files)
    assert (usable_cores(root), placement(cores, root).cpus) == (cores, cpus)


@pytest.mark.parametrize(("fast", "cores"), [(12, 12), (2, 16), (None, 16)])
def test_mac_uses_its_performance_cores(host, tmp_path, monkeypatch, fast, cores):
    def sysctlbyname(name, value, *_):
        if fast and name == b"hw.perflevel0.physicalcpu":
            value.contents.value = fast

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("allowed", "threads", "nodes"),
    [(range(32), 16, [0, 2]), (range(32), 9, [0, 2]), (range(32), 8, []), (range(8), 16, [])],
)
def test_weights_are_spread_only_if_the_threads_need_several_nodes(
    host, tmp_path, allowed, threads, nodes
):
    host.allowed = allowed
    lists = {0: "0-7,16-23", 1: "", 2: "8-15,24-31", 3: "damaged"}
    files = {f"system/node/node{node}/cpulist": cpus for node, cpus in lists.items()}
    assert placement(threads, devices(tmp_path, files, paired=32)) == ([], nodes)


@pytest.mark.parametrize(
    ("quota", "cores"),
    [("200000 100000", 2), ("250000 100000", 3), ("1000 100000", 1), ("max 100000", 16), ("", 16)],
)
def test_version_2_quota_limits_the_cores(container, quota, cores):
    assert usable_cores(container("0::/", {"cpu.max": quota})) == cores


@pytest.mark.parametrize(("quota", "cores"), [(150000, 3), (-1, 16)])
def test_version_1_quota_holds_where_the_containers_group_is_the_mount(container, quota, cores):
    files = {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": 50000}
    assert usable_cores(container("5:memory:/x\n4:cpu,cpuacct:/docker/1f", files)) == cores


def test_tightest_limit_of_a_group_and_its_ancestors_holds(container):
    files = {"a/b/cpu.max": "8 1", "a/cpu.max": "5 1", "other/cpu.max": "1 1"}
    files |= {"a/b/memory.max": "max", "a/memory.max": 3 * GB, "a/memory.stat": f"anon {GB}"}
    root = container("0::/a/b", files)
    assert (usable_cores(root), free_memory(root)) == (5, 2 * GB)


def test_version_2_memory_in_use_counts_shared_memory_but_not_cached_files(container):
    usage = f"anon {GB}\nfile {5 * GB}\nshmem {2 * GB}"
    assert free_memory(container("0::/", {"memory.max": 8 * GB, "memory.stat": usage})) == 5 * GB


@pytest.mark.parametrize(("limit", "free"), [(8 * GB, 5 * GB), (GB, 0), (2**63 - 4096, 64 * GB)])
def test_version_1_limit_bounds_the_free_memory(container, limit, free):
    usage = f"rss 1\nshmem 1\ntotal_cache {4 * GB}\ntotal_rss {2 * GB}\ntotal_shmem {GB}"
    files = {"memory/memory.limit_in_bytes": limit, "memory/memory.stat": usage}
    assert free_memory(container("5:memory:/", files)) == free


def test_limit_holds_where_usage_is_not_reported(container):
    assert free_memory(container("0::/", {"memory.max": 2 * GB})) == 2 * GB


def test_too_little_memory_says_how_much_is_needed_and_the_cure(monkeypatch):
    monkeypatch.setattr("foredraft.core.machine.free_memory", lambda: 500_000_000)
    require_memory(500_000_000, "The model", "Free some.")
    with pytest.raises(ModelError, match=r"^The model needs 3\.42 GB .* 500\.0 MB .* Free some\. "):
        require_memory(3_420_000_000, "The model", "Free some.")


def test_the_refusal_can_be_overridden_for_what_the_user_asked_for(monkeypatch):
    monkeypatch.setattr("foredraft.core.machine.free_memory", lambda: GB)
    with pytest.raises(ModelError, match="set FOREDRAFT_SKIP_MEMORY_CHECK=1"):
        require_memory(2 * GB, "The model", "Free some.")
    monkeypatch.setenv("FOREDRAFT_SKIP_MEMORY_CHECK", "1")
    require_memory(2 * GB, "The model", "Free some.")
    with pytest.raises(ModelError, match=r"Free some\.$"):
        require_memory(2 * GB, "A draft that auto found", "Free some.", asked_for=False)
