"""OpenCL devices: finding one, and checking a graph against its limits."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from math import prod
from typing import Any

from buildtc.runtime.backend import Unfit
from buildtc.runtime.launches import Launch, Storage


def bindings() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise Unfit("needs pyopencl. Install buildtc's `opencl` extra.") from None
    return pyopencl


@cache
def _first_user() -> int:
    return os.getpid()


def devices() -> list[Any]:
    """Of every platform, with GPUs first. A device's number is its place in this list."""
    cl, found = bindings(), []
    if _first_user() != os.getpid():  # The driver's threads are gone, and a call could wait for them for ever.
        raise Unfit("needs OpenCL, which does not survive a fork. Start the process with spawn.")
    with suppress(cl.Error):  # Having no platform, or no device on one, is an error to OpenCL.
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    if not found:
        raise Unfit("needs an OpenCL device, and there is none. Install a driver, such as pocl-opencl-icd.")
    # A simulator claims to be a CPU and a GPU at once, and goes last.
    ranks = {cl.device_type.GPU: 0, cl.device_type.GPU | cl.device_type.CPU: 2}
    return sorted(found, key=lambda device: ranks.get(device.type & (cl.device_type.GPU | cl.device_type.CPU), 1))


def identity(device: Any) -> dict[str, str]:
    """All that a program binary is tied to, but the options."""
    platform = f"{device.platform.name} {device.platform.version}"
    return {"platform": platform, "name": device.name, "driver": f"{device.driver_version} {device.version}"}


def check_limits(device: Any, storage: Sequence[Storage], launches: Sequence[Launch]) -> None:
    images = [block.image for block in storage if block.image]
    if images and not device.image_support:
        raise Unfit(f"keeps tensors in images, which {device.name} lacks. Build it with no scope policy.")
    threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
    limits = [
        ("work-groups of", max(launch.threads for launch in launches), threads, "max_work_group_size"),
        (
            "local memory of",
            max(launch.shared_bytes for launch in launches),
            device.local_mem_size,
            "local_memory",
        ),
    ]
    if images:
        limits.append(("an image height of", max(h for h, _ in images), device.image2d_max_height, "max_image_size"))
        limits.append(("an image width of", max(w for _, w in images), device.image2d_max_width, "max_image_size"))
    for what, needed, limit, attribute in limits:
        if needed > limit:
            raise Unfit(f"needs {what} {needed}, and {device.name} allows {limit}. Build with {attribute} = {limit}.")
    sizes = [prod(block.image) * block.pixel_bytes if block.image else block.size for block in storage]
    if max(sizes) > device.max_mem_alloc_size or sum(sizes) > device.global_mem_size:
        raise Unfit(
            f"needs {sum(sizes)} bytes, {max(sizes)} of them in one piece, and {device.name} allows "
            f"{device.global_mem_size} and {device.max_mem_alloc_size}. Build it for smaller sizes."
        )
