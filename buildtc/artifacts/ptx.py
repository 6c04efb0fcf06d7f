"""NVIDIA's rules for which PTX version suits which chip and which driver."""

from __future__ import annotations

Version = tuple[int, int]

# The lowest PTX version that knows each target.
LOWEST_PTX: dict[str, Version] = {
    "sm_50": (4, 0),
    "sm_52": (4, 1),
    "sm_53": (4, 2),
    "sm_60": (5, 0),
    "sm_61": (5, 0),
    "sm_62": (5, 0),
    "sm_70": (6, 0),
    "sm_72": (6, 1),
    "sm_75": (6, 3),
    "sm_80": (7, 0),
    "sm_86": (7, 1),
    "sm_87": (7, 4),
    "sm_88": (9, 0),
    "sm_89": (7, 8),
    "sm_90": (7, 8),
    "sm_90a": (8, 0),
    "sm_100": (8, 6),
    "sm_100a": (8, 6),
    "sm_100f": (8, 8),
    "sm_103": (8, 8),
    "sm_103a": (8, 8),
    "sm_103f": (8, 8),
    "sm_110": (9, 0),
    "sm_110a": (9, 0),
    "sm_110f": (9, 0),
    "sm_120": (8, 7),
    "sm_120a": (8, 7),
    "sm_120f": (8, 8),
    "sm_121": (8, 8),
    "sm_121a": (8, 8),
    "sm_121f": (8, 8),
}

# Every PTX version that can be emitted, and the first CUDA driver that takes it, as cuDriverGetVersion counts.
FIRST_DRIVER: dict[Version, int] = {
    (4, 0): 6000,
    (4, 1): 6050,
    (4, 2): 7000,
    (4, 3): 7050,
    (5, 0): 8000,
    (6, 0): 9000,
    (6, 1): 9010,
    (6, 2): 9020,
    **{(6, 3 + minor): 10000 + 10 * minor for minor in range(3)},
    **{(7, minor): 11000 + 10 * minor for minor in range(9)},
    **{(8, minor): 12000 + 10 * minor for minor in range(6)},
    (8, 6): 12070,
    (8, 7): 12080,
    (8, 8): 12090,
    (9, 0): 13000,
}


def parse_version(text: str) -> Version:
    major, _, minor = text.partition(".")
    return int(major), int(minor)


def spell(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def capability(sm: str) -> Version:
    """`sm_90a` is compute capability (9, 0)."""
    return divmod(int(sm.removeprefix("sm_").rstrip("af")), 10)


def cubin_runs_on(sm: str, chip: Version) -> bool:
    built = capability(sm)
    return chip == built if sm.endswith("a") else chip[0] == built[0] and chip >= built


def ptx_runs_on(sm: str, chip: Version) -> bool:
    """Plain PTX runs on later chips, an `a` target on that chip only, and an `f` target within its family."""
    return cubin_runs_on(sm, chip) if sm.endswith(("a", "f")) else chip >= capability(sm)
