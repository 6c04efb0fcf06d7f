"""`buildtc devices`: what this machine can run, as lines for a BUILD file."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator

from buildtc.artifacts.ptx import FIRST_DRIVER, LOWEST_PTX, capability, spell
from buildtc.errors import BuildtcError
from buildtc.runtime import cuda_driver, opencl_device
from buildtc.runtime.backend import Unfit
from buildtc.runtime.cores import usable_cores
from buildtc.toolchains.cpu_targets import resolve_cpu


def devices_command(args: Namespace) -> None:
    for kind, lines in (("CPU", _cpu()), ("CUDA", _cuda()), ("OpenCL", _opencl())):
        try:
            for line in lines:
                print(line)
        except (Unfit, BuildtcError) as reason:
            print(f"# {kind}: {reason}")


def _cpu() -> Iterator[str]:
    machine = resolve_cpu({"cpu": "host", "triple": None})["machine"]
    yield f"# CPU: {usable_cores()} cores, {machine['lanes'] * 32}-bit vectors"
    yield 'cpu_target(name = "host")'


def _cuda() -> Iterator[str]:
    """The latest plain target that both the chip and the driver take."""
    for device in cuda_driver.devices():
        yield f"# {device}"
        known = [sm for sm, ptx in LOWEST_PTX.items() if sm[-1].isdigit() and FIRST_DRIVER[ptx] <= device.driver]
        if sm := max((sm for sm in known if capability(sm) <= device.chip), key=capability, default=None):
            yield f'ptx_target(name = "cuda{device.number}", sm = "{sm}", ptx = "{spell(LOWEST_PTX[sm])}")'
        else:
            yield f"# It is older than {min(LOWEST_PTX, key=capability)}, the first chip that buildtc compiles for."


def _opencl() -> Iterator[str]:
    for number, device in enumerate(opencl_device.devices()):
        attributes = {
            "name": f"opencl{number}",
            "device": device.name,
            "max_work_group_size": min(device.max_work_group_size, device.max_work_item_sizes[0]),
            "local_memory": device.local_mem_size,
        }
        if device.image_support:
            attributes["max_image_size"] = min(device.image2d_max_height, device.image2d_max_width)
        yield f"# OpenCL device {number}: {device.platform.name!r}, driver {device.driver_version!r}"
        yield f"opencl_target({', '.join(f'{k} = {json.dumps(v, ensure_ascii=False)}' for k, v in attributes.items())})"
