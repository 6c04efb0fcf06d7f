"""Resolves GPU target rules to plain data. Nothing here needs a device, so the machine that builds has no say."""

from __future__ import annotations

from collections.abc import Mapping

from buildtc.artifacts.ptx import FIRST_DRIVER, LOWEST_PTX, capability, parse_version, spell
from buildtc.errors import BuildtcError, suggestion

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WARP = 32
_CUDA_THREADS = 256  # The most at which each thread may still have all 255 registers.
_CUDA_SHARED_BYTES = 48 * 1024  # What a kernel may declare statically, on every chip.
_ASYNC_COPY_SM, _ASYNC_COPY_PTX = (8, 0), (7, 0)

# For each precision, the deepest mma first: its depth, and the lowest chip and PTX version that have it.
_MMA = {"bfloat16": [(16, (8, 0), (7, 0))], "float16": [(16, (8, 0), (7, 0)), (8, (7, 5), (6, 5))]}

# How many threads keep the device busy: a large NVIDIA chip, and a phone's or a laptop's GPU.
# And what a launch costs there, in multiply-adds of one thread: about 3 microseconds in a CUDA graph, and 15.
_CUDA, _OPENCL = {"busy_threads": 32768, "launch_cost": 2000}, {"busy_threads": 1024, "launch_cost": 5000}


def resolve_ptx(attributes: Mapping[str, Any]) -> dict[str, Any]:
    sm = attributes["sm"]
    if sm not in LOWEST_PTX:
        raise BuildtcError(f"unknown sm {sm!r}. {suggestion(sm, list(LOWEST_PTX), 'known ones')}")
    lowest = LOWEST_PTX[sm]
    mmas = [(depth, ptx) for depth, chip, ptx in _MMA.get(attributes["precision"], ()) if capability(sm) >= chip]
    best = max([lowest, *(ptx for _, ptx in mmas)])
    version = best if attributes["ptx"] is None else parse_version(attributes["ptx"])
    if version < lowest or version not in FIRST_DRIVER:
        cause = "is too old for" if version < lowest else "cannot be generated for"
        raise BuildtcError(
            f"PTX {spell(version)} {cause} {sm}. The lowest version that works is {spell(lowest)}, "
            f"and the highest {spell(max(FIRST_DRIVER))}."
        )
    asynchronous = capability(sm) >= _ASYNC_COPY_SM and version >= _ASYNC_COPY_PTX
    mma = max((depth for depth, ptx in mmas if version >= ptx), default=0)
    return {
        "kind": "cuda",
        "codegen": {"sm": sm, "ptx": spell(version)},
        "machine": _device(attributes, _WARP, _CUDA_THREADS, _CUDA_SHARED_BYTES, _CUDA, asynchronous) | {"mma": mma},
        "cubin": attributes["cubin"],
    }


def resolve_opencl(attributes: Mapping[str, Any]) -> dict[str, Any]:
    threads, plane = attributes["max_work_group_size"], attributes["plane_size"]
    if "load_flow_only" in attributes["loads"].values() and threads < 2 * plane:
        raise BuildtcError(
            f"load_flow_only needs room for two planes of {plane}. Raise max_work_group_size to {2 * plane}."
        )
    return {
        "kind": "opencl",
        "codegen": {},
        "machine": _device(attributes, min(plane, threads), threads, attributes["local_memory"], _OPENCL, False),
        "max_image_size": attributes["max_image_size"],
        "device": attributes["device"],
        "options": attributes["options"],
    }


def _device(
    attributes: Mapping[str, Any],
    plane: int,
    threads: int,
    shared_bytes: int,
    size: Mapping[str, int],
    asynchronous: bool,
) -> dict[str, Any]:
    return {
        "plane": plane,
        "max_threads": threads,
        "shared_bytes": shared_bytes,
        **size,
        "asynchronous": asynchronous,
        "specialised": [attributes["loads"].get(operand) == "load_flow_only" for operand in ("lhs", "rhs")],
        "precision": attributes["precision"],
    }
