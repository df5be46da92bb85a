"""Keeps the threads of CPU ranks out of each other's way."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stanchion.types.worker import Rank

TOPOLOGY = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


def settle_on_cores(rank: Rank, threads: int) -> None:
    """For this process's threads and those that they start. It needs Linux, and is optional."""
    with contextlib.suppress(AttributeError, OSError):
        cores = defaultdict(list)
        for cpu in sorted(os.sched_getaffinity(0)):
            cores[Path(TOPOLOGY.format(cpu)).read_text()].append(cpu)
        # Ranks wake each other all the time, and Linux tends to put them on one core for that.
        if cpus := own_cpus(list(cores.values()), rank, threads):
            for thread in Path("/proc/self/task").iterdir():
                os.sched_setaffinity(int(thread.name), cpus)
    with contextlib.suppress(AttributeError, OSError):
        # gloo's socket thread spins on a lock. If it could preempt the holder when it wakes, as
        # it can under the default policy, a whole time slice would be lost.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def own_cpus(cores: Sequence[Sequence[int]], rank: Rank, threads: int) -> list[int]:
    """From each core's logical CPUs. There are none if the ranks have to share cores."""
    each = len(cores) // rank.host_ranks
    own = cores[rank.host_index * each :][:each] if threads <= each else []
    return [cpu for core in own for cpu in core]
