"""Runs a CPU target: one foreign call for each inference, during which the GIL is released.

There are no locks here, so a fork cannot leave one held. A run keeps alive all that it uses, and memory,
threads and code are given back when the last reference to them goes.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import empty, ndarray
from numpy.typing import NDArray

from buildtc.artifacts.cpu_abi import BFLOAT16_FEATURE, STATUS_BAD_INDEX
from buildtc.artifacts.manifest import GRAPH, METADATA, WEIGHTS, library_name
from buildtc.errors import BuildtcError
from buildtc.runtime.backend import Request, Runner, Target, Unfit, host_array, when_dropped
from buildtc.runtime.cpu_library import Library
from buildtc.runtime.metadata import parse_metadata
from buildtc.runtime.signature import Signature, Sizes

_HUGE_PAGE = 2 << 20


def _data_pointers() -> memoryview | None:
    """A view of all memory in which item `id(array) >> 3` is PyArray_DATA(array), the first field after the object's
    header. It is twenty times quicker than `array.ctypes.data`, which would be most of a small model's run.

    None unless this interpreter and this numpy are seen to lay arrays out so.
    """
    size, whole = 1 << 60, empty(2)
    samples = whole, whole[1:]
    if sys.implementation.name != "cpython" or any(id(array) % 8 or id(array) >= size for array in samples):
        return None
    words = memoryview((ctypes.c_char * size).from_address(object.__basicsize__)).cast("B").cast("Q")
    return words if all(words[id(array) >> 3] == array.ctypes.data for array in samples) else None


_DATA = _data_pointers()
_process = os.getpid()


def _note_fork() -> None:
    global _process
    _process = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class _Context(ctypes.Structure):
    _fields_ = (
        ("pool", ctypes.c_void_p),
        ("dims", ctypes.POINTER(ctypes.c_int64)),
        ("error", ctypes.c_int32),
        ("error_step", ctypes.c_int32),
        ("message", ctypes.c_char_p),
        ("cpu_features", ctypes.c_uint64),
    )


class _Pool:
    def __init__(self, library: Library, threads: int) -> None:
        self.process = _process
        self.address = library.function("create_pool", ctypes.c_void_p, ctypes.c_int32)(threads)
        when_dropped(self, _destroy_pool, library, self.address, self.process)


def _destroy_pool(library: Library, address: int | None, process: int) -> None:
    if os.getpid() == process:  # A forked child has none of the threads to wait for.
        library.function("destroy_pool", None, ctypes.c_void_p)(address)


class _Frame:
    """The workspace, the context and the arguments of one run at a time. A forked child gets its own."""

    def __init__(self, size: int, ports: int, weights: NDArray[np.uint8], dimensions: int) -> None:
        memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if size >= _HUGE_PAGE // 2:
            with suppress(OSError):  # The kernel may have no huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(memory, np.uint8)
        self.workspace = whole[-whole.ctypes.data % _HUGE_PAGE :][:size]
        self.dims = (ctypes.c_int64 * dimensions)()
        self.context = _Context(dims=self.dims)
        self.pool: _Pool | None = None
        self.process = 0
        self.sizes: Sizes | None = None
        self.inputs: list[tuple[int, str, tuple[int, ...], np.dtype[Any]]] = []  # Each with its argument's number.
        self.outputs = self.inputs.copy()
        fixed = weights.ctypes.data, self.workspace.ctypes.data, ctypes.addressof(self.context)
        self.table = (ctypes.c_void_p * (ports + len(fixed)))(*[0] * ports, *fixed)
        self.addresses = memoryview(self.table).cast("B").cast("Q")
        self.arguments = tuple(ctypes.c_void_p.from_buffer(self.table, 8 * n) for n in range(len(self.table)))

    def prepare(self, sizes: Sizes, pool: _Pool) -> None:
        ports = [
            (n, info.name, info.shape, np.dtype(info.dtype)) for n, info in enumerate(sizes.inputs + sizes.outputs)
        ]
        self.inputs, self.outputs = ports[: len(sizes.inputs)], ports[len(sizes.inputs) :]
        self.dims[:] = list(sizes.dims.values())
        self.sizes, self.pool, self.context.pool, self.process = sizes, pool, pool.address, _process


def preference(target: Target) -> tuple[int, bool, bool]:
    """The widest vectors, and among those the file's own types before a 16-bit precision."""
    pairs = BFLOAT16_FEATURE in target["features"]
    return len(target["features"]) - pairs, "precision" not in target, pairs


