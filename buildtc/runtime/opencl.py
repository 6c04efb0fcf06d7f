"""Runs an OpenCL target. Runs take turns on one set of buffers and images."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np

from buildtc.artifacts.blobs import sha256
from buildtc.artifacts.manifest import GRAPH, METADATA, OPENCL_BINARY, OPENCL_SOURCE, WEIGHTS
from buildtc.cache.store import Store
from buildtc.errors import BuildtcError, UsageError
from buildtc.runtime import opencl_device
from buildtc.runtime.backend import Rejected, Request, Runner, Target, Unfit, cache_folder, host_array
from buildtc.runtime.metadata import parse_metadata
from buildtc.runtime.opencl_graph import DeviceGraph, GraphStepper, device_errors
from buildtc.runtime.signature import Signature

_CACHE_KIND = "opencl"


def preference(target: Target) -> tuple[bool, bool]:
    """A binary for a device that is here, then the file's own types before a 16-bit precision."""
    has_binary = False
    with suppress(Unfit):
        has_binary = target["device"] in map(opencl_device.identity, opencl_device.devices())
    return has_binary, "precision" not in target


def open_target(target: Target, request: Request) -> Runner:
    """On the device that was asked for, or else on the one that its binary is for, or else on the first."""
    devices = opencl_device.devices()
    if request.device is not None and request.device >= len(devices):
        raise Unfit(f"needs OpenCL device {request.device}, and there are {len(devices)}. See `buildtc devices`.")
    own = [device for device in devices if opencl_device.identity(device) == target["device"]]
    device = (own or devices)[0] if request.device is None else devices[request.device]
    try:
        return _Runner(device, target, request.files())
    except opencl_device.bindings().Error as error:
        kind = Unfit if isinstance(error, opencl_device.bindings().MemoryError) else Rejected
        raise kind(f"does not load on {device.name}: {error}") from None


def _load_program(graph: DeviceGraph, identity: dict[str, str], target: Target, files: dict[str, memoryview]) -> None:
    """From the artifact's binary, or one that an earlier load kept, or the source. Drivers reject even their own."""
    options = target["options"]
    if identity == target["device"]:
        with suppress(Unfit):
            return graph.use(bytes(files[OPENCL_BINARY]), options)
    key, store = sha256(msgpack.packb([identity, options, files[OPENCL_SOURCE]])), None
    with suppress(BuildtcError, OSError):  # With no cache to use, every load compiles.
        store = Store(cache_folder())
    if store and (binary := store.recall(_CACHE_KIND, key)):
        with suppress(Unfit):
            return graph.use(binary, options)
    graph.use(bytes(files[OPENCL_SOURCE]).decode(), options)
    if store:
        with suppress(BuildtcError, OSError):
            store.remember(_CACHE_KIND, key, graph.binary())


class _Runner:
    def __init__(self, device: Any, target: Target, files: dict[str, memoryview]) -> None:
        self._cl = opencl_device.bindings()
        self.metadata, self.device_name = parse_metadata(files[METADATA]), device.name
        self._signature = Signature(self.metadata, files[GRAPH])
        ports = len(self.metadata.inputs + self.metadata.outputs)
        self._graph = DeviceGraph(device, files[GRAPH], {ports: files[WEIGHTS]})
        self._ports = [self._graph.arguments[argument] for argument in range(ports)]
        _load_program(self._graph, opencl_device.identity(device), target, files)
        self._lock, self._process = threading.Lock(), os.getpid()

    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        if on_device:
            raise UsageError('an OpenCL target returns numpy arrays only. Leave out output="dlpack".')
        if os.getpid() != self._process:
            raise UsageError("OpenCL does not survive a fork. Start the process with spawn, and load the model there.")
        sizes = self._signature.sizes(inputs)
        arrays = list(map(host_array, sizes.inputs, inputs))
        outputs = [np.empty(info.shape, info.dtype) for info in sizes.outputs]
        with self._lock, device_errors():
            for memory, array in zip(self._ports, arrays, strict=False):
                if array.size:
                    self._cl.enqueue_copy(self._graph.queue, memory, array)
            if (failed := self._graph.run(sizes.dims)) is not None:
                raise self._signature.bad_index(failed)
            for memory, array in zip(self._ports[len(arrays) :], outputs, strict=True):
                if array.size:
                    self._cl.enqueue_copy(self._graph.queue, array, memory)
        return outputs

    def stepper(self, inputs: Sequence[Any]) -> GraphStepper:
        self.run(inputs, on_device=False)  # It leaves the inputs and the dimensions on the device.
        return GraphStepper(self._graph, self._signature.sizes(inputs).dims)
