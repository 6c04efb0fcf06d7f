"""A stand-in for NVIDIA's driver, under the real cuda-bindings. It is as strict as cuda.h allows a driver to be.

Work on a stream is done only when something waits for it, a graph's nodes run in the least helpful order that its
edges allow, device addresses cannot be read by the host, and nothing synchronises implicitly. A call that breaks a
documented rule gets the documented error, and is listed in `misuses`.
"""

import ctypes
import itertools
import os
import re
import struct
import threading
import traceback
from collections import Counter, deque
from ctypes import c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

from support.cuda.grid import Kernel, KernelFault, poisoned
from support.cuda.retarget import compile_c, zig

# CUresult, in cuda.h.
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE = 1, 2, 3, 100, 101
INVALID_IMAGE, INVALID_CONTEXT, NO_BINARY_FOR_GPU, INVALID_PTX, UNSUPPORTED_PTX_VERSION = 200, 201, 209, 218, 222
INVALID_HANDLE, NOT_FOUND, ILLEGAL_ADDRESS, UNKNOWN = 400, 500, 700, 999

_CAPABILITY_ATTRIBUTES = (75, 76)
_DEVICE_SPACE = 1 << 56  # Added to a host address, it gives one that the CPU faults on.
_FUNCTIONS = {}


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", c_uint64),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", ctypes.POINTER(ctypes.POINTER(c_uint64))),
        ("extra", c_void_p),
        ("kern", c_void_p),
        ("ctx", c_void_p),
    )


class Refusal(Exception):
    """An error code. With a rule, it is the caller's fault."""

    def __init__(self, code, rule=None):
        self.code, self.rule = code, rule


def require(condition, code, rule=None):
    if not condition:
        raise Refusal(code, rule)


def api(*parameters, gives=None, symbol=None):
    """Exports a method. What it returns is written to the C function's first parameter, of type `gives`."""

    def export(method):
        _FUNCTIONS[symbol or method.__name__] = (method, gives, parameters)
        return method

    return export


def build_library(folder):
    Path(folder, "libcuda.o").write_bytes(compile_c("libcuda.c"))
    zig("ld.lld", "-shared", "-soname", "libcuda.so.1", "libcuda.o", "-o", "libcuda.so.1", cwd=folder)
    return str(Path(folder, "libcuda.so.1"))


