"""Runs a PTX target: each inference is one CUDA graph, replayed on a stream of the model's own.

The graph's addresses are fixed, so a run copies its inputs in and its outputs out, and runs take turns.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.artifacts.expressions import as_expr
from buildtc.artifacts.manifest import CUBIN, GRAPH, METADATA, PTX, WEIGHTS
from buildtc.artifacts.ptx import FIRST_DRIVER, capability, cubin_runs_on, parse_version, ptx_runs_on, spell
from buildtc.errors import UsageError
from buildtc.runtime import dlpack
from buildtc.runtime.backend import Rejected, Request, Runner, Target, Unfit, host_array, when_dropped
from buildtc.runtime.cuda_driver import Context, Device, DriverError, bindings, call, devices, release
from buildtc.runtime.launches import Launch, Storage, read_graph
from buildtc.runtime.metadata import TensorInfo, parse_metadata
from buildtc.runtime.signature import Signature

_BAD_CODE = {f"CUDA_ERROR_{name}" for name in ("INVALID_PTX", "INVALID_IMAGE", "INVALID_VALUE", "NOT_FOUND")}
_KEPT_GRAPHS = 64

# A launch and the wait for it take about 10 microseconds, so a short kernel is timed as a graph that repeats it.
_TIMED_SECONDS, _MOST_REPEATS = 1e-3, 64


def preference(target: Target) -> tuple[object, ...]:
    """The latest chip, then the narrowest promise, then the file's own types, then a cubin, then the latest PTX."""
    sm, exact = target["sm"], "precision" not in target
    return capability(sm), sm.endswith("a"), sm.endswith("f"), exact, target["cubin"], parse_version(target["ptx"])


def open_target(target: Target, request: Request) -> Runner:
    try:
        return _open(target, request)
    except (Unfit, DriverError) as reason:
        cause = f"could not be loaded: {reason}" if isinstance(reason, DriverError) else reason
        kind = Rejected if isinstance(reason, DriverError) and reason.status in _BAD_CODE else Unfit
        raise kind(f"({target['sm']}, PTX {target['ptx']}) {cause}") from None


def _open(target: Target, request: Request) -> Runner:
    found, number = devices(), request.device or 0
    if number >= len(found):
        raise Unfit(f"needs CUDA device {number}, and this machine has {len(found)}. See `buildtc devices`.")
    device = found[number]
    if not ptx_runs_on(target["sm"], device.chip):
        raise Unfit(f"does not run on {device}. Add the target that `buildtc devices` prints.")
    files = request.files()
    context = Context(device)
    with ExitStack() as failure:
        failure.callback(context.close)
        with context:
            runner = _Runner(context, _load_module(context, target, files), files)
        failure.pop_all()
    when_dropped(runner, context.close)
    return runner


def _load_module(context: Context, target: Target, files: Mapping[str, memoryview]) -> Any:
    """From the cubin if the driver takes it, and otherwise from the PTX."""
    device, rejection = context.device, ""
    if CUBIN in files and cubin_runs_on(target["sm"], device.chip):
        try:
            return context.create("cuModuleLoadData", "cuModuleUnload", bytes(files[CUBIN]))
        except DriverError:
            rejection = ", which rejects its cubin"
    needed = FIRST_DRIVER[parse_version(target["ptx"])]
    if device.driver < needed:
        newest = max(version for version, first in FIRST_DRIVER.items() if first <= device.driver)
        raise Unfit(
            f"needs a driver for CUDA {release(needed)}, and this is {device}{rejection}. "
            f"Upgrade the driver, or add a target with a ptx of at most {spell(newest)}."
        )
    return context.create("cuModuleLoadData", "cuModuleUnload", bytes(files[PTX]) + b"\0")


def _size(info: TensorInfo) -> int:
    return prod(info.shape) * np.dtype(info.dtype).itemsize


