"""A graph on an OpenCL device: its buffers and images, allocated from graph.json, and its kernels bound to them."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from buildtc.runtime.backend import Unfit
from buildtc.runtime.launches import Launch, Storage, read_graph
from buildtc.runtime.opencl_device import bindings, check_limits
from buildtc.runtime.signature import dimension_bounds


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
        cl, context, devices = self._cl, self._context, [self._device]
        try:
            # pyopencl's own `Program.build` adds options from the environment, and a cache of its own.
            self._program = cl._cl._Program(*((context, code) if isinstance(code, str) else (context, devices, [code])))
            with warnings.catch_warnings(action="ignore"):
                self._program._build(options=f"-cl-std=CL1.2 {options}".encode(), devices=devices)
            self._kernels = [self._bind(launch, step) for step, launch in enumerate(self._launches, 1)]
        except cl.Error as error:
            raise Unfit(f"does not compile on {self._device.name}: {str(error)[:2000]}") from None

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

    def _allocate(self, block: Storage, whole: memoryview | None) -> Any:
        cl, flags = self._cl, self._cl.mem_flags
        content = None if whole is None or not block.size else whole[block.byte_offset : block.byte_offset + block.size]
        access = flags.READ_WRITE if content is None else flags.READ_ONLY | flags.COPY_HOST_PTR
        if block.image is None:
            return cl.Buffer(self._context, access, block.size or 1, content)
        pixels = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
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
