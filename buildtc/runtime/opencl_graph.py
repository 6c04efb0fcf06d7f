"""A graph on an OpenCL device: its buffers and images, allocated from graph.json, and its kernels bound to them."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.artifacts.scopes import TEXEL
from buildtc.errors import BuildtcError
from buildtc.runtime.backend import Rejected, Unfit
from buildtc.runtime.launches import Launch, Storage, read_graph
from buildtc.runtime.opencl_device import bindings, check_limits
from buildtc.runtime.signature import dimension_bounds

# Every device that has images has these. None knows bfloat16, so the kernels read and write its bits.
_CHANNELS = {"float32": "FLOAT", "float16": "HALF_FLOAT", "bfloat16": "UNSIGNED_INT16"}


@contextmanager
def device_errors() -> Iterator[None]:
    try:
        yield
    except bindings().Error as error:
        raise BuildtcError(f"the OpenCL device failed: {error}. Load the model again.") from None


class DeviceGraph:
    def __init__(self, device: Any, graph: memoryview, contents: Mapping[int, memoryview]) -> None:
        """`contents` has the bytes of the arguments that are constant."""
        self._cl, self._device = bindings(), device
        storage, self._launches = read_graph(graph)
        self._bounds = bounds = dimension_bounds(json.loads(bytes(graph))["metadata"])
        check_limits(device, storage, self._launches)
        self._context = self._cl.Context([device])
        self.queue = self._cl.CommandQueue(self._context)
        self._memory = [self._allocate(block, contents.get(block.argument)) for block in storage]
        self._uses_context = any(launch.context for launch in self._launches)
        self._words = self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, 4 * (1 + len(bounds)))
        self.arguments = {block.argument: memory for block, memory in zip(storage, self._memory, strict=True)}

    def use(self, code: str | bytes, options: str) -> None:
        """Take the kernels from source, or from a binary. Raises Unfit if the driver rejects them."""
        try:
            self._program = self._compile(code, options)
            self._kernels = [self._bind(launch, step) for step, launch in enumerate(self._launches, 1)]
        except self._cl.Error as error:
            if isinstance(code, str) and "double" in code and not self._device.double_fp_config:
                raise Unfit(f"computes in float64, which {self._device.name} lacks. Export it in float32.") from None
            raise Rejected(f"does not compile on {self._device.name}: {str(error)[:2000]}") from None

    def run(self, dims: Mapping[str, int]) -> int | None:
        """Returns the step that failed, if any. The launches may still be running otherwise."""
        cl, words = self._cl, np.array([0, *dims.values()], np.int32)
        if self._uses_context:
            cl.enqueue_copy(self.queue, self._words, words)
        for kernel, launch in zip(self._kernels, self._launches, strict=True):
            if groups := launch.groups.evaluate(dims):
                cl.enqueue_nd_range_kernel(self.queue, kernel, (groups * launch.threads,), (launch.threads,))
        if self._uses_context:
            cl.enqueue_copy(self.queue, words, self._words)
        return int(words[0]) - 1 if words[0] else None

    def binary(self) -> bytes:
        """Some drivers finish compiling a kernel when it is first launched, so the graph runs once before."""
        self.run(self._bounds)
        self.queue.finish()
        return bytes(self._program.get_info(self._cl.program_info.BINARIES)[0])

    def _compile(self, code: str | bytes, options: str) -> Any:
        """pyopencl's own `Program.build` adds options from the environment, and a cache of its own."""
        context, devices = self._context, [self._device]
        program = self._cl._cl._Program(*((context, code) if isinstance(code, str) else (context, devices, [code])))
        with warnings.catch_warnings(action="ignore"):
            program._build(options=f"-cl-std=CL1.2 {options}".encode(), devices=devices)
        return program

    def _allocate(self, block: Storage, whole: memoryview | None) -> Any:
        cl, flags = self._cl, self._cl.mem_flags
        content = None if whole is None or not block.size else whole[block.byte_offset : block.byte_offset + block.size]
        access = flags.READ_WRITE if content is None else flags.READ_ONLY | flags.COPY_HOST_PTR
        if block.image is None:
            return cl.Buffer(self._context, access, block.size or 1, content)
        pixels = cl.ImageFormat(cl.channel_order.RGBA, getattr(cl.channel_type, _CHANNELS[block.dtype]))
        return cl.create_image(self._context, access, pixels, block.image[::-1], hostbuf=content)

    def _bind(self, launch: Launch, step: int) -> Any:
        kernel = self._cl.Kernel(self._program, launch.kernel)
        most = kernel.get_work_group_info(self._cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if launch.threads > most:
            raise Unfit(
                f"needs work-groups of {launch.threads}, and {self._device.name} allows {most} for one of its kernels. "
                f"Build with max_work_group_size = {most}."
            )
        for number, operand in enumerate(launch.operands):
            kernel.set_arg(number, self._memory[operand])
        if launch.context:
            kernel.set_arg(len(launch.operands), self._words)
            kernel.set_arg(len(launch.operands) + 1, np.int64(step))
        return kernel


class GraphStepper:
    """A `DeviceStepper` on a graph that has just run with these dimensions. The times are the device's own."""

    def __init__(self, graph: DeviceGraph, dims: Mapping[str, int]) -> None:
        self._cl, self._graph, self._dims = graph._cl, graph, dims
        self.lanes = max(TEXEL, graph._device.native_vector_width_float)
        with device_errors():
            graph.queue.finish()
            timed = self._cl.command_queue_properties.PROFILING_ENABLE
            self._queue = self._cl.CommandQueue(graph._context, properties=timed)

    def run(self, step: int) -> float:
        launch = self._graph._launches[step]
        return self._launch(self._graph._kernels[step], launch.groups.evaluate(self._dims), launch.threads)

    def read(self, number: int, block: Storage) -> NDArray[np.uint8]:
        content = np.empty((*block.image, block.pixel_bytes) if block.image else block.size, np.uint8)
        region = {"origin": (0, 0), "region": block.image[::-1]} if block.image else {}
        with device_errors():
            self._cl.enqueue_copy(self._queue, content, self._graph._memory[number], **region)
        return content.reshape(block.image[0], -1) if block.image else content

    def timer(self, code: str, kernel: str, threads: int) -> Callable[[int], float]:
        with device_errors():
            function = self._cl.Kernel(self._graph._compile(code, ""), kernel)

        def launch(groups: int) -> float:
            with device_errors():
                size = groups * threads * self.lanes * 4
                memory = self._cl.Buffer(self._graph._context, self._cl.mem_flags.READ_WRITE, size)
                function.set_arg(0, memory)
            return self._launch(function, groups, threads)

        return launch

    def _launch(self, kernel: Any, groups: int, threads: int) -> float:
        if not groups:
            return 0.0
        with device_errors():
            event = self._cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * threads,), (threads,))
            event.wait()
            return float(event.profile.end - event.profile.start) / 1e9
