"""Runs a CPU target: one foreign call for each inference, during which the GIL is released.

There are no locks here, so a fork cannot leave one held. A run keeps alive all that it uses, and memory,
threads and code are given back when the last reference to them goes.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from _ctypes import dlclose
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from buildtc.artifacts.blobs import checksum
from buildtc.artifacts.cpu_abi import STATUS_BAD_INDEX, STATUS_OK, X86_FEATURES
from buildtc.artifacts.manifest import GRAPH, METADATA, WEIGHTS, library_name
from buildtc.errors import BuildtcError
from buildtc.runtime.backend import Request, Runner, Target, Unfit, host_array, when_dropped
from buildtc.runtime.metadata import parse_metadata
from buildtc.runtime.signature import Signature

_HUGE_PAGE = 2 << 20


class _Context(ctypes.Structure):
    _fields_ = (
        ("pool", ctypes.c_void_p),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
        ("error", ctypes.c_int32),
        ("error_step", ctypes.c_int32),
    )


class _Library:
    """Checked bytes, loaded from memory: no later change to the file can reach this code."""

    def __init__(self, content: memoryview, mod_name: str) -> None:
        self._mod_name = mod_name
        # dlopen knows a library by its path, and descriptors are reused. So the path spells the checksum too,
        # in separators that all mean the same.
        bits = f"{int(checksum(content), 16):b}".translate({ord("0"): "/", ord("1"): "./"})
        with open(os.memfd_create(f"lib{mod_name}.so"), "wb") as file:
            file.write(content)
            file.flush()
            try:
                self._handle = ctypes.CDLL(f"/proc/self/fd/{bits}{file.fileno()}")
            except OSError as error:
                cause = str(error).partition(": ")[2]
                raise Unfit(f"does not load: {cause}. It needs Linux with /proc mounted.") from None
        when_dropped(self, dlclose, self._handle._handle)

    def function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        function = self._handle[f"{self._mod_name}_{name}"]
        function.restype, function.argtypes = result, parameters
        return function

    def missing(self, features: Sequence[str]) -> list[str]:
        """Those that this CPU lacks. The library asks the CPU itself, in code that any x86-64 can run."""
        found = self.function("cpu_features", ctypes.c_uint64)()
        present = {feature[0] for bit, feature in enumerate(X86_FEATURES) if found >> bit & 1}
        return [feature for feature in features if feature not in present]


class _Pool:
    def __init__(self, library: _Library, threads: int) -> None:
        self.process = os.getpid()
        self.address = library.function("create_pool", ctypes.c_void_p, ctypes.c_int32)(threads)
        when_dropped(self, _destroy_pool, library, self.address, self.process)


def _destroy_pool(library: _Library, address: int | None, process: int) -> None:
    if os.getpid() == process:  # A forked child has none of the threads to wait for.
        library.function("destroy_pool", None, ctypes.c_void_p)(address)


class _Workspace:
    """The memory of one run at a time. Private, so that a forked child gets its own."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if size >= _HUGE_PAGE // 2:
            with suppress(OSError):  # The kernel may have no huge pages.
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.address = -(-_address(memoryview(self._memory)) // _HUGE_PAGE) * _HUGE_PAGE
        self.context = _Context()


def _address(content: memoryview) -> int:
    return np.frombuffer(content, np.uint8).ctypes.data


def preference(target: Target) -> int:
    return len(target["features"])


def open_target(target: Target, request: Request) -> Runner:
    if target["triple"].partition("-")[0] != os.uname().machine:
        raise Unfit(f"is for {target['triple']}, and this machine is {os.uname().machine}.")
    files = request.files()
    library = _Library(files[library_name(request.mod_name)], request.mod_name)
    if missing := library.missing(target["features"]):
        raise Unfit(
            f"needs {', '.join(missing)}, which this CPU lacks. "
            'Build the model here, or add a lower target, such as cpu_target(cpu = "x86-64-v2").'
        )
    return _Runner(library, files, request.threads)


class _Runner:
    def __init__(self, library: _Library, files: Mapping[str, memoryview], threads: int) -> None:
        metadata, weights = parse_metadata(files[METADATA]), files[WEIGHTS]
        self._signature = Signature(metadata, files[GRAPH])
        self.metadata, self._library, self._threads = metadata, library, threads
        self._weights, self._weights_address = weights, _address(weights)
        pointers = len(metadata.inputs + metadata.outputs) + 3
        self._run_model = library.function("run_model", ctypes.c_int32, *[ctypes.c_void_p] * pointers)
        self._idle: list[_Workspace] = []
        self._pool = _Pool(library, threads)

    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        """numpy's arrays are DLPack arrays already."""
        sizes = self._signature.sizes(inputs)
        outputs = [np.empty(info.shape, info.dtype) for info in sizes.outputs]
        arrays = [*map(host_array, sizes.inputs, inputs), *outputs]
        pool = self._pool
        if pool.process != os.getpid():
            pool = self._pool = _Pool(self._library, self._threads)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self.metadata.workspace_pools[0].shape[0])
        context = workspace.context
        context.pool = pool.address
        if sizes.dims:
            context.dims = (ctypes.c_int64 * len(sizes.dims))(*sizes.dims.values())
        addresses = [array.ctypes.data for array in arrays]
        status = self._run_model(*addresses, self._weights_address, workspace.address, ctypes.addressof(context))
        failed_step = context.error_step
        self._idle.append(workspace)
        if status == STATUS_BAD_INDEX:
            raise self._signature.bad_index(failed_step)
        if status != STATUS_OK:
            raise BuildtcError(f"the model failed with status {status} at step {failed_step}.")
        return outputs