def open_target(target: Target, request: Request) -> Runner:
    if target["triple"].partition("-")[0] != os.uname().machine:
        raise Unfit(f"is for {target['triple']}, and this machine is {os.uname().machine}.")
    files = request.files()
    library = Library(files[library_name(request.mod_name)], request.mod_name)
    if missing := library.missing(target["features"]):
        raise Unfit(
            f"needs {', '.join(missing)}, which this CPU lacks. "
            'Build the model here, or add a lower target, such as cpu_target(cpu = "x86-64-v2").'
        )
    return _Runner(library, files, request.threads)


class _Runner:
    def __init__(self, library: Library, files: Mapping[str, memoryview], threads: int) -> None:
        self.metadata = parse_metadata(files[METADATA])
        self._signature = Signature(self.metadata, files[GRAPH])
        self._library, self._threads = library, threads
        # Bools always go through `host_array`, which makes each byte 0 or 1.
        self._fixed = None if any(info.dtype == "bool" for info in self.metadata.inputs) else self._signature.fixed
        self._weights = np.frombuffer(files[WEIGHTS], np.uint8)
        self._run_model = library.function("run_model", ctypes.c_int32)
        self._idle: list[_Frame] = []
        self._pool = _Pool(library, threads)

    def run(self, inputs: Sequence[Any], on_device: bool) -> list[Any]:
        """numpy's arrays are DLPack arrays already."""
        sizes = self._signature.sizes(inputs)
        feeds = {info.name: host_array(info, value) for info, value in zip(sizes.inputs, inputs, strict=True)}
        outputs = self.shortcut(feeds, sizes)
        assert outputs is not None
        return list(outputs.values())

    def shortcut(self, feeds: Any, sizes: Sizes | None = None) -> dict[str, Any] | None:
        """Runs a dict of arrays that are already just what the model takes. Every line here shows in a small run."""
        sizes = sizes or self._fixed
        if sizes is None or type(feeds) is not dict:
            return None
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            if frame.sizes is not sizes or frame.process is not _process:
                frame.prepare(sizes, self._own_pool())
            if len(feeds) != len(frame.inputs):
                return None
            addresses, held, outputs = frame.addresses, [], {}
            for number, name, shape, dtype in frame.inputs:
                array: Any = feeds.get(name)
                if type(array) is not ndarray or array.shape != shape or not array.flags.c_contiguous:
                    return None
                if array.dtype is not dtype and array.dtype != dtype:
                    return None
                addresses[number] = _DATA[id(array) >> 3] if _DATA else array.ctypes.data
                held.append(array)  # Another thread may change the dict during the run.
            for number, name, shape, dtype in frame.outputs:
                outputs[name] = array = empty(shape, dtype)
                addresses[number] = _DATA[id(array) >> 3] if _DATA else array.ctypes.data
            if self._run_model(*frame.arguments):
                raise self._failure(frame.context)
            return outputs
        finally:
            self._idle.append(frame)

    def stepper(self, inputs: Sequence[Any]) -> tuple[Callable[[int], None], list[NDArray[np.uint8]]]:
        """A function that runs one step, by its number, and the bytes of the arguments that the steps work on."""
        sizes, frame = self._signature.sizes(inputs), self._new_frame()
        frame.prepare(sizes, self._own_pool())
        ports = [*map(host_array, sizes.inputs, inputs), *(empty(info.shape, info.dtype) for info in sizes.outputs)]
        for number, array in enumerate(ports):
            frame.addresses[number] = array.ctypes.data
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        run_steps = self._library.function("run_steps", ctypes.c_int32, pointer, count, count, pointer)

        def run_step(step: int, _alive: object = ports) -> None:
            if run_steps(frame.table, step, 1, frame.arguments[-1]):
                raise self._failure(frame.context)

        return run_step, [*(array.reshape(-1).view(np.uint8) for array in ports), self._weights, frame.workspace]

    def _new_frame(self) -> _Frame:
        size, ports = self.metadata.workspace_pools[0].shape[0], len(self.metadata.inputs + self.metadata.outputs)
        return _Frame(size, ports, self._weights, len(self._signature.bounds))

    def _own_pool(self) -> _Pool:
        if self._pool.process != _process:
            self._pool = _Pool(self._library, self._threads)
        return self._pool

    def _failure(self, context: _Context) -> BuildtcError:
        if context.error == STATUS_BAD_INDEX:
            return self._signature.bad_index(context.error_step)
        return BuildtcError(f"the model failed with status {context.error}: {context.message.decode()}.")
