"""bench/engine.py with the engines that run on PoCL."""

import ctypes
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from bench import engine
from bench.engine import Arrays, Engine

POCL = "Portable Computing Language"


def pocl_device() -> tuple[int, Any]:
    """Its number, and pyopencl's object for it."""
    from buildtc.runtime.opencl_device import devices

    return next((number, device) for number, device in enumerate(devices()) if device.platform.name == POCL)


def open_buildtc(path: str, feeds: Arrays, threads: int | None) -> Engine:
    from buildtc.runtime import load

    model = load(path, device=pocl_device()[0])
    return lambda: model.run(feeds), lambda: dict(model.run(feeds))


def _point_tinygrad_at_pocl() -> None:
    """It would take the system's OpenCL library and its first platform. This gives it the device that we use."""
    _, device = pocl_device()
    library = next(word for word in Path("/proc/self/maps").read_text().split() if "/libOpenCL" in word)
    os.environ.update(DEV="CL", OPENCL_PATH=library)
    backend = importlib.import_module("tinygrad.runtime.ops_cl")
    backend.CLDevice.device_ids = [ctypes.cast(device.int_ptr, backend.cl.cl_device_id)]


def open_tinygrad(path: str, feeds: Arrays, threads: int | None) -> Engine:
    """Under TinyJit, pruned so that work on the weights alone is done once."""
    _point_tinygrad_at_pocl()
    from tinygrad.engine.jit import TinyJit
    from tinygrad.nn.onnx import OnnxRunner
    from tinygrad.tensor import Tensor

    runner = OnnxRunner(path)

    def forward(*inputs: Any) -> dict[str, Any]:
        return {name: tensor.realize() for name, tensor in runner(dict(zip(feeds, inputs, strict=True))).items()}

    replay = TinyJit(forward, prune=True)

    def infer() -> Arrays:
        outputs = replay(*(Tensor(array).realize() for array in feeds.values()))
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    for _ in range(2):  # The first call runs it plainly, and the second records it.
        infer()
    return infer, infer


if __name__ == "__main__":
    engine.ENGINES.update(buildtc=open_buildtc, tinygrad=open_tinygrad)
    if sys.argv[1] == "first":
        pocl_device()  # Starting the driver is the same for a binary and for source, and is not timed.
    engine.main(*sys.argv[1:])
