"""The table of CPU targets. A target resolves to plain data, which is what keys hash and kernels see.

This module is on the path of a build with nothing to do, so it asks Linux about the host, and not LLVM.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache

from buildtc.artifacts.cpu_abi import BFLOAT16_FEATURE, X86_FEATURES
from buildtc.errors import BuildtcError, suggestion

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_X86, _ARM = "x86_64", "aarch64"
_TRIPLES = {f"{name}{vendor}-linux-gnu": name for name in (_X86, _ARM) for vendor in ("", "-unknown")}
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
_WITH_BFLOAT16 = ("sapphirerapids", "emeraldrapids", "graniterapids", "znver4", "znver5")

# KiB of L1 data and L2 cache per core. All get the same instructions: Armv8.0 with NEON.
_ARM_CPUS = {
    "generic": (32, 256),
    "cortex-a53": (32, 128),
    "cortex-a55": (32, 128),
    "cortex-a57": (32, 512),
    "cortex-a72": (32, 256),
    "cortex-a73": (64, 256),
    "cortex-a75": (64, 256),
    "cortex-a76": (64, 512),
    "cortex-a77": (64, 512),
    "cortex-a78": (64, 512),
    "cortex-a78ae": (64, 256),
    "cortex-a510": (32, 128),
    "cortex-a520": (32, 128),
    "cortex-a710": (32, 512),
    "cortex-a715": (32, 512),
    "cortex-a720": (32, 512),
    "cortex-x1": (64, 1024),
    "cortex-x2": (64, 1024),
    "cortex-x3": (64, 1024),
    "cortex-x4": (64, 2048),
    "neoverse-n1": (64, 1024),
    "neoverse-n2": (64, 1024),
    "neoverse-v1": (64, 1024),
    "neoverse-v2": (64, 1024),
    "ampere1": (64, 2048),
    "apple-m1": (128, 3072),
    "apple-m2": (128, 4096),
    "apple-m3": (128, 4096),
    "apple-m4": (128, 4096),
}
_NEON_LANES, _NEON_REGISTERS = 4, 32
_BASELINES = {_X86: "x86-64", _ARM: "generic"}


def resolve_cpu(attributes: Mapping[str, Any]) -> dict[str, Any]:
    cpu, precision, pairs = attributes["cpu"], attributes.get("precision"), False
    architecture = _architecture(cpu, attributes["triple"])
    if cpu == "host" and architecture != os.uname().machine:
        cpu = _BASELINES[architecture]
    if architecture == _ARM:
        (l1, l2), features = _ARM_CPUS.get(cpu, _ARM_CPUS["generic"]), []
        lanes, registers = _NEON_LANES, _NEON_REGISTERS
    else:
        level, l1, l2 = _CPUS[_host_level() if cpu == "host" else cpu]
        (_, lanes, registers), features = _LEVELS[level], [feature[0] for feature in _features(level)]
        has_pairs = "avx512_bf16" in _host_flags() if cpu == "host" else cpu in _WITH_BFLOAT16
        pairs = precision == "bfloat16" and has_pairs and "avx512vl" in features
        features += [BFLOAT16_FEATURE] * pairs
        if precision == "float16" and "f16c" not in features:  # Widening each weight by hand would be far slower.
            precision = None
    if cpu == "host":
        l1, l2 = _cache_kib(0) or l1, _cache_kib(2) or l2
    return {
        "kind": "cpu",
        "codegen": {"triple": f"{architecture}-linux-gnu", "features": features},
        "machine": {
            **{"lanes": lanes, "registers": registers, "l1_bytes": l1 * _KIB, "l2_bytes": l2 * _KIB},
            **{"precision": precision, "pairs": pairs},
        },
    }


def _architecture(cpu: str, triple: str | None) -> str:
    """Either attribute settles it, and with neither it is this machine's."""
    if triple is not None and triple not in _TRIPLES:
        raise BuildtcError(f'triple {triple!r} is not supported. Use "x86_64-linux-gnu" or "aarch64-linux-gnu".')
    known = {**dict.fromkeys(_CPUS, _X86), **dict.fromkeys(_ARM_CPUS, _ARM)}
    if cpu != "host" and cpu not in known:
        names = [name for name, owner in known.items() if triple is None or owner == _TRIPLES[triple]]
        raise BuildtcError(f"unknown cpu {cpu!r}. {suggestion(cpu, ['host', *names], 'known CPUs')}")
    architecture = known.get(cpu) or _TRIPLES.get(triple or "") or os.uname().machine
    if triple is not None and _TRIPLES[triple] != architecture:
        raise BuildtcError(f"cpu {cpu!r} is {architecture}, but the triple is {triple!r}. Change one, or omit triple.")
    if architecture not in _BASELINES:
        raise BuildtcError(
            f"this machine is {architecture}, and buildtc generates x86-64 and aarch64 code only. "
            'Name the CPU that will run the model, as in cpu = "x86-64-v3".'
        )
    return architecture


def _features(level: int) -> tuple[tuple[str, str, int, int, int, int], ...]:
    return X86_FEATURES[: [None, *(feature[0] for feature in X86_FEATURES)].index(_LEVELS[level][0])]


@cache
def _host_flags() -> set[str]:
    with open("/proc/cpuinfo", "rb") as lines:
        return set(next(line for line in lines if line.startswith(b"flags")).decode().split())


def _host_level() -> str:
    level = max(level for level in _LEVELS if all(feature[1] in _host_flags() for feature in _features(level)))
    return f"x86-64-v{level}".removesuffix("-v1")


@cache
def _cache_kib(index: int) -> int | None:
    """None where a container or a hypervisor hides the caches."""
    try:
        with open(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size", "rb") as file:
            return int(file.read().rstrip(b"K\n"))
    except (OSError, ValueError):
        return None
