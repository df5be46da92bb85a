import math
import os

from stanchion.backends.host import available_cores, available_memory, last_level_cache

GIB = 2**30


def machine(root, files):
    for name, text in {"proc/meminfo": f"MemAvailable: {64 * 2**20} kB", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


def test_without_limits_the_whole_machine_counts(tmp_path):
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}
    assert available_memory(machine(tmp_path, files)) == 64 * GIB


def test_a_limit_on_a_parent_group_counts_and_cached_files_are_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/container",
        "sys/fs/cgroup/pod/container/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/memory.current": 5 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon {3 * GIB}\nactive_file {GIB}\ninactive_file {GIB}",
    }
    assert available_memory(machine(tmp_path, files)) == 5 * GIB


def test_version_1_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    files = {
        "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300_000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100_000,
    }
    root = machine(tmp_path, files)
    assert (available_memory(root), available_cores(root)) == (GIB, 3)


def test_threads_follow_affinity_physical_cores_and_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 4, 5})
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    files |= {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}
    assert available_cores(machine(tmp_path, files)) == 3
    assert available_cores(machine(tmp_path, {"sys/fs/cgroup/cpu.max": "20000 100000"})) == 1


def test_each_last_level_cache_of_its_cpus_counts_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    assert last_level_cache(tmp_path) == math.inf
    files = {}
    for cpu, sharers in enumerate(["0-1", "0-1", "2-3", "2-3", "4"]):
        cache = f"sys/devices/system/cpu/cpu{cpu}/cache/index3"
        files |= {f"{cache}/shared_cpu_list": f"{sharers}\n", f"{cache}/size": "32768K\n"}
    assert last_level_cache(machine(tmp_path, files)) == 64 * 2**20
