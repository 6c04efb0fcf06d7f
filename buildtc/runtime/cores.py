"""How many threads a model should use: the physical cores that affinity and the cgroup's quota allow."""

from __future__ import annotations

import os


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def usable_cores(system: str = "/") -> int:
    """`system` is the folder that holds /sys and /proc."""
    topology = system + "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({tuple(_words(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})]
    for line in _words(system + "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        parts = group.split("/")
        for depth in range(len(parts)):  # Any group above ours can hold the quota.
            folder = f"{system}sys/fs/cgroup/{controllers}{'/'.join(parts[: depth + 1])}/cpu"
            quota = _words(f"{folder}.max") or _words(f"{folder}.cfs_quota_us") + _words(f"{folder}.cfs_period_us")
            if len(quota) == 2 and quota[0].isdecimal():
                limits.append(int(quota[0]) // int(quota[1]))
    return max(1, min(limits))
