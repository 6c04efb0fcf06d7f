"""Runs a CPU target: one foreign call for each inference, during which the GIL is released.

There are no locks here, so a fork cannot leave one held. A run keeps alive all that it uses, and memory,
threads and code are given back when the last reference to them goes.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from _ctypes import dlclose
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from buildtc.artifacts.blobs import checksum
from buildtc.artifacts.cpu_abi import STATUS_OK, X86_FEATURES
from buildtc.errors import ArtifactError, BuildtcError

_HUGE_PAGE = 2 << 20


class _Context(ctypes.Structure):
    _fields_ = (
        ("pool", ctypes.c_void_p),
        ("dims", ctypes.c_void_p),
        ("error", ctypes.c_int32),
        ("error_step", ctypes.c_int32),
    )


def _when_dropped(owner: object, release: Callable[..., object], *args: object) -> None:
    """Not at exit, when a daemon thread may still be in the middle of a run."""
    weakref.finalize(owner, release, *args).atexit = False


class Library:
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
                raise ArtifactError(f"its library does not load: {cause}. It needs Linux with /proc mounted.") from None
        _when_dropped(self, dlclose, self._handle._handle)

    def function(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        function = self._handle[f"{self._mod_name}_{name}"]
        function.restype, function.argtypes = result, parameters
        return function

    def missing(self, features: Sequence[str]) -> list[str]:
        """Those that this CPU lacks. The library asks the CPU itself, in code that any x86-64 can run."""
        found = self.function("cpu_features", ctypes.c_uint64)()
        present = {feature[0] for bit, feature in enumerate(X86_FEATURES) if found >> bit & 1}
        return [feature for feature in features if feature not in present]


def wrong_architecture(target: Mapping[str, Any]) -> bool:
    return bool(target["triple"].partition("-")[0] != os.uname().machine)


class _Pool:
    def __init__(self, library: Library, threads: int) -> None:
        self.process = os.getpid()
        self.address = library.function("create_pool", ctypes.c_void_p, ctypes.c_int32)(threads)
        _when_dropped(self, _destroy_pool, library, self.address, self.process)


def _destroy_pool(library: Library, address: int | None, process: int) -> None:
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


class CpuRunner:
    def __init__(self, library: Library, weights: memoryview, tensors: int, workspace_bytes: int, threads: int) -> None:
        self._library, self._weights, self._weights_address = library, weights, _address(weights)
        self._run_model = library.function("run_model", ctypes.c_int32, *[ctypes.c_void_p] * (tensors + 3))
        self._workspace_bytes, self._threads = workspace_bytes, threads
        self._idle: list[_Workspace] = []
        self._pool = _Pool(library, threads)

    def run(self, arrays: Sequence[NDArray[Any]]) -> None:
        """The inputs and then the outputs, each contiguous."""
        pool = self._pool
        if pool.process != os.getpid():
            pool = self._pool = _Pool(self._library, self._threads)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._workspace_bytes)
        context = workspace.context
        context.pool = pool.address
        addresses = [array.ctypes.data for array in arrays]
        status = self._run_model(*addresses, self._weights_address, workspace.address, ctypes.addressof(context))
        if status != STATUS_OK:
            raise BuildtcError(f"the model failed with status {status} at step {context.error_step}.")
        self._idle.append(workspace)
