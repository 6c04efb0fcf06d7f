"""OpenCL devices: finding one, checking a graph against its limits, and building programs for it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from buildtc.runtime.backend import Unfit
from buildtc.runtime.launches import Launch, Storage

_PIXEL_BYTES = 16


def bindings() -> Any:
    try:
        import pyopencl
    except ImportError:
        raise Unfit("needs pyopencl. Install buildtc's `opencl` extra.") from None
    return pyopencl


def devices() -> list[Any]:
    """Of every platform, with GPUs first. A device's number is its place in this list."""
    cl, found = bindings(), []
    with suppress(cl.Error):  # Having no platform, or no device on one, is an error to OpenCL.
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    if not found:
        raise Unfit("needs an OpenCL device, and there is none. Install a driver, such as pocl-opencl-icd.")
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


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
        ("local memory of", max(launch.shared_bytes for launch in launches), device.local_mem_size, "local_memory"),
    ]
    if images:
        limits.append(("an image height of", max(h for h, _ in images), device.image2d_max_height, "max_image_size"))
        limits.append(("an image width of", max(w for _, w in images), device.image2d_max_width, "max_image_size"))
    for what, needed, limit, attribute in limits:
        if needed > limit:
            raise Unfit(f"needs {what} {needed}, and {device.name} allows {limit}. Build with {attribute} = {limit}.")
    sizes = [block.image[0] * block.image[1] * _PIXEL_BYTES if block.image else block.size for block in storage]
    if max(sizes) > device.max_mem_alloc_size or sum(sizes) > device.global_mem_size:
        raise Unfit(
            f"needs {sum(sizes)} bytes, {max(sizes)} of them in one piece, and {device.name} allows "
            f"{device.global_mem_size} and {device.max_mem_alloc_size}. Build it for smaller sizes."
        )


def build(context: Any, code: str | bytes, options: str) -> Any:
    """A program from source or from a binary. Raises Unfit if the driver rejects it."""
    cl, (device,) = bindings(), context.devices
    try:
        # pyopencl's own `Program.build` adds options from the environment, and a cache of its own.
        program = (
            cl._cl._Program(context, code) if isinstance(code, str) else cl._cl._Program(context, [device], [code])
        )
        with warnings.catch_warnings(action="ignore"):
            program._build(options=f"-cl-std=CL1.2 {options}".encode(), devices=[device])
    except cl.Error as error:
        raise Unfit(f"does not compile on {device.name}: {str(error)[:2000]}") from None
    return program


def binary_of(program: Any) -> bytes:
    return bytes(program.get_info(bindings().program_info.BINARIES)[0])