class Driver:
    """Making one installs it for the rest of the process's life. `images` is from `PtxBuild.images`."""

    def __init__(self, library, images):
        self.chips, self.version, self.takes_cubins = [(8, 0)], 13000, True
        self.calls, self.misuses, self.loaded = [], [], []
        self.failures = {}  # From a place in `calls` to the error that the call gives.
        self.objects, self.retained = {}, Counter()
        self._images, self._handles, self._lock = images, itertools.count(0x1000, 0x10), threading.RLock()
        self._thread, self._process, self._callbacks = threading.local(), None, {}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(self._address_of)
        c_void_p.in_dll(ctypes.CDLL(library), "find_function").value = ctypes.cast(self._find, c_void_p).value

    @property
    def contexts(self):
        """This thread's stack. A device's primary context is its number plus one."""
        return vars(self._thread).setdefault("stack", [])

    @property
    def held(self):
        """All that has not been given back."""
        owned = Counter(item.kind for item in self.objects.values() if item.kind not in ("function", "node"))
        return dict(+Counter(context=self.retained.total()) + owned)

    def _address_of(self, name, version):
        name = name.decode()
        if name in _FUNCTIONS and name not in self._callbacks:
            _, gives, parameters = _FUNCTIONS[name]
            prototype = ctypes.CFUNCTYPE(c_int, *([ctypes.POINTER(gives)] if gives else []), *parameters)
            self._callbacks[name] = prototype(lambda *args: self._serve(name, args))
        return ctypes.cast(self._callbacks.get(name), c_void_p).value

    def _serve(self, name, args):
        method, gives, _ = _FUNCTIONS[name]
        with self._lock:
            self.calls.append(name)
            try:
                if code := self.failures.get(len(self.calls) - 1):
                    return code
                if name not in ("cuInit", "cuDriverGetVersion"):
                    require(self._process == os.getpid(), NOT_INITIALIZED, "cuInit comes first, in this process")
                result = method(self, *args[bool(gives) :])
                if gives and args[0]:
                    args[0][0] = result
            except Refusal as refusal:
                self.misuses += [f"{name}: {refusal.rule}"] * bool(refusal.rule)
                return refusal.code
            except Exception:
                self.misuses.append(traceback.format_exc())
                return UNKNOWN
        return 0

    def _current(self):
        require(self.contexts and self.retained[self.contexts[-1]], INVALID_CONTEXT, "needs a live, current context")
        return self.contexts[-1]

    def _new(self, kind, handle=None, **fields):
        handle = handle or next(self._handles)
        self.objects[handle] = SimpleNamespace(kind=kind, context=self._current(), **fields)
        return handle

    def _get(self, kind, handle):
        item = self.objects.get(handle)
        require(item and item.kind == kind, INVALID_HANDLE, f"needs a live {kind}")
        require(item.context == self._current(), INVALID_CONTEXT, f"the {kind} belongs to another context")
        return item

    def _destroy(self, kind, handle):
        self._get(kind, handle)
        del self.objects[handle]

    def _streams(self):
        return [item for item in self.objects.values() if item.kind == "stream" and item.context == self._current()]

    # Devices and contexts

    @api(c_uint)
    def cuInit(self, flags):
        require(flags == 0, INVALID_VALUE, "flags must be 0")
        require(self.chips, NO_DEVICE)
        require(self._process in (None, os.getpid()), NOT_INITIALIZED)
        self._process = os.getpid()

    @api(gives=c_int)
    def cuDriverGetVersion(self):
        return self.version

    @api(gives=c_int)
    def cuDeviceGetCount(self):
        return len(self.chips)

    @api(c_int, gives=c_int)
    def cuDeviceGet(self, ordinal):
        require(0 <= ordinal < len(self.chips), INVALID_DEVICE, "no such device")
        return ordinal

    @api(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, b"Stand-in\0".ljust(length, b"?"), length)

    @api(c_int, c_int, gives=c_int)
    def cuDeviceGetAttribute(self, attribute, device):
        return self.chips[device][_CAPABILITY_ATTRIBUTES.index(attribute)]

    @api(c_int, gives=c_uint64)
    def cuDevicePrimaryCtxRetain(self, device):
        self.retained[self.cuDeviceGet(device) + 1] += 1
        return device + 1

    @api(c_int)
    def cuDevicePrimaryCtxRelease(self, device):
        require(self.retained[device + 1], INVALID_CONTEXT, "the context is not retained")
        self.retained[device + 1] -= 1

    @api(c_uint64)
    def cuCtxPushCurrent(self, context):
        require(self.retained[context], INVALID_CONTEXT, "the context is not retained")
        self.contexts.append(context)

    @api(gives=c_uint64)
    def cuCtxPopCurrent(self):
        require(self.contexts, INVALID_CONTEXT, "no context is current")
        return self.contexts.pop()

    @api()
    def cuCtxSynchronize(self):
        for stream in self._streams():
            self._drain(stream)

    # Streams

    @api(c_uint, gives=c_uint64)
    def cuStreamCreate(self, flags):
        require(flags == 1, INVALID_VALUE, "a stream that is not CU_STREAM_NON_BLOCKING waits for the default one")
        return self._new("stream", work=deque())

    @api(c_uint64)
    def cuStreamSynchronize(self, stream):
        self._drain(self._get("stream", stream))

    @api(c_uint64)
    def cuStreamDestroy(self, stream):
        self.cuStreamSynchronize(stream)
        self._destroy("stream", stream)

    def order(self, first, then):
        """As an event does that is recorded on one stream and waited for on another."""
        earlier = self._get("stream", first)
        self._enqueue(then, lambda: self._drain(earlier))

    def _enqueue(self, stream, work):
        self._get("stream", stream).work.append(work)

    def _drain(self, stream):
        while stream.work:
            stream.work.popleft()()

    # Memory

    @api(c_uint64, gives=c_uint64)
    def cuMemAlloc(self, size):
        require(size, INVALID_VALUE, "the size must not be 0")
        memory = poisoned(size)
        return self._new("memory", memory.ctypes.data + _DEVICE_SPACE, bytes=memory)

    @api(c_uint64)
    def cuMemFree(self, address):
        self._destroy("memory", address)

    def _allocation(self, address, size):
        for start, item in list(self.objects.items()):
            if item.kind == "memory" and start <= address and address + size <= start + item.bytes.size:
                return start, self._get("memory", start).bytes
        raise Refusal(INVALID_VALUE, f"{size} bytes at {address:#x} are not within a live allocation")

    def view(self, address, size):
        start, memory = self._allocation(address, size)
        return memory[address - start :][:size]

    def _copy(self, stream, size, *ends):
        """Each end is an address, and whether it is the device's. It must be valid both now and when its turn comes."""

        def addresses():
            require(all(0 < at < _DEVICE_SPACE for at, device in ends if not device), INVALID_VALUE, "not host memory")
            return [self.view(at, size).ctypes.data if device else at for at, device in ends]

        addresses()
        self._enqueue(stream, lambda: ctypes.memmove(*addresses(), size))

    @api(c_uint64, c_uint64, c_uint64, c_uint64)
    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        self._copy(stream, size, (to, True), (source, False))

    @api(c_uint64, c_uint64, c_uint64, c_uint64)
    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self._copy(stream, size, (to, False), (source, True))

    @api(c_uint64, c_uint64, c_uint64, c_uint64)
    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        self._copy(stream, size, (to, True), (source, True))

    # Modules

    @api(c_void_p, gives=c_uint64)
    def cuModuleLoadData(self, image):
        from cuda.bindings.utils import get_minimal_required_cuda_ver_from_ptx_ver, get_ptx_ver

        cubin = ctypes.string_at(image, 4) == b"\x7fELF"
        content = ctypes.string_at(image, _elf_size(image) if cubin else -1)
        require(content in self._images, INVALID_IMAGE, "neither a whole cubin nor PTX that ends in a NUL")
        ptx, library = self._images[content]
        number, suffix = re.search(r"\.target sm_(\d+)([af]?)", ptx).groups()
        built, chip = divmod(int(number), 10), self.chips[self._current() - 1]
        fits = chip == built if suffix == "a" else chip >= built and (chip[0] == built[0] or not (cubin or suffix))
        require(fits, NO_BINARY_FOR_GPU if cubin else INVALID_PTX, f"sm_{number}{suffix} does not run on {chip}")
        if cubin:
            require(self.takes_cubins, INVALID_IMAGE)
        else:
            needed = get_minimal_required_cuda_ver_from_ptx_ver(get_ptx_ver(ptx))
            require(needed <= self.version, UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver")
        self.loaded.append("cubin" if cubin else "ptx")
        return self._new("module", library=ctypes.CDLL(library), entries=re.findall(r"\.entry (\w+)", ptx))

    @api(c_uint64)
    def cuModuleUnload(self, module):
        self._destroy("module", module)

    @api(c_uint64, c_char_p, gives=c_uint64)
    def cuModuleGetFunction(self, module, name):
        loaded = self._get("module", module)
        require(name.decode() in loaded.entries, NOT_FOUND, f"there is no kernel {name}")
        return self._new("function", module=module, kernel=Kernel(loaded.library, name.decode()))

    # Graphs

    @api(c_uint, gives=c_uint64)
    def cuGraphCreate(self, flags):
        require(flags == 0, INVALID_VALUE, "flags must be 0")
        return self._new("graph", nodes={})

    @api(c_uint64)
    def cuGraphDestroy(self, graph):
        self._destroy("graph", graph)

    @api(c_uint64, ctypes.POINTER(c_uint64), c_uint64, ctypes.POINTER(_KernelNode), gives=c_uint64)
    def cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        nodes, after, given = self._get("graph", graph).nodes, set(dependencies[:count]), parameters[0]
        require(
            len(after) == count and after <= set(nodes), INVALID_VALUE, "dependencies are distinct nodes of the graph"
        )
        require(given.grid[1:] == given.block[1:] == [1, 1], INVALID_VALUE, "only a 1-d grid can be emulated")
        require(not (given.shared_bytes or given.extra or given.kern or given.ctx), INVALID_VALUE, "a stray field")
        function = self._get("function", given.func)
        pointers = [given.parameters[number][0] for number in range(function.kernel.parameters)]
        node = self._new("node")
        nodes[node] = (after, (function, given.grid[0], given.block[0], pointers))
        return node

    @api(c_uint64, c_uint64, gives=c_uint64, symbol="cuGraphInstantiateWithFlags")
    def cuGraphInstantiate(self, graph, flags):
        nodes, order = self._get("graph", graph).nodes, {}
        while len(order) < len(nodes):
            latest = max(node for node, (after, _) in nodes.items() if node not in order and after <= set(order))
            order[latest] = nodes[latest][1]
        return self._new("executable graph", launches=list(order.values()))

    @api(c_uint64)
    def cuGraphExecDestroy(self, graph):
        self._destroy("executable graph", graph)

    @api(c_uint64, c_uint64)
    def cuGraphLaunch(self, graph, stream):
        launches = self._get("executable graph", graph).launches
        self._enqueue(stream, lambda: [self._launch(*launch) for launch in launches])

    def _launch(self, function, blocks, threads, pointers):
        self._get("module", function.module)
        count = len(pointers) - function.kernel.takes_step
        pointers, numbers = pointers[:count], pointers[count:]
        memories = [self._allocation(pointer, 0)[1] for pointer in pointers]
        bounds = [(memory.ctypes.data, memory.ctypes.data + memory.size) for memory in memories]
        try:
            arguments = [pointer - _DEVICE_SPACE for pointer in pointers] + numbers
            function.kernel.launch(blocks, threads, arguments, bounds + [(0, 0)] * len(numbers))
        except KernelFault as fault:
            raise Refusal(ILLEGAL_ADDRESS, str(fault)) from None


def _elf_size(image):
    """A cubin ends with its tables of sections and of segments."""
    segments_at, sections_at, *sizes = struct.unpack("<32xQQ6xHHHH2x", ctypes.string_at(image, 64))
    return max(segments_at + sizes[0] * sizes[1], sections_at + sizes[2] * sizes[3])