def _chain(
    context: Context, module: Any, addresses: Sequence[int], launches: Sequence[Launch], dims: Mapping[str, int]
) -> Any:
    """An executable graph of the launches in order. Capturing it instead could clash with other threads' calls.
    The last address is that of the kernels' context."""
    graph = context.create("cuGraphCreate", "cuGraphDestroy", 0)
    previous: list[Any] = []
    for step, launch in enumerate(launches, 1):
        if not (groups := launch.groups.evaluate(dims)):
            continue
        node = bindings().CUDA_KERNEL_NODE_PARAMS()
        node.func = call("cuModuleGetFunction", module, launch.kernel.encode())
        node.gridDimX, node.gridDimY, node.gridDimZ = groups, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
        pointers = tuple(addresses[operand] for operand in launch.operands) + (addresses[-1], step) * launch.context
        node.kernelParams = (pointers, (ctypes.c_void_p,) * len(pointers))
        previous = [call("cuGraphAddKernelNode", graph, previous, len(previous), node)]
    return context.create("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)


def _new_array(device: Device, info: TensorInfo) -> tuple[dlpack.DeviceArray, int]:
    """An array and its address. It has a hold of its own on the context, so it outlives the model."""
    context = Context(device)
    try:
        address = context.allocate(_size(info))
    except BaseException:
        context.close()
        raise
    context.on_close("cuCtxSynchronize")  # A borrower may let go while its own work on the array is still queued.
    array = dlpack.DeviceArray(info, address, device.number)
    when_dropped(array, context.close)
    return array, address


class _Runner:
    def __init__(self, context: Context, module: Any, files: Mapping[str, memoryview]) -> None:
        """The context is current."""
        self.metadata = metadata = parse_metadata(files[METADATA])
        self._context, self._lock, self.device_name = context, threading.Lock(), context.device.name
        apart = bindings().CUstream_flags.CU_STREAM_NON_BLOCKING  # From the default stream, which PyTorch uses.
        self._stream = context.create("cuStreamCreate", "cuStreamDestroy", int(apart))
        self._inputs = [context.allocate(_size(info)) for info in metadata.inputs]
        self._outputs = [context.allocate(_size(info)) for info in metadata.outputs]
        weights = np.frombuffer(files[WEIGHTS], np.uint8)
        pools = [context.allocate(weights.size), context.allocate(_size(metadata.workspace_pools[0]))]
        arguments = [*self._inputs, *self._outputs, *pools]
        storage, self._launches = read_graph(files[GRAPH])
        self._module, self._signature = module, Signature(metadata, files[GRAPH])
        self._uses_context = any(launch.context for launch in self._launches)
        self._addresses = [arguments[block.argument] + block.byte_offset for block in storage]
        self._addresses.append(context.allocate(4 * (1 + len(self._signature.bounds))) if self._uses_context else 0)
        self._graphs: dict[object, Any] = {}  # By dimensions, the last used last.
        self._graph(self._signature.bounds)
        context.on_close("cuStreamSynchronize", self._stream)
        self._copy("cuMemcpyHtoDAsync", pools[0], weights.ctypes.data, weights.size)
        call("cuStreamSynchronize", self._stream)

    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        sizes = self._signature.sizes(inputs)
        words = np.array([0, *sizes.dims.values()], np.int32)
        words_size = words.nbytes * self._uses_context
        with self._context:
            sources = [self._source(*pair) for pair in zip(sizes.inputs, inputs, strict=True)]
            results = [self._result(info, on_device) for info in sizes.outputs]
            copy_out = "cuMemcpyDtoDAsync" if on_device else "cuMemcpyDtoHAsync"
            with self._lock:
                try:
                    for info, ours, (copy_in, theirs, _) in zip(sizes.inputs, self._inputs, sources, strict=True):
                        self._copy(copy_in, ours, theirs, _size(info))
                    self._copy("cuMemcpyHtoDAsync", self._addresses[-1], words.ctypes.data, words_size)
                    call("cuGraphLaunch", self._graph(sizes.dims), self._stream)
                    self._copy("cuMemcpyDtoHAsync", words.ctypes.data, self._addresses[-1], words_size)
                    for info, ours, (_, theirs) in zip(sizes.outputs, self._outputs, results, strict=True):
                        self._copy(copy_out, theirs, ours, _size(info))
                finally:  # Even after a failure, no copy may outlast the arrays that it touches.
                    call("cuStreamSynchronize", self._stream)
        if words[0]:
            raise self._signature.bad_index(int(words[0]) - 1)
        return [array for array, _ in results]

    def stepper(self, inputs: Sequence[Any]) -> _Stepper:
        self.run(inputs, on_device=False)  # It leaves the inputs and the dimensions on the device.
        return _Stepper(self, self._signature.sizes(inputs).dims)

    def _graph(self, dims: Mapping[str, int]) -> Any:
        """A graph fixes its grids, so each set of run-time dimensions has its own."""
        key, holds = tuple(dims.values()), self._context.parts
        graph = self._graphs.pop(key, None)
        if graph is None:
            if len(self._graphs) >= _KEPT_GRAPHS:
                del self._graphs[oldest := next(iter(self._graphs))]
                holds.pop(oldest).close()
            holds[key] = holds.get(key) or Context(self._context.device)
            graph = _chain(holds[key], self._module, self._addresses, self._launches, dims)
        self._graphs[key] = graph
        return graph

    def _source(self, info: TensorInfo, value: Any) -> tuple[str, int, object]:
        """How to copy an input, its address, and what keeps that valid."""
        ours, theirs = self._context.device.number, dlpack.cuda_device_of(value)
        if theirs is None:
            array = host_array(info, value)
            return "cuMemcpyHtoDAsync", array.ctypes.data, array
        if theirs != ours:
            raise UsageError(
                f"input {info.name!r} is on CUDA device {theirs}, and the model on {ours}. "
                f"Move it, or load the model with device={theirs}."
            )
        return "cuMemcpyDtoDAsync", *dlpack.borrow(info, value, int(self._stream))

    def _result(self, info: TensorInfo, on_device: bool) -> tuple[Any, int]:
        if on_device:
            return _new_array(self._context.device, info)
        array = np.empty(info.shape, info.dtype)
        return array, array.ctypes.data

    def _copy(self, function: str, destination: int, source: int, size: int) -> None:
        if size:
            call(function, destination, source, size, self._stream)


class _Stepper:
    """A `DeviceStepper`. What it creates has a hold of its own, which ends with it."""

    lanes = 4

    def __init__(self, runner: _Runner, dims: Mapping[str, int]) -> None:
        self._runner, self._dims, self._context = runner, dims, Context(runner._context.device)
        self._graphs: dict[int, tuple[Any, int]] = {}  # By step, with how many times it repeats the kernel.
        when_dropped(self, self._context.close)

    def run(self, step: int) -> float:
        runner = self._runner

        def repeated(count: int) -> tuple[Any, int]:
            launches = [runner._launches[step]] * count
            return _chain(self._context, runner._module, runner._addresses, launches, self._dims), count

        with self._context:
            if step not in self._graphs:
                once, _ = repeated(1)
                seconds = min(self._time(once) for _ in range(2))  # The first launch also loads the kernel.
                self._graphs[step] = repeated(min(_MOST_REPEATS, 1 + int(_TIMED_SECONDS / seconds)))
            graph, count = self._graphs[step]
            return self._time(graph) / count

    def read(self, number: int, block: Storage) -> NDArray[np.uint8]:
        runner, content = self._runner, np.empty(block.size, np.uint8)
        with self._context:
            runner._copy("cuMemcpyDtoHAsync", content.ctypes.data, runner._addresses[number], block.size)
            call("cuStreamSynchronize", runner._stream)
        return content

    def timer(self, code: str, kernel: str, threads: int) -> Callable[[int], float]:
        with self._context:
            module = self._context.create("cuModuleLoadData", "cuModuleUnload", code.encode() + b"\0")

        def launch(groups: int) -> float:
            with closing(Context(self._context.device)) as hold, hold:
                memory = hold.allocate(groups * threads * self.lanes * 4)
                graph = _chain(hold, module, [memory], [Launch(kernel, (0,), as_expr(groups), threads, 0, False)], {})
                return self._time(graph)

        return launch

    def _time(self, graph: Any) -> float:
        start = time.perf_counter()
        call("cuGraphLaunch", graph, self._runner._stream)
        call("cuStreamSynchronize", self._runner._stream)
        return time.perf_counter() - start
