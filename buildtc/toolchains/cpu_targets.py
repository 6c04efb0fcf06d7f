"""The table of CPU targets. A target resolves to plain data, which is what keys hash and kernels see.

This module is on the path of a build with nothing to do, so it asks Linux about the host, and not LLVM.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from buildtc.artifacts.cpu_abi import X86_FEATURES
from buildtc.errors import BuildtcError, suggestion

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

TRIPLE = "x86_64-linux-gnu"
_KIB = 1024

# The last of X86_FEATURES that a level uses, its float32 lanes, and its vector registers.
_LEVELS = {1: (None, 4, 16), 2: ("sse4.2", 4, 16), 3: ("avx2", 8, 16), 4: ("avx512vl", 16, 32)}

# Level, and KiB of L1 data and L2 cache per core.
_CPUS = {
    "x86-64": (1, 32, 256),
    "x86-64-v2": (2, 32, 256),
    "x86-64-v3": (3, 32, 512),
    "x86-64-v4": (4, 32, 1024),
    "nehalem": (2, 32, 256),
    "haswell": (3, 32, 256),
    "broadwell": (3, 32, 256),
    "skylake": (3, 32, 256),
    "alderlake": (3, 48, 1280),
    "raptorlake": (3, 48, 2048),
    "skylake-avx512": (4, 32, 1024),
    "cascadelake": (4, 32, 1024),
    "icelake-server": (4, 48, 1280),
    "sapphirerapids": (4, 48, 2048),
    "emeraldrapids": (4, 48, 2048),
    "graniterapids": (4, 48, 2048),
    "znver1": (3, 32, 512),
    "znver2": (3, 32, 512),
    "znver3": (3, 32, 512),
    "znver4": (4, 32, 1024),
    "znver5": (4, 48, 1024),
}


def resolve_cpu(attributes: Mapping[str, Any]) -> dict[str, Any]:
    cpu, triple = attributes["cpu"], attributes["triple"]
    if triple not in (None, TRIPLE, "x86_64-unknown-linux-gnu"):
        raise BuildtcError(f"triple {triple!r} is not supported. Use {TRIPLE!r}, or leave it out.")
    if cpu != "host" and cpu not in _CPUS:
        raise BuildtcError(f"unknown cpu {cpu!r}. {suggestion(cpu, ['host', *_CPUS], 'known CPUs')}")
    level, l1, l2 = _host() if cpu == "host" else _CPUS[cpu]
    _, lanes, registers = _LEVELS[level]
    return {
        "kind": "cpu",
        "codegen": {"triple": TRIPLE, "features": [feature[0] for feature in _features(level)]},
        "machine": {"lanes": lanes, "registers": registers, "l1_bytes": l1 * _KIB, "l2_bytes": l2 * _KIB},
    }


def _features(level: int) -> tuple[tuple[str, str, int, int, int], ...]:
    return X86_FEATURES[: [None, *(feature[0] for feature in X86_FEATURES)].index(_LEVELS[level][0])]


def _host() -> tuple[int, int, int]:
    if os.uname().machine != "x86_64":
        raise BuildtcError(
            f"this machine is {os.uname().machine}, and buildtc generates x86-64 code only. "
            'Name the CPU that will run the model, as in cpu = "x86-64-v3".'
        )
    with open("/proc/cpuinfo", "rb") as lines:
        flags = set(next(line for line in lines if line.startswith(b"flags")).decode().split())
    level = max(level for level in _LEVELS if all(feature[1] in flags for feature in _features(level)))
    _, l1, l2 = _CPUS[f"x86-64-v{max(level, 2)}"]
    return level, _cache_kib(0) or l1, _cache_kib(2) or l2


def _cache_kib(index: int) -> int | None:
    """None where a container or a hypervisor hides the caches."""
    try:
        with open(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size", "rb") as file:
            return int(file.read().rstrip(b"K\n"))
    except (OSError, ValueError):
        return None
